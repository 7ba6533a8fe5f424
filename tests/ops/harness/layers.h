#pragma once

#include "ops/harness/builder.h"

// Whole blocks. Each returns x plus its result.
namespace sluice::test {

Value add_attention(Builder& b, Value x, const Storage& storage, const op::Attention::Shape& shape);
Value add_delta(Builder& b, Value x, const Storage& storage, const op::GatedDelta::Shape& shape);

// Every expert is chosen, so that rounding cannot change the routing.
Value add_moe(Builder& b, Value x, const Storage& storage);

}  // namespace sluice::test
