#pragma once

#include "checkpoint/checkpoint.h"
#include "models/model.h"

namespace sluice {

// The first `layers` layers of a language model, with its tower if it has one. The program pools their result without
// a norm, and the checkpoint need not hold anything after them. `preprocessing` has the tower's settings.
Model load_conditioner(const Config& config, std::unique_ptr<Checkpoint> weights, LoadFormat format, int layers,
                       const ModelFiles& preprocessing);

}  // namespace sluice
