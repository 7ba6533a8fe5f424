#pragma once

#include "ops/harness/builder.h"

// Whole blocks. Each returns x plus its result.
namespace sluice::test {

Value add_attention(Builder& b, Value x, const Storage& storage, const op::Attention::Shape& shape);
Value add_delta(Builder& b, Value x, const Storage& storage, const op::GatedDelta::Shape& shape);

// Every expert is chosen, so that rounding cannot change the routing.
Value add_moe(Builder& b, Value x, const Storage& storage);

// These project `x`, a row of Builder::two_hot_table, and return a mixer for Builder::add.
op::LatentAttention exact_latent(Builder& b, Value x, const op::LatentAttention::Shape& shape,
                                 const Storage& storage = kBf16);
op::GatedDelta exact_kda(Builder& b, Value x, int heads);
op::GatedDelta exact_mamba(Builder& b, Value x, const op::GatedDelta::Shape& shape);

}  // namespace sluice::test
