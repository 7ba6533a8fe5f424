#include "backends/cuda/kernels/activation.cuh"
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

template <bool kRouted, int kChoices>
__global__ void __launch_bounds__(kRowThreads)
    combine_kernel(const __grid_constant__ Combine combine, uint64_t* stamp) {
  admit_successor();
  const RowWriter writer(combine.step, combine.width, combine.norm);
  const int count = combine.choices_per_row, first = blockIdx.x * count;
  Choice choice{};  // lane i looks up choice i
  if (kRouted && writer.live_row() && lane_index() < count) {
    choice = load_struct(combine.chosen + first + lane_index());
    choice.rank = choice.expert == kAbsent ? -1 : choice.rank + __ldcg(combine.starts + choice.expert);
  }
  float4 sum = writer.live() && combine.residual ? load_four(combine.residual + writer.offset()) : float4{};
#pragma unroll 1
  for (int i = 0; kRouted && combine.biases && i < count; ++i) {
    const float* bias =
        combine.biases + max(__shfl_sync(kAllLanes, choice.expert, i), 0) * combine.width + first_column();
    accumulate(sum, __shfl_sync(kAllLanes, choice.weight, i),
               writer.live() ? __ldg(reinterpret_cast<const float4*>(bias)) : float4{});
  }
  await_predecessor(stamp);

  uint2 outputs[kChoices];
#pragma unroll
  for (int i = 0; i < kChoices; ++i) {
    const int64_t place = kRouted ? __shfl_sync(kAllLanes, choice.rank, i) : first + i;
    const Bf16* row = combine.expert_outputs + place * combine.width;
    outputs[i] = writer.live() && i < count && place >= 0 ? __ldcg(reinterpret_cast<const uint2*>(row + first_column()))
                                                          : uint2{};
  }
  if (!kRouted && blockIdx.y == 0) {
    // A row makes a group for each choice at most.
    const int counter = blockIdx.x * kMaxChoices + threadIdx.x;
    if (threadIdx.x < kMaxChoices && counter < kMaxExperts * kCounterStride / Experts::kFinishedStride)
      combine.finished[counter * Experts::kFinishedStride] = 0;
    if (threadIdx.x < kMaxChoices) combine.published[blockIdx.x * kMaxChoices + threadIdx.x] = kNoSum;
    for (int i = threadIdx.x; i < combine.logit_stride; i += kRowThreads)
      combine.logits[blockIdx.x * combine.logit_stride + i] = __uint_as_float(kNoSum);
  }
#pragma unroll
  for (int i = 0; i < kChoices; ++i)
    accumulate(sum, kRouted ? __shfl_sync(kAllLanes, choice.weight, i) : 1, unpack_bf16(outputs[i]));
  writer.write(combine.output, sum);
}

}  // namespace

void launch(const ActivateExperts& job, const Queue& queue) {
  enqueue<activate_kernel>(queue, row_grid(job.rows * job.served, job.width), job);
}

// Fewer choices take fewer registers, which leaves room for more loads at once.
void launch(const Combine& combine, const Queue& queue) {
  dispatch<9, kMaxChoices>(combine.choices_per_row <= 9 ? 9 : kMaxChoices, [&](auto choices) {
    dispatch<0, 1>(combine.chosen != nullptr, [&](auto routed) {
      enqueue<combine_kernel<routed.value, choices.value>>(queue, row_grid(combine.rows, combine.width), combine);
    });
  });
}

}  // namespace sluice::cuda
