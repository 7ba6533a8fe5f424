#pragma once

#include "backends/cuda/kernels/moe.h"
#include "backends/cuda/kernels/pipeline.cuh"

namespace sluice::cuda {

// One row's router logits, spread over a warp. A key is a rank whose last nine bits give way to the expert's number, so
// keys differ, and one reduction finds each next best. The 14 bits of mantissa that remain are 7 more than the inputs
// had.
template <int kPerLane>
class Scores {
 public:
  // Called by one warp, while it waits.
  static __device__ __forceinline__ void prepare(const Routing& routing) {
    if (routing.bias && kPerLane * lane_index() < routing.experts)
      asm volatile("prefetch.global.L1 [%0];" ::"l"(routing.bias + kPerLane * lane_index()));
  }

  __device__ __forceinline__ void load(const Routing& routing, int row) {
    const float* logits = routing.logits + row * routing.stride;
    shared_logit_ = routing.shared_gated ? load_afresh(logits + routing.experts) : INFINITY;
#pragma unroll
    for (int i = 0; i < kPerLane; ++i)
      logits_[i] = expert(i) < routing.experts ? load_afresh(logits + expert(i)) : -INFINITY;
  }

  // Whether every logit had been stored over its kNoSum.
  __device__ __forceinline__ bool complete() const {
    uint32_t largest = __float_as_uint(shared_logit_);
#pragma unroll
    for (const float logit : logits_) largest = max(largest, __float_as_uint(logit));
    return __all_sync(kAllLanes, largest != kNoSum);
  }

  // Returns this lane's choice, without its rank. The lanes up to top_k have one.
  __device__ __forceinline__ Choice choose(const Routing& routing) const {
    const bool plain = !routing.bias && routing.groups == 1 && routing.renormalise && !routing.sigmoid;
    Choice choice = __builtin_expect(plain, 1) ? by_logit(routing) : by_weight(routing);
    const bool routed = lane_index() < routing.top_k;
    if (routing.renormalise)
      choice.weight = __fdividef(choice.weight, lanes_sum<1, kMaxChoices>(routed ? choice.weight : 0) + 1e-20F);
    if (!routed) return {routing.held, 0, sigmoid(shared_logit_)};
    choice.expert -= routing.first_held;
    return static_cast<unsigned>(choice.expert) < routing.held ? choice : Choice{kAbsent};
  }

 private:
  static constexpr uint32_t kNumber = kMaxExperts - 1;
  using Keys = uint32_t[kPerLane];

  static __device__ __forceinline__ int expert(int i) { return lane_index() + 32 * i; }

  // Of a softmax that is renormalised anyway, only the chosen terms are needed.
  __device__ __forceinline__ Choice by_logit(const Routing& routing) const {
    Keys keys;
#pragma unroll
    for (int i = 0; i < kPerLane; ++i) keys[i] = key_of(logits_[i], i);
    const uint32_t own = own_key(routing, keys);
    const float logit = from_ordered_key(own & ~kNumber);
    return {number_of(routing, own), 0, __expf(logit - __shfl_sync(kAllLanes, logit, 0))};
  }

  __device__ __forceinline__ Choice by_weight(const Routing& routing) const {
    float weights[kPerLane];
    if (routing.sigmoid) {
#pragma unroll
      for (int i = 0; i < kPerLane; ++i) weights[i] = sigmoid(logits_[i]);
    } else {
      float largest = -INFINITY, total = 0;
#pragma unroll
      for (const float logit : logits_) largest = fmaxf(largest, logit);
      largest = lanes_max(largest);
#pragma unroll
      for (int i = 0; i < kPerLane; ++i) total += weights[i] = __expf(logits_[i] - largest);
      const float factor = __fdividef(1, lanes_sum(total));
#pragma unroll
      for (float& weight : weights) weight *= factor;
    }
    Keys keys;
#pragma unroll
    for (int i = 0; i < kPerLane; ++i) {
      const bool exists = expert(i) < routing.experts;
      const float bias = exists && routing.bias ? __ldg(routing.bias + expert(i)) : 0;
      keys[i] = exists ? key_of(weights[i] + bias, i) : 0;
    }
    if (routing.groups > 1) close_groups(routing, keys);
    Choice choice{number_of(routing, own_key(routing, keys))};
#pragma unroll
    for (int i = 0; i < kPerLane; ++i) {
      const float weight = __shfl_sync(kAllLanes, weights[i], choice.expert);
      if (choice.expert / 32 == i) choice.weight = weight;
    }
    return choice;
  }

  static __device__ __forceinline__ uint32_t key_of(float rank, int i) {
    return (ordered_key(rank) | kNumber) - expert(i);
  }

  // In range even if scores are NaN.
  static __device__ __forceinline__ int number_of(const Routing& routing, uint32_t key) {
    return min(kNumber - (key & kNumber), routing.experts - 1);
  }

  // Lane k gets the kth best.
  static __device__ __forceinline__ uint32_t own_key(const Routing& routing, const Keys& keys) {
    uint32_t previous = 0, own = 0;
#pragma unroll 1
    for (int k = 0; k < routing.top_k; ++k) {
      previous = best_below(keys, previous);
      if (lane_index() == k) own = previous;
    }
    return own;
  }

  // With a `limit` of 0, the best of all: the subtraction wraps, which puts keys below the limit on top.
  static __device__ __forceinline__ uint32_t best_below(const Keys& keys, uint32_t limit) {
    uint32_t best[2] = {};
#pragma unroll
    for (int i = 0; i < kPerLane; ++i) best[i % 2] = max(best[i % 2], keys[i] - limit);
    return limit + __reduce_max_sync(kAllLanes, max(best[0], best[1]));
  }

  static __device__ __forceinline__ void close_groups(const Routing& routing, Keys& keys) {
    const unsigned size = routing.experts / routing.groups;
    const auto is_in = [&](int group, int i) { return expert(i) - group * size < size; };
    uint32_t own = 0;  // lane g has group g's key
#pragma unroll 1
    for (int group = 0; group < routing.groups; ++group) {
      Keys members;
#pragma unroll
      for (int i = 0; i < kPerLane; ++i) members[i] = is_in(group, i) ? keys[i] : 0;
      const uint32_t best = best_below(members, 0);
      float sum = from_ordered_key(best & ~kNumber);
      if (routing.group_best > 1) sum += from_ordered_key(best_below(members, best) & ~kNumber);
      if (lane_index() == group) own = (ordered_key(sum) | (kMaxExpertGroups - 1)) - group;
    }
#pragma unroll 1
    for (int group = 0; group < routing.groups; ++group) {
      const bool closed =
          __popc(__ballot_sync(kAllLanes, own > __shfl_sync(kAllLanes, own, group))) >= routing.top_groups;
#pragma unroll
      for (int i = 0; i < kPerLane; ++i) keys[i] = closed && is_in(group, i) ? 0 : keys[i];
    }
  }

  float logits_[kPerLane];
  float shared_logit_;
};

}  // namespace sluice::cuda
