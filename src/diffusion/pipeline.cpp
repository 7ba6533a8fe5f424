#include "diffusion/pipeline.h"

namespace sluice::diffusion {

bool is_pipeline(const std::filesystem::path& folder) {
  return exists(folder / "modular_model_index.json") || exists(folder / "model_index.json");
}

std::unique_ptr<Pipeline> open_pipeline(const std::filesystem::path& folder, const Backend& /*backend*/,
                                        const Precision& /*precision*/, const PipelineOptions& /*options*/) {
  fail("{} is a diffusion pipeline that Sluice does not implement", folder.string());
}

}  // namespace sluice::diffusion
