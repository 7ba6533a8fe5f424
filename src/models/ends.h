#pragma once

#include "checkpoint/model_files.h"
#include "models/family.h"
#include "models/model.h"

// What a model may have besides its trunk and a language model's head.
namespace sluice::models {

// Ends the program with a Pool, and reads what the checkpoint declares of its vectors.
Pooling record_pooling(const Source& source, const Trunk& trunk, const ModelFiles& files, LoadFormat format,
                       std::optional<Pooling::Rows> rows);

// Qwen3-VL's vision tower, which Qwen3.5 shares.
Tower record_tower(const Source& source, const Weights& visual, const Config& preprocessing);

// Without a file, as with dummy weights, it is empty, and the releases' settings apply.
Config preprocessing_of(const ModelFiles& files);

}  // namespace sluice::models
