#pragma once

#include "checkpoint/checkpoint.h"
#include "diffusion/pipeline.h"

namespace sluice::diffusion {

// The files of a pipeline, in which each of kParts has a folder, unless the options name something in its place.
class Release {
 public:
  // Throws Error unless it is MiniMax-H3.
  Release(std::filesystem::path folder, PipelineOptions options);

  const Config& index() const { return index_; }
  bool dummy() const { return options_.dummy; }

  ModelFiles files(std::string_view part) const { return ModelFiles(folder_of(part)); }

  // Fails unless its _class_name is `class_name` or absent. `overrides` are as Config describes.
  Config config(std::string_view part, const std::string& class_name, std::string_view overrides = {}) const;

  // Each call gives the weights anew, with all of them unread.
  std::unique_ptr<Checkpoint> weights(std::string_view part, const Config& config) const;
  bool is_single_file(std::string_view part) const { return is_regular_file(substitute_for(part)); }

 private:
  std::filesystem::path substitute_for(std::string_view part) const;
  std::filesystem::path folder_of(std::string_view part) const;

  std::filesystem::path folder_;
  PipelineOptions options_;
  Config index_;
};

}  // namespace sluice::diffusion
