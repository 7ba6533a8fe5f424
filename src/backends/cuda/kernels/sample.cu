#include "backends/cuda/kernels/launch.cuh"
#include "backends/cuda/kernels/sample.h"
#include "backends/cuda/kernels/step_view.cuh"

// Sampling without sorting. `summarise` reduces each group of logits to its maxima and sums. `choose` turns the groups'
// maxima into a lower bound on any logit that matters, visits only the groups that reach it, and finds the exact
// thresholds of top-k and top-p among those. Counts and masses are integers there, so no order of summation shows.
namespace sluice::cuda {
namespace {

constexpr int kSummariseWarps = 8;
constexpr int kChooseThreads = 1024;
constexpr int kPerLane = kLogitGroup / 32;

// Compares by score, then prefers the lower token.
__device__ uint64_t ranked(float score, Token token) {
  return uint64_t{ordered_key(score)} << 32 | ~static_cast<uint32_t>(token);
}
__device__ Token token_of(uint64_t rank) { return static_cast<Token>(~static_cast<uint32_t>(rank)); }

// The same as lanes_max, in two instructions.
__device__ uint64_t best_of_lanes(uint64_t rank) {
  const uint32_t score = __reduce_max_sync(kAllLanes, static_cast<uint32_t>(rank >> 32));
  return uint64_t{score} << 32 | __reduce_max_sync(kAllLanes, rank >> 32 == score ? static_cast<uint32_t>(rank) : 0);
}

__device__ float largest_of_lanes(float x) { return from_ordered_key(__reduce_max_sync(kAllLanes, ordered_key(x))); }

// One readout's logits.
class Logits {
 public:
  __device__ Logits(const Sample& sample, int readout)
      : sample_(sample),
        readout_(readout),
        task(load_struct(sample.step.readouts + readout)),
        slot(sample.slots[task.slot]),
        adjusts(slot.adjusts && !sample.drafting),
        sharpness_(kLog2E / slot.params.temperature),
        position_(position_of(sample.step, task.slot, task.offset) + 1),
        draft_(adjusts && lane_index() < min(task.offset, task.drafts) ? token_at(run(), lane_index() + 1) : -1) {}

  __device__ Run& run() const { return sample_.step.runs[task.slot]; }
  __device__ Token true_token(Token token) const { return token < sample_.frequent ? token : token + sample_.omitted; }
  __device__ int groups() const { return ceil_div(sample_.vocab_size, kLogitGroup); }
  __device__ LogitSummary* summaries() const { return sample_.summaries + int64_t{readout_} * groups(); }
  __device__ uint32_t* records() const { return sample_.records + int64_t{task.slot} * sample_.vocab_size; }
  __device__ bool greedy() const { return slot.params.temperature == 0; }
  __device__ bool limits_count() const { return slot.params.top_k > 0 && slot.params.top_k < sample_.vocab_size; }
  __device__ bool truncates() const {
    return !greedy() && (limits_count() || slot.params.top_p < 1 || slot.params.min_p > 0);
  }
  __device__ bool only_top_p() const { return truncates() && !limits_count() && slot.params.min_p <= 0; }
  __device__ float raw(Token token) const {
    return load(sample_.logits, int64_t{readout_} * sample_.stride + token, sample_.wide);
  }

  // Relative to `largest`, which keeps low temperatures finite.
  __device__ float weight(float logit, float largest) const {
    return logit == largest ? 1 : fast_exp2((logit - largest) * sharpness_);
  }

  __device__ uint64_t contend(float logit, Token token) const {
    const float temperature = slot.params.temperature;
    if (greedy()) return ranked(logit, token);
    return ranked(logit + temperature * gumbel_noise(slot.params.seed, position_, true_token(token)), token);
  }

  // This lane's logits of a group, for the whole warp at once. Those past the vocabulary are minus infinity.
  __device__ void load_group(int group, bool adjusted, float (&logits)[kPerLane]) const {
    const int64_t index = int64_t{readout_} * sample_.stride + token(group, 0);
    float4 low = {}, high = {};
    if (token(group, 0) < sample_.vocab_size) {
      const auto load_both = [&](bool wide) {
        low = load_four(sample_.logits, index, wide), high = load_four(sample_.logits, index + 4, wide);
      };
      sample_.wide ? load_both(true) : load_both(false);
    }
    const float loaded[kPerLane] = {low.x, low.y, low.z, low.w, high.x, high.y, high.z, high.w};
#pragma unroll
    for (int i = 0; i < kPerLane; ++i) logits[i] = token(group, i) < sample_.vocab_size ? loaded[i] : -INFINITY;
    if (!adjusted) return;
    if (task.mask != kNoMask && token(group, 0) < sample_.vocab_size) {
      const uint32_t* mask = sample_.masks + int64_t{task.mask} * mask_words(sample_.vocab_size);
      const uint32_t allowed = __ldcg(mask + token(group, 0) / 32) >> token(group, 0) % 32;
#pragma unroll
      for (int i = 0; i < kPerLane; ++i) logits[i] = allowed >> i & 1 ? logits[i] : -INFINITY;
    }
    if (!adjusts) return;

    uint32_t known[kPerLane];
#pragma unroll
    for (int i = 0; i < kPerLane; ++i)
      known[i] = token(group, i) < sample_.vocab_size ? __ldcg(records() + token(group, i)) : 0;
    for (unsigned lanes = __ballot_sync(kAllLanes, draft_ >= 0 && draft_ / kLogitGroup == group); lanes != 0;
         lanes &= lanes - 1) {
      const Token draft = __shfl_sync(kAllLanes, draft_, __ffs(lanes) - 1);
#pragma unroll
      for (int i = 0; i < kPerLane; ++i) known[i] += token(group, i) == draft;
    }
#pragma unroll
    for (int i = 0; i < kPerLane; ++i) {
      if (known[i] != 0) logits[i] = adjust(logits[i], token(group, i), known[i]);
    }
  }

  __device__ float adjusted(Token token) const {
    float logits[kPerLane], own = 0;
    load_group(token / kLogitGroup, true, logits);
#pragma unroll
    for (int i = 0; i < kPerLane; ++i) own = i == token % kPerLane ? logits[i] : own;
    return __shfl_sync(kAllLanes, own, token / kPerLane);
  }

  static __device__ Token token(int group, int i) { return group * kLogitGroup + kPerLane * lane_index() + i; }

 private:
  __device__ float adjust(float logit, Token token, uint32_t record) const {
    const LogitBias* biases = sample_.biases + task.slot * kMaxLogitBiases;
    for (int i = static_cast<int>(record >> TokenRecord::kBiasShift) - 1;
         i >= 0 && i < slot.bias_count && biases[i].token == token; ++i) {
      if (position_ < biases[i].until) logit += biases[i].bias;
    }
    return slot.params.penalise(logit, record & TokenRecord::kInPrompt, record & TokenRecord::kTimesOutput);
  }

  const Sample& sample_;
  int readout_;

 public:
  const ReadoutTask task;
  const SlotSampling slot;
  const bool adjusts;

 private:
  float sharpness_;
  int position_;  // that a sample would take
  Token draft_;   // this lane's of those up to the row, which the penalties count
};

__device__ void summarise(const Logits& logits, int group) {
  LogitSummary summary{.raw_max = -INFINITY, .max = -INFINITY};
  float values[kPerLane];
  if (logits.task.top_logprobs != kNoLogprobs) {
    logits.load_group(group, false, values);
    for (const float value : values) summary.raw_max = fmaxf(summary.raw_max, value);
    summary.raw_max = lanes_max(summary.raw_max);
    for (const float value : values) summary.raw_sum += __expf(value - summary.raw_max);
    summary.raw_sum = lanes_sum(summary.raw_sum);
  }
  if (logits.task.token == kSample) {
    logits.load_group(group, true, values);
    if (logits.truncates()) {
      for (const float value : values) summary.max = fmaxf(summary.max, value);
      summary.max = largest_of_lanes(summary.max);
      for (const float value : values) summary.sum += logits.weight(value, summary.max);
      summary.sum = lanes_sum(summary.sum);
    }
    if (!logits.truncates() || logits.only_top_p()) {
#pragma unroll
      for (int i = 0; i < kPerLane; ++i)
        summary.best = max(summary.best, logits.contend(values[i], logits.token(group, i)));
      summary.best = best_of_lanes(summary.best);
    }
  }
  if (lane_index() == 0) logits.summaries()[group] = summary;
}

__global__ void __launch_bounds__(32 * kSummariseWarps)
    summarise_kernel(const __grid_constant__ Sample sample, uint64_t* stamp) {
  if (blockIdx.y >= __ldcg(&sample.step.counts->readouts)) return await_predecessor(stamp);
  const Logits logits(sample, blockIdx.y);
  await_predecessor(stamp);
  for (int group = blockIdx.x * kSummariseWarps + warp_index(); group < logits.groups();
       group += gridDim.x * kSummariseWarps) {
    summarise(logits, group);
  }
}

// All threads of the block call every method together.
class Chooser {
 public:
  static constexpr int kFew = 256;  // values that are cheaper to compare in pairs than to bisect

  struct Shared {
    uint64_t partials[2][32];
    int candidates;
    uint2 few[kFew];  // keys and weights
  };

  __device__ Chooser(const Sample& sample, const Logits& logits, Shared& shared)
      : logits_(logits),
        shared_(shared),
        candidates_(sample.candidates + int64_t{blockIdx.x} * sample.vocab_size),
        vocab_size_(sample.vocab_size) {}

  __device__ Token sample() {
    if (logits_.truncates() && !logits_.only_top_p()) return winner_from(threshold());
    uint64_t best = 0;
    for_each_summary([&](const LogitSummary& summary) { best = max(best, summary.best); });
    return logits_.truncates() ? within_nucleus(winner(best)) : winner(best);
  }

  __device__ void score(Token token, ReadoutResult& result) {
    float peak = -INFINITY, total = 0;
    for_each_summary([&](const LogitSummary& summary) { peak = fmaxf(peak, summary.raw_max); });
    peak = largest(peak);
    for_each_summary([&](const LogitSummary& summary) { total += summary.raw_sum * __expf(summary.raw_max - peak); });
    const float log_total = logf(reduce(total, [](float x) { return lanes_sum(x); }));

    const float own = logits_.raw(token);
    uint32_t larger = 0;
    for_each_logit(false, own, [&](float logit, Token) { larger += logit > own; });
    larger = sum(larger);
    if (threadIdx.x == 0) result.logprob = own - peak - log_total, result.rank = larger + 1;
    if (logits_.task.top_logprobs == 0) return;

    const float bound = bound_for(logits_.task.top_logprobs, &LogitSummary::raw_max);
    uint64_t previous = ~uint64_t{0};
    for (int place = 0; place < logits_.task.top_logprobs; ++place) {
      uint64_t best = 0;
      for_each_logit(false, bound, [&](float logit, Token other) {
        if (ranked(logit, other) < previous) best = max(best, ranked(logit, other));
      });
      previous = largest(best);
      if (threadIdx.x == 0)
        result.top[place] = {token_of(previous), from_ordered_key(previous >> 32) - peak - log_total};
    }
  }

 private:
  // In range even if all logits are NaN.
  __device__ Token winner(uint64_t best) {
    return min(static_cast<uint32_t>(token_of(largest(best))), vocab_size_ - 1);
  }

  __device__ Token winner_from(float lowest) {
    uint64_t best = 0;
    for_each_logit(true, lowest, [&](float logit, Token token) { best = max(best, logits_.contend(logit, token)); });
    return winner(best);
  }

  // The largest adjusted logit, and the sum of all weights relative to it.
  __device__ float2 peak_and_total() {
    float peak = -INFINITY, total = 0;
    for_each_summary([&](const LogitSummary& summary) { peak = fmaxf(peak, summary.max); });
    peak = largest(peak);
    for_each_summary([&](const LogitSummary& summary) { total += summary.sum * logits_.weight(summary.max, peak); });
    return {peak, reduce(total, [](float x) { return lanes_sum(x); })};
  }

  // Top-p alone can keep most of the vocabulary, so its threshold is not looked for. The winner among all tokens stands
  // if it is in the nucleus, as it is with probability top_p. If not, the nucleus lies above it, and those contend.
  __device__ Token within_nucleus(Token token) {
    const float2 all = peak_and_total();
    for (;;) {
      const float above = nextafterf(logits_.adjusted(token), INFINITY);
      float mass = 0;
      for_each_logit(true, above, [&](float logit, Token) { mass += logits_.weight(logit, all.x); });
      mass = reduce(mass, [](float x) { return lanes_sum(x); });
      if (!(mass > 0 && mass >= logits_.slot.params.top_p * all.y && above <= all.x && above < INFINITY)) return token;
      token = winner_from(above);
    }
  }

  // The smallest logit that survives min-p, top-k and top-p.
  __device__ float threshold() {
    const SamplingParams& params = logits_.slot.params;
    const float2 all = peak_and_total();
    const float peak = all.x, total = all.y;
    float lowest = params.min_p > 0 ? peak + params.temperature * logf(params.min_p) : -INFINITY;
    if (!logits_.limits_count() && params.top_p >= 1) return lowest;
    if (logits_.limits_count()) lowest = fmaxf(lowest, bound_for(params.top_k, &LogitSummary::max));

    if (threadIdx.x == 0) shared_.candidates = 0;
    __syncthreads();
    for_each_logit(true, lowest, [&](float logit, Token) { candidates_[atomicAdd(&shared_.candidates, 1)] = logit; });
    __syncthreads();
    const int count = shared_.candidates;
    const auto candidate = [&](int i) { return candidates_[i]; };
    if (logits_.limits_count())
      lowest = fmaxf(lowest, select(
                                 count, candidate, [](float) { return 1U; }, params.top_k));
    if (params.top_p >= 1) return lowest;

    constexpr float kWhole = 0x1p31F;
    const auto mass = [&](float logit) {
      return logit >= lowest ? __float2uint_rn(logits_.weight(logit, peak) * (kWhole / total)) : 0;
    };
    uint32_t left = 0;
    for (int i = threadIdx.x; i < count; i += kChooseThreads) left += mass(candidate(i));
    const uint32_t wanted = __float2uint_ru(params.top_p * sum(left));
    return fmaxf(lowest, select(count, candidate, mass, max(wanted, 1U)));
  }

  // At least k logits reach the k-th largest of any of the groups' maxima. For a small k, each warp offers its best
  // few.
  __device__ float bound_for(int k, float LogitSummary::*maximum) {
    constexpr int kOffers = 4;
    const auto maximum_of = [&](int group) { return __ldcg(&(logits_.summaries()[group].*maximum)); };
    if (k > 32 * kOffers * 3 / 4)
      return select(
          logits_.groups(), maximum_of, [](float) { return 1U; }, k);
    uint32_t key = 0;
    for (int group = warp_index_ + 32 * lane_index(); group < logits_.groups(); group += kChooseThreads)
      key = max(key, ordered_key(maximum_of(group)));
    for (int i = 0; i < kOffers; ++i) {
      const uint32_t best = __reduce_max_sync(kAllLanes, key);
      if (lane_index() != __ffs(__ballot_sync(kAllLanes, key == best)) - 1) continue;
      shared_.few[warp_index_ * kOffers + i] = {key, 1};
      key = 0;
    }
    return select_among_few(32 * kOffers, k);
  }

  // See select. Eight lanes weigh what reaches one value.
  __device__ float select_among_few(int count, uint32_t wanted) {
    __syncthreads();
    uint32_t found = 0;
    for (int first = 0; first < count; first += kChooseThreads / 8) {
      if (first + 4 * warp_index_ >= count) break;
      const uint32_t key = shared_.few[min(first + static_cast<int>(threadIdx.x / 8), count - 1)].x;
      uint32_t reached = 0;
#pragma unroll 4
      for (int i = lane_index() % 8; i < count; i += 8) reached += shared_.few[i].x >= key ? shared_.few[i].y : 0;
      if (lanes_sum<1, 8>(reached) >= wanted) found = max(found, key);
    }
    found = reduce(found, [](uint32_t x) { return __reduce_max_sync(kAllLanes, x); });
    return found == 0 ? -INFINITY : from_ordered_key(found);
  }

  // The largest x such that the values at or above x weigh at least `wanted`; minus infinity if there is none.
  template <typename Value, typename Weight>
  __device__ float select(int count, Value value, Weight weight, uint32_t wanted) {
    const float first = threadIdx.x < count ? value(threadIdx.x) : -INFINITY;
    const uint32_t first_weight = threadIdx.x < count ? weight(first) : 0;
    if (count <= kFew) {
      if (threadIdx.x < count) shared_.few[threadIdx.x] = {ordered_key(first), first_weight};
      return select_among_few(count, wanted);
    }
    uint32_t found = 0;
    for (uint32_t bit = 1U << 31; bit != 0; bit >>= 1) {
      uint32_t reached = ordered_key(first) >= (found | bit) ? first_weight : 0;
#pragma unroll 4
      for (int i = threadIdx.x + kChooseThreads; i < count; i += kChooseThreads) {
        const float other = value(i);
        reached += ordered_key(other) >= (found | bit) ? weight(other) : 0;
      }
      if (sum(reached) >= wanted) found |= bit;
    }
    return found == 0 ? -INFINITY : from_ordered_key(found);
  }

  template <typename Visit>
  __device__ void for_each_summary(Visit visit) const {
    for (int group = threadIdx.x; group < logits_.groups(); group += kChooseThreads)
      visit(load_struct(logits_.summaries() + group));
  }

  // Calls visit(logit, token) for each logit at or above `lowest`.
  template <typename Visit>
  __device__ void for_each_logit(bool adjusted, float lowest, Visit visit) const {
    for (int first = warp_index_; first < logits_.groups(); first += kChooseThreads) {
      const LogitSummary* summary = logits_.summaries() + first + 32 * lane_index();
      const bool reaches = first + 32 * lane_index() < logits_.groups() &&
                           __ldcg(adjusted ? &summary->max : &summary->raw_max) >= lowest;
      for (unsigned lanes = __ballot_sync(kAllLanes, reaches); lanes != 0; lanes &= lanes - 1) {
        const int group = first + 32 * (__ffs(lanes) - 1);
        float values[kPerLane];
        logits_.load_group(group, adjusted, values);
#pragma unroll
        for (int i = 0; i < kPerLane; ++i) {
          if (values[i] >= lowest && logits_.token(group, i) < vocab_size_) visit(values[i], logits_.token(group, i));
        }
      }
    }
  }

  // Two buffers in turn save a barrier.
  template <typename T, typename OverLanes>
  __device__ T reduce(T value, OverLanes over_lanes) {
    T* partials = reinterpret_cast<T*>(shared_.partials[turn_ ^= 1]);
    value = over_lanes(value);
    if (lane_index() == 0) partials[threadIdx.x / 32] = value;
    __syncthreads();
    return over_lanes(partials[lane_index()]);
  }

  __device__ uint32_t sum(uint32_t value) {
    return reduce(value, [](uint32_t x) { return __reduce_add_sync(kAllLanes, x); });
  }

  __device__ float largest(float value) {
    return reduce(value, [](float x) { return largest_of_lanes(x); });
  }
  __device__ uint64_t largest(uint64_t rank) {
    return reduce(rank, [](uint64_t x) { return best_of_lanes(x); });
  }

  const Logits& logits_;
  Shared& shared_;
  float* candidates_;
  int vocab_size_;
  int warp_index_ = warp_index();
  int turn_ = 0;
};

// By one warp, with a row's sample. That of the sequence's last row to finish keeps the run of rows whose drafts equal
// the samples before them, and moves the slot past those.
__device__ void accept(const Sample& sample, const Logits& logits, Token token, ReadoutResult* own_result) {
  const ReadoutTask& task = logits.task;
  Run& run = logits.run();
  const int lane = lane_index();
  int kept = 1;
  if (task.drafts > 0) {
    unsigned earlier = 0;
    if (lane == 0) {
      run.samples[task.offset] = token;
      __threadfence();
      earlier = atomicAdd(&run.sampled, 1);
    }
    if (__shfl_sync(kAllLanes, earlier, 0) != task.drafts) return;
    __threadfence();
    const int row = min(lane, task.drafts);
    const Token input = token_at(run, row);
    token = __ldcg(run.samples + row);
    bool stops = false;
    for (int i = 0; i < logits.slot.stop_count; ++i) stops |= input == sample.slots[task.slot].stops[i];
    const Token expected = __shfl_up_sync(kAllLanes, stops ? kRejected : token, 1);
    kept = __ffs(__ballot_sync(kAllLanes, lane > task.drafts || (lane > 0 && (stops || input != expected)))) - 1;
    if (lane == 0) run.kept = kept, sample.cursors[task.slot].position = position_of(sample.step, task.slot, kept);
    own_result -= task.offset;
  }
  if (lane <= task.drafts) own_result[lane].token = lane < kept ? token : kRejected;
  if (lane < kept && logits.adjusts) atomicAdd(logits.records() + token, 1);
  if (lane == kept - 1) sample.cursors[task.slot].last_sampled = token;
}

__global__ void __launch_bounds__(kChooseThreads)
    choose_kernel(const __grid_constant__ Sample sample, ReadoutResult* outbox, uint64_t* stamp) {
  __shared__ Chooser::Shared shared;
  if (blockIdx.x >= __ldcg(&sample.step.counts->readouts)) return await_predecessor(stamp);
  const Logits logits(sample, blockIdx.x);
  Chooser chooser(sample, logits, shared);
  await_predecessor(stamp);

  const bool samples = logits.task.token == kSample;
  const Token token = samples ? chooser.sample() : logits.task.token;
  if (sample.drafting) {
    Token* draft = logits.run().tokens + logits.task.offset + 1;
    if (threadIdx.x == 0 && __ldcg(draft) == kDraft) *draft = logits.true_token(token);
  } else if (!samples) {
    if (threadIdx.x == 0) outbox[blockIdx.x].token = token;
  } else if (warp_index() == 0) {
    accept(sample, logits, token, outbox + blockIdx.x);
  }
  if (logits.task.top_logprobs != kNoLogprobs) chooser.score(token, outbox[blockIdx.x]);
  record_time(stamp + 1);
}

}  // namespace

void launch(const Sample& sample, const Queue& queue) {
  if (sample.pass == Sample::Pass::summarise) {
    const int groups_per_warp = ceil_div(sample.readouts, 6);  // about one wave of blocks
    const dim3 blocks(ceil_div(sample.vocab_size, kSummariseWarps * kLogitGroup * groups_per_warp), sample.readouts);
    enqueue<summarise_kernel>(queue, {blocks, 32 * kSummariseWarps}, sample);
  } else {
    enqueue<choose_kernel>(queue, {dim3(sample.readouts), kChooseThreads}, sample, queue.outbox);
  }
}

}  // namespace sluice::cuda
