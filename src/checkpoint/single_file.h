#pragma once

#include "checkpoint/checkpoint.h"

namespace sluice {

// The weights of a safetensors or GGUF file, for a model whose config lies elsewhere. A GGUF file may be llama.cpp's,
// with a projector beside it or without, or have the model's own names, as those of ComfyUI and stable-diffusion.cpp
// do.
std::unique_ptr<Checkpoint> single_file_checkpoint(const std::filesystem::path& file, const Config& config);

}  // namespace sluice
