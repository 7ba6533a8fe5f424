#pragma once

#include "backends/cuda/backend.h"
#include "cli/commands.h"

namespace sluice::cli {

// Which of a model's experts a GPU leaves in host memory: as many as --cpu-offload-gb says, or else as many as it must.
// `gpu` leaves none. Throws Error if it `will_load` and the host has no room either.
cuda::Options plan_offload(const Model& model, const Backend& gpu, const Precision& precision, const ModelFlags& flags,
                           bool will_load);

}  // namespace sluice::cli
