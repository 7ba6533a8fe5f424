#include "backends/cuda/kernels/codecs.cuh"
#include "backends/cuda/kernels/fours.cuh"
#include "backends/cuda/kernels/row_writer.cuh"
#include "backends/cuda/kernels/rows.h"
#include "backends/cuda/kernels/step_view.cuh"

// Kernels that make rows of the residual stream without a GEMM.
namespace sluice::cuda {
namespace {

__device__ __forceinline__ float4 embedding_at(const PackedMatrix& table, Token token, int column) {
  const std::byte* strip = table.tiles + token / kStripRows * table.strip_bytes();
  const float2 low = unpack_bf16(Codec<Packing::bf16>::pair_at(strip, token % kStripRows, column));
  const float2 high = unpack_bf16(Codec<Packing::bf16>::pair_at(strip, token % kStripRows, column + 2));
  return float4{low.x, low.y, high.x, high.y} * table.row_scales[token];
}

__global__ void __launch_bounds__(kRowThreads)
    embed_kernel(const __grid_constant__ Embed embed, Token* decoded_tokens, uint64_t* stamp) {
  await_predecessor(stamp);
  const Row row = load_struct(embed.step.rows + blockIdx.x);
  const RowExtras extras = embed.step.extras ? load_struct(embed.step.extras + blockIdx.x) : RowExtras{};
  const RowWriter writer(embed.step, embed.width, embed.norm);
  float4 x = {};
  if (writer.live()) {
    using By = Embed::By;
    const int index = embed.by == By::token      ? token_of(embed.step, row)
                      : embed.by == By::position ? position_of(embed.step, row)
                                                 : extras.type;
    if (embed.by == By::token && decoded_tokens && first_column() == 0 &&
        blockIdx.x < __ldcg(&embed.step.counts->decode_rows))
      decoded_tokens[blockIdx.x] = index;
    if (extras.features && embed.first_feature >= 0) {
      x = __ldcv(reinterpret_cast<const float4*>(extras.features + embed.first_feature + first_column()));
    } else if (embed.by != By::nothing) {
      x = embedding_at(embed.table, min(index, embed.table.strips * kStripRows - 1),
                       first_column());  // drafts may overshoot
    }
    if (embed.residual) accumulate(x, 1, load_four(embed.residual + writer.offset()));
  }
  if (writer.live()) store_four(embed.output.data, writer.offset(), embed.output.wide, x);
  writer.write(nullptr, x);
}

// A row in the registers of one block.
class HeldRow {
 public:
  static constexpr int kThreads = 512;

  template <typename Source>
  __device__ __forceinline__ HeldRow(int width, Source source) : width_(width) {
    for_each([&](float4& four, int column) { four = source(column); });
  }

  __device__ __forceinline__ void normalise(const Join::Norm& norm) {
    __shared__ float warp_squares[kThreads / 32];
    if (norm.scale == nullptr) return;
    float squares = 0;
    for_each([&](float4& four, int column) {
      const float4 scale = __ldg(reinterpret_cast<const float4*>(norm.scale + column));
      squares += dot(four, four);
      four = {four.x * scale.x, four.y * scale.y, four.z * scale.z, four.w * scale.w};
    });
    squares = lanes_sum(squares);
    if (lane_index() == 0) warp_squares[threadIdx.x / 32] = squares;
    __syncthreads();
    squares = lanes_sum<1, kThreads / 32>(warp_squares[lane_index() % (kThreads / 32)]);
    __syncthreads();
    const float factor = rsqrtf(squares / width_ + norm.eps);
    for_each([&](float4& four, int) { four = four * factor; });
  }

  __device__ __forceinline__ void store(Bf16* row) {
    for_each([&](float4& four, int column) { store_four(row + column, four); });
  }

 private:
  static constexpr int kFours = kMaxJoinWidth / (4 * kThreads);

  template <typename Visit>
  __device__ __forceinline__ void for_each(Visit visit) {
#pragma unroll
    for (int i = 0; i < kFours; ++i) {
      if (const int column = 4 * (i * kThreads + threadIdx.x); column < width_) visit(fours_[i], column);
    }
  }

  int width_;
  float4 fours_[kFours];
};

// A block makes one half of a row.
__global__ void __maxnreg__(56) join_kernel(const __grid_constant__ Join join, uint64_t* stamp) {
  const int index = blockIdx.x, token_width = join.table.k_tiles * kTileCols, width = join.hidden_width;
  if (threadIdx.x == 0 && index == 0) {
    const Join::Norm& norm = blockIdx.y == 0 ? join.token_norm : join.hidden_norm;
    prefetch_to_l2(norm.scale, 4 * (blockIdx.y == 0 ? token_width : width));
    if (blockIdx.y == 1 && join.operand_norm.scale) prefetch_to_l2(join.operand_norm.scale, 4 * width);
  }
  await_predecessor(stamp);
  const Row row = load_struct(join.step.rows + index);
  if (index >= __ldcg(&join.step.counts->rows)) return;
  Bf16* output = join.output + int64_t{index} * (token_width + width);
  if (blockIdx.y == 0) {
    const Token token = token_of(join.step, row);
    HeldRow embedding(token_width, [&](int column) { return embedding_at(join.table, token, column); });
    embedding.normalise(join.token_norm);
    return embedding.store(output);
  }

  const auto hidden_of = [&](int64_t source) {
    HeldRow hidden(width, [&](int column) { return load_four(join.hidden + source * width + column); });
    hidden.normalise(join.operand_norm);
    return hidden;
  };
  Bf16* carried = join.carried + int64_t{row.slot} * width;
  const auto before_first_row = [&] {
    const bool exists = position_of(join.step, row) > 0;
    return HeldRow(width, [&](int column) { return exists ? load_four(carried + column) : float4{}; });
  };
  HeldRow before = row.offset == 0 ? before_first_row() : hidden_of(index - join.upkeep);
  before.normalise(join.hidden_norm);
  before.store(output + token_width);
  if (join.upkeep && row.offset == 0) hidden_of(index + __ldcg(&join.step.runs[row.slot].kept) - 1).store(carried);
}

__global__ void __launch_bounds__(kRowThreads) stage_kernel(const __grid_constant__ Stage stage, uint64_t* stamp) {
  const RowWriter writer(stage.step, stage.width, stage.norm);
  await_predecessor(stamp);
  writer.write(nullptr, writer.live() ? load_four(stage.input + writer.offset()) : float4{});
}

__global__ void __launch_bounds__(kRowThreads)
    reorder_kernel(const __grid_constant__ ReorderInputs job, uint64_t* stamp) {
  const bool live = first_column() < job.width;
  const int4 from = live ? __ldg(reinterpret_cast<const int4*>(job.order + first_column())) : int4{};
  await_predecessor(stamp);
  const int64_t row = int64_t{blockIdx.x} * job.width;
  const auto at = [&](int column) -> uint32_t { return __ldcg(job.input + row + column); };
  if (live)
    *reinterpret_cast<uint2*>(job.output + row + first_column()) = {at(from.x) | at(from.y) << 16,
                                                                    at(from.z) | at(from.w) << 16};
}

}  // namespace

void launch(const Embed& embed, const Queue& queue) {
  enqueue<embed_kernel>(queue, row_grid(embed.rows, embed.width), embed, queue.decoded_tokens);
}

void launch(const Join& join, const Queue& queue) {
  enqueue<join_kernel>(queue, {dim3(join.rows, 2), HeldRow::kThreads}, join);
}

void launch(const ReorderInputs& job, const Queue& queue) {
  enqueue<reorder_kernel>(queue, row_grid(job.rows, job.width), job);
}

void launch(const Stage& stage, const Queue& queue) {
  enqueue<stage_kernel>(queue, row_grid(stage.rows, stage.width), stage);
}

}  // namespace sluice::cuda
