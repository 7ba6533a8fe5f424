#pragma once

#include "nn/decoder.h"

// Each of these adds a Drafter to a recorded model.
namespace sluice::nn {

// A checkpoint's own extra layer for multi-token prediction.
struct Mtp {
  Norm token_norm, hidden_norm;
  Weights join;  // projects the two, side by side, to the model's width
  Layer layer;
  Norm norm;
};

void add_mtp(Program& program, const Mtp& mtp);

// A DFlash checkpoint: Qwen3 layers whose context is a projection of some of the model's own layers.
void add_dflash(Program& program, const Weights& root, const Config& config);

// Drafts cannot change a reply, so this makes them cheap: four bits a weight, and a head without the rare tokens.
void coarsen_drafter(Program& program);

// A drafter whose weights fit a processor's cache would lose acceptance by that and gain no time.
bool pays_to_coarsen(const Program& program);

}  // namespace sluice::nn
