#pragma once

#include "diffusion/pipeline.h"

namespace sluice::diffusion {

// The first denoising step of a request, ready to be timed.
struct Rehearsal {
  Program program;
  Step step;
};

// Noise stands for the `prompt_rows` of the text encoder, which is not loaded. `overrides` changes the transformer's
// config.json, as Config describes.
Rehearsal rehearse(const std::filesystem::path& folder, const Backend& backend, const Precision& precision,
                   const PipelineOptions& options, std::string_view overrides, const Request& request, int prompt_rows);

}  // namespace sluice::diffusion
