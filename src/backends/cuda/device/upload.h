#pragma once

#include "backends/cuda/plan/memory.h"

namespace sluice::cuda {

// Copies and packs every weight that `memory` lists, and returns when all are in place.
void upload_weights(const DeviceMemory& memory);

}  // namespace sluice::cuda
