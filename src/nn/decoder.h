#pragma once

#include <optional>

#include "nn/norm.h"

// What lies around the blocks of a model: its embeddings, the wiring of a layer, and its head.
namespace sluice::nn {

struct Embedding {
  Weights weights;
  int rows = 0;
  int width = 0;
  float gain = 1;
  op::Embed::By by = op::Embed::By::token;
  int unused = 0;  // rows that are stored before those

  Branch operator()(Program& program) const;
};

struct Layer {
  std::optional<Norm> pre_mix;
  Sublayer mix;
  std::optional<Norm> post_mix;
  std::optional<Norm> pre_feed_forward;
  Sublayer feed_forward;
  std::optional<Norm> post_feed_forward;

  // With neither norm of its own, the feed-forward block runs beside the mixer, on the same input.
  Tensor operator()(Tensor x) const;
};

struct LmHead {
  Weights weights;
  bool tied = false;  // it is the embedding table, unless the checkpoint stores a different one
  float gain = 1;     // of the logits
  float soft_cap = 0;
  float table_gain = 1;  // of the Embedding

  // The matrix, and what its products are still to be multiplied by.
  std::pair<Matrix, float> read(const Program& program) const;

  void operator()(Normed x) const;
};

}  // namespace sluice::nn
