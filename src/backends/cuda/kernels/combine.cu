#include "backends/cuda/kernels/moe.h"
#include "backends/cuda/kernels/row_writer.cuh"

namespace sluice::cuda {
namespace {

__global__ void __launch_bounds__(kRowThreads)
    combine_kernel(const __grid_constant__ Combine combine, uint64_t* stamp) {
  admit_successor();
  const RowWriter writer(combine.step, combine.width, combine.norm);
  const int count = combine.choices_per_row;
  int place = 0;  // lane i looks up choice i
  float weight = 0;
  if (writer.live_row() && lane_index() < count) {
    const Choice choice = load_struct(combine.choices + blockIdx.x * count + lane_index());
    place = __ldcg(combine.starts + choice.expert) + choice.rank;
    weight = choice.weight;
  }
  float4 sum = writer.live() && combine.residual ? load_four(combine.residual + writer.offset()) : float4{};
  await_predecessor(stamp);

  uint2 outputs[kMaxChoices];
#pragma unroll
  for (int i = 0; i < kMaxChoices; ++i) {
    const Bf16* row = combine.expert_outputs + int64_t{__shfl_sync(kAllLanes, place, i)} * combine.width;
    outputs[i] = writer.live() && i < count ? __ldcg(reinterpret_cast<const uint2*>(row + first_column())) : uint2{};
  }
#pragma unroll
  for (int i = 0; i < kMaxChoices; ++i) accumulate(sum, __shfl_sync(kAllLanes, weight, i), unpack_bf16(outputs[i]));
  writer.write(combine.output, sum);
}

}  // namespace

void launch(const Combine& combine, const Queue& queue) {
  enqueue<combine_kernel>(queue, row_grid(combine.rows, combine.width), combine);
}

}  // namespace sluice::cuda
