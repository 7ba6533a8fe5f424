#include "backends/cuda/kernels/activation.cuh"
#include "backends/cuda/kernels/fours.cuh"
#include "backends/cuda/kernels/moe.h"
#include "backends/cuda/kernels/row_writer.cuh"

// The passes over the experts' rows that no GEMM makes.
namespace sluice::cuda {
namespace {

__global__ void __launch_bounds__(kRowThreads)
    activate_kernel(const __grid_constant__ ActivateExperts job, uint64_t* stamp) {
  await_predecessor(stamp);
  const int row = blockIdx.x / job.served, column = first_column();
  if (row >= __ldcg(&job.step.counts->rows) || column >= job.width) return;
  int64_t expert = 0, place = row;
  if (job.chosen) {
    const Choice choice = load_struct(job.chosen + row * job.choices_per_row + blockIdx.x % job.served);
    if (choice.expert == kAbsent) return;
    expert = choice.expert, place = __ldcg(job.starts + choice.expert) + choice.rank;
  }
  const auto input = [&](int four) {
    const int parts = 1 + job.gated, at = parts * column + 4 * four;
    float4 x = load_four(job.input + place * parts * job.width + at);
    if (job.biases)
      accumulate(x, 1, __ldg(reinterpret_cast<const float4*>(job.biases + expert * parts * job.width + at)));
    return x;
  };
  const auto f = [&](auto... values) { return activate(job.activation, values...); };
  const float4 x = input(0), y = job.gated ? input(1) : x;
  store_four(job.output + place * job.width + column, job.gated
                                                          ? float4{f(x.x, x.y), f(x.z, x.w), f(y.x, y.y), f(y.z, y.w)}
                                                          : float4{f(x.x), f(x.y), f(x.z), f(x.w)});
}

// After Experts, where rows are few.
template <int kChoices>
__global__ void __launch_bounds__(kRowThreads)
    combine_kernel(const __grid_constant__ Combine combine, uint64_t* stamp) {
  admit_successor();
  const RowWriter writer(combine.step, combine.width, combine.norm);
  const int count = combine.choices_per_row, first = blockIdx.x * count;
  float4 sum = writer.live() && combine.residual ? load_four(combine.residual + writer.offset()) : float4{};
  await_predecessor(stamp);

  uint2 outputs[kChoices];
#pragma unroll
  for (int i = 0; i < kChoices; ++i) {
    const Bf16* row = combine.expert_outputs + int64_t{first + i} * combine.width;
    outputs[i] = writer.live() && i < count ? __ldcg(reinterpret_cast<const uint2*>(row + first_column())) : uint2{};
  }
  if (blockIdx.y == 0) {
    // A row makes a group for each choice at most.
    const int counter = blockIdx.x * kMaxChoices + threadIdx.x;
    if (threadIdx.x < kMaxChoices && counter < kMaxExperts * kCounterStride / Experts::kFinishedStride)
      combine.finished[counter * Experts::kFinishedStride] = 0;
    if (threadIdx.x < kMaxChoices) combine.published[blockIdx.x * kMaxChoices + threadIdx.x] = kNoSum;
    for (int i = threadIdx.x; i < combine.logit_stride; i += kRowThreads)
      combine.logits[blockIdx.x * combine.logit_stride + i] = __uint_as_float(kNoSum);
  }
#pragma unroll
  for (int i = 0; i < kChoices; ++i) accumulate(sum, 1, unpack_bf16(outputs[i]));
  writer.write(combine.output, sum);
}

constexpr int kGatherColumns = 8 * kRowThreads;

// After Route. A thread takes eight columns, and a row's blocks are neighbours, so that memory is read in long runs.
template <int kChoices>
__global__ void __launch_bounds__(kRowThreads) gather_kernel(const __grid_constant__ Combine combine, uint64_t* stamp) {
  admit_successor();
  const int blocks = ceil_div(combine.width, kGatherColumns), count = combine.choices_per_row;
  const int row = blockIdx.x / blocks, column = blockIdx.x % blocks * kGatherColumns + 8 * threadIdx.x;
  const int64_t offset = int64_t{row} * combine.width + column;
  Choice choice{};  // lane i looks up choice i
  if (lane_index() < count) choice = load_struct(combine.chosen + row * count + lane_index());
  const bool live_row = row < __ldcg(&combine.step.counts->rows), live = live_row && column < combine.width;
  const bool present = live_row && lane_index() < count && choice.expert != kAbsent;
  const int place = present ? choice.rank + __ldcg(combine.starts + choice.expert) : -1;
  const auto eight_at = [&](const Bf16* address, bool wanted) {
    return live && wanted ? __ldcg(reinterpret_cast<const uint4*>(address)) : uint4{};
  };
  const uint4 residual = eight_at(combine.residual + offset, combine.residual);
  await_predecessor(stamp);
  if (!live_row) return;

  uint4 outputs[kChoices];
#pragma unroll
  for (int i = 0; i < kChoices; ++i) {
    const int64_t from = __shfl_sync(kAllLanes, place, i);
    outputs[i] = eight_at(combine.expert_outputs + from * combine.width + column, from >= 0);
  }
  float4 low = {}, high = {};
  const auto add = [&](float weight, uint4 eight) {
    accumulate(low, weight, unpack_bf16(uint2{eight.x, eight.y}));
    accumulate(high, weight, unpack_bf16(uint2{eight.z, eight.w}));
  };
  add(1, residual);
#pragma unroll
  for (int i = 0; i < kChoices; ++i) add(__shfl_sync(kAllLanes, choice.weight, i), outputs[i]);
#pragma unroll 1
  for (int i = 0; combine.biases && i < count; ++i) {
    const float* bias = combine.biases + max(__shfl_sync(kAllLanes, choice.expert, i), 0) * combine.width + column;
    const float weight = __shfl_sync(kAllLanes, choice.weight, i);
    if (live) accumulate(low, weight, load_four(bias)), accumulate(high, weight, load_four(bias + 4));
  }

  const auto store = [&](Bf16* array, float4 a, float4 b) {
    *reinterpret_cast<uint4*>(array + offset) = {pack_bf16(a.x, a.y), pack_bf16(a.z, a.w), pack_bf16(b.x, b.y),
                                                 pack_bf16(b.z, b.w)};
  };
  if (live) store(combine.output, low, high);
  const Staging& norm = combine.norm;
  if (!norm.scaled) return;
  if (live) store(norm.scaled, low * load_four(norm.scale + column), high * load_four(norm.scale + column + 4));
  const float squares = lanes_sum(dot(low, low) + dot(high, high));
  if (lane_index() == 0) add_squares(norm, row, squares);
}

}  // namespace

void launch(const ActivateExperts& job, const Queue& queue) {
  enqueue<activate_kernel>(queue, row_grid(job.rows * job.served, job.width), job);
}

// Fewer choices take fewer registers, which leaves room for more loads at once.
void launch(const Combine& combine, const Queue& queue) {
  dispatch<9, kMaxChoices>(combine.choices_per_row <= 9 ? 9 : kMaxChoices, [&](auto choices) {
    if (combine.chosen == nullptr)
      return enqueue<combine_kernel<choices.value>>(queue, row_grid(combine.rows, combine.width), combine);
    enqueue<gather_kernel<choices.value>>(
        queue, {dim3(combine.rows * ceil_div(combine.width, kGatherColumns)), kRowThreads}, combine);
  });
}

}  // namespace sluice::cuda
