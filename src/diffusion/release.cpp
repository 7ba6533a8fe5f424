#include "diffusion/release.h"

#include "checkpoint/single_file.h"

namespace sluice::diffusion {
namespace {

constexpr std::string_view kModularIndex = "modular_model_index.json", kIndex = "model_index.json";

}  // namespace

bool is_pipeline(const std::filesystem::path& folder) {
  return exists(folder / kModularIndex) || exists(folder / kIndex);
}

Release::Release(std::filesystem::path folder, PipelineOptions options)
    : folder_(std::move(folder)),
      options_(std::move(options)),
      index_(folder_ / (exists(folder_ / kModularIndex) ? kModularIndex : kIndex)) {
  if (index_.text("_class_name") == "MiniMaxH3Pipeline") {
    index_.refuse("_class_name", "Sluice reads diffusers' layout; name the folder above FL2VA");
  }
  index_.choice("_class_name", {"MiniMaxH3ModularPipeline"});
  for (const std::filesystem::path& path : {options_.transformer, options_.text_encoder}) {
    if (!path.empty() && !exists(path)) fail("{} does not exist", path.string());
  }
}

std::filesystem::path Release::substitute_for(std::string_view part) const {
  return part == "transformer" ? options_.transformer : part == "text_encoder" ? options_.text_encoder : "";
}

std::filesystem::path Release::folder_of(std::string_view part) const {
  const std::filesystem::path substitute = substitute_for(part);
  if (!is_directory(substitute)) return folder_ / part;
  return is_directory(substitute / part) ? substitute / part : substitute;
}

Config Release::config(std::string_view part, const std::string& class_name, std::string_view overrides) const {
  const std::string_view name = part.ends_with("scheduler") ? "scheduler_config.json" : "config.json";
  if (!files(part).has(name)) {
    fail("{} has no {}, which text-to-video needs; download the whole release", folder_of(part).string(), name);
  }
  Config config = files(part).config(name, overrides);
  config.choice("_class_name", {class_name});
  return config;
}

std::unique_ptr<Checkpoint> Release::weights(std::string_view part, const Config& config) const {
  if (is_single_file(part)) return single_file_checkpoint(substitute_for(part), config);
  const std::string_view quantization = part.ends_with("vae") ? std::string_view() : options_.quantization;
  return open_checkpoint(files(part), config, {options_.dummy, quantization});
}

}  // namespace sluice::diffusion
