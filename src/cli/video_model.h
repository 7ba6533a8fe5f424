#pragma once

#include <memory>

#include "cli/loading.h"
#include "diffusion/pipeline.h"

namespace sluice::cli {

struct VideoFiles {
  std::filesystem::path folder;
  diffusion::PipelineOptions options;
};

// `check` is that of HubOptions. Throws Error if the model makes no video.
VideoFiles locate_video_model(const ModelFlags& flags, const decltype(HubOptions::check)& check = {});

// A model that makes video, on the device that the flags choose.
class VideoModel {
 public:
  // If it cannot make `wanted`, that is refused before any weights are downloaded.
  explicit VideoModel(const ModelFlags& flags, const diffusion::Request* wanted = nullptr);

  const diffusion::Pipeline& pipeline() const { return *pipeline_; }

 private:
  OpenDevice device_;
  std::unique_ptr<diffusion::Pipeline> pipeline_;
};

}  // namespace sluice::cli
