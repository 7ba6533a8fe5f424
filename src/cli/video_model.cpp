#include "cli/video_model.h"

#include <utility>

#include "base/error.h"

namespace sluice::cli {
namespace {

const ModelFlags& without_engine_flags(const ModelFlags& flags) {
  if (flags.topology.ranks() > 1) fail("video is made on one device: leave out the parallel sizes");
  if (flags.offload_bytes > 0) fail("--cpu-offload-gb is not supported for video: leave it out");
  if (!flags.hf_overrides.empty()) fail("--hf-overrides is not supported for video: leave it out");
  return flags;
}

void require_pipeline(const std::filesystem::path& folder, const ModelFlags& flags) {
  if (diffusion::is_pipeline(folder)) return;
  fail("{} is not a video model in diffusers' layout: it has no modular_model_index.json", flags.model);
}

}  // namespace

VideoFiles locate_video_model(const ModelFlags& flags, const decltype(HubOptions::check)& check) {
  const bool dummy = flags.load_format == LoadFormat::dummy;
  const auto locate_part = [&](const std::string& model, const char* part) -> std::filesystem::path {
    if (model.empty()) return {};
    return locate_model(model, {.download_dir = flags.hub.download_dir, .weights = !dummy, .parts = {{part}}});
  };
  std::filesystem::path folder = locate(flags, [&](const std::filesystem::path& described) {
    require_pipeline(described, flags);
    if (check) check(described);
  });
  require_pipeline(folder, flags);
  return {std::move(folder),
          {.dummy = dummy,
           .quantization = flags.quantization,
           .transformer = locate_part(flags.transformer, "transformer"),
           .text_encoder = locate_part(flags.text_encoder, "text_encoder")}};
}

VideoModel::VideoModel(const ModelFlags& flags, const diffusion::Request* wanted)
    : device_(open_device(without_engine_flags(flags))) {
  const auto open = [&](const VideoFiles& files) {
    pipeline_ = diffusion::open_pipeline(files.folder, *device_.backend, device_.precision, files.options);
    if (wanted) pipeline_->check(*wanted);
  };
  open(locate_video_model(flags, [&](const std::filesystem::path& described) {
    open({described, {.dummy = true, .quantization = flags.quantization}});
  }));
}

}  // namespace sluice::cli
