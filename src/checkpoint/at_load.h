#pragma once

#include "checkpoint/checkpoint.h"

// What --quantization does to a checkpoint that is not quantised.
namespace sluice {

bool is_of_vision_tower(const std::string& module);

// Embeddings, the head, routers, small gates and a vision tower stay as they are, as in releases.
bool takes_quantization(const std::string& module, const MatrixSpec& spec);

// With a scale for each row, and an input that is rounded for each token. `wide` is stored in f32, f16 or bf16.
Matrix rounded_to_fp8(Matrix wide);

}  // namespace sluice
