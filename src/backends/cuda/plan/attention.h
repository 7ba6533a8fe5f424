#pragma once

#include "backends/cuda/plan/scheduler.h"

namespace sluice::cuda {

// That decoding launches for each key range of one row.
int wide_decode_blocks(const AttentionShape& shape, const Gpu& gpu);

// Adds the launches that attend for all of the step's rows. `kernel` needs only its layer, its queries and `latent`.
// `decoding` and `prefilling` say what attending moves.
void plan_wide_attention(AttentionWide kernel, const Tally& decoding, const Tally& prefilling, Scheduler& scheduler);

}  // namespace sluice::cuda
