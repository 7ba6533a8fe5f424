#include "backends/cuda/kernels/codecs.cuh"
#include "backends/cuda/kernels/launch.cuh"
#include "backends/cuda/kernels/launch.h"

// Kernels that make rows of the residual stream without a GEMM. A thread makes four columns.
namespace sluice::cuda {
namespace {

constexpr int kThreads = 128;

Grid row_grid(int rows, int width) { return {dim3(rows, ceil_div(width, 4 * kThreads)), kThreads}; }

__device__ int first_column() { return 4 * (blockIdx.y * kThreads + threadIdx.x); }

class RowWriter {
 public:
  __device__ RowWriter(const StepView& step, int width, const Staging& norm)
      : norm_(norm),
        live_row_(static_cast<int>(blockIdx.x) < __ldcg(&step.counts->rows)),
        live_(live_row_ && first_column() < width),
        offset_(int64_t{blockIdx.x} * width + first_column()) {
    if (live_ && norm.scaled) scale_ = __ldg(reinterpret_cast<const float4*>(norm.scale + first_column()));
  }

  __device__ bool live_row() const { return live_row_; }
  __device__ bool live() const { return live_; }
  __device__ int64_t offset() const { return offset_; }

  // Called by whole warps, with zeros in lanes that are not live.
  __device__ void write(Bf16* output, float4 x) const {
    if (live_ && output) store_four(output + offset_, x);
    if (!live_row_ || !norm_.scaled) return;
    if (live_) store_four(norm_.scaled + offset_, {x.x * scale_.x, x.y * scale_.y, x.z * scale_.z, x.w * scale_.w});
    const float squares = lanes_sum(dot(x, x));
    if (lane_index() == 0) add_squares(norm_, blockIdx.x, squares);
  }

 private:
  const Staging& norm_;
  bool live_row_;
  bool live_;
  int64_t offset_;
  float4 scale_;
};

__global__ void __launch_bounds__(kThreads) embed_kernel(const __grid_constant__ Embed embed, uint64_t* stamp) {
  await_predecessor(stamp);
  const RowWriter writer(embed.step, embed.table.k_tiles * kTileCols, embed.norm);
  float4 x = {};
  if (writer.live()) {
    const Row row = load_struct(embed.step.rows + blockIdx.x);
    const Token token = row.token == kLastSampled ? __ldcg(embed.last_sampled + row.slot) : row.token;
    const std::byte* strip = embed.table.tiles + token / kStripRows * embed.table.strip_bytes();
    const float2 low = unpack_bf16(Codec<Packing::bf16>::pair_at(strip, token % kStripRows, first_column()));
    const float2 high = unpack_bf16(Codec<Packing::bf16>::pair_at(strip, token % kStripRows, first_column() + 2));
    x = float4{low.x, low.y, high.x, high.y} * embed.table.row_scales[token];
  }
  writer.write(embed.output, x);
}

__global__ void __launch_bounds__(kThreads) stage_kernel(const __grid_constant__ Stage stage, uint64_t* stamp) {
  const RowWriter writer(stage.step, stage.width, stage.norm);
  await_predecessor(stamp);
  writer.write(nullptr, writer.live() ? load_four(stage.input + writer.offset()) : float4{});
}

__global__ void __launch_bounds__(kThreads) combine_kernel(const __grid_constant__ Combine combine, uint64_t* stamp) {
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

void launch(const Embed& embed, const Queue& queue) {
  enqueue<embed_kernel>(queue, row_grid(embed.rows, embed.table.k_tiles * kTileCols), embed);
}

void launch(const Stage& stage, const Queue& queue) {
  enqueue<stage_kernel>(queue, row_grid(stage.rows, stage.width), stage);
}

void launch(const Combine& combine, const Queue& queue) {
  enqueue<combine_kernel>(queue, row_grid(combine.rows, combine.width), combine);
}

}  // namespace sluice::cuda
