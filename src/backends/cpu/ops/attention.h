#pragma once

#include "backends/cpu/planner.h"

namespace sluice::cpu {

// These stand in for an op::Attention's values and its `cache_of`.
struct AttentionArrays {
  Buffer<float> source;  // its rows end with the keys, then the values if they are apart
  int64_t source_width = 0;
  Buffer<float> output;
  const void* cache_owner = nullptr;
  int values_in_keys = 0;  // unless it is 0, a value is this many columns from the start of its key
};

std::function<void(Frame&)> plan_attention(Planner& planner, const Op& op, const op::Attention& attention,
                                           const AttentionArrays& arrays);

}  // namespace sluice::cpu
