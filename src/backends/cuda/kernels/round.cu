#include "backends/cuda/kernels/round.cuh"

// The operands of the FP8 GEMM.
namespace sluice::cuda {
namespace {

__global__ void __launch_bounds__(1024) round_inputs_kernel(const __grid_constant__ RoundInputs job, uint64_t* stamp) {
  RowToRound row;
  await_predecessor(stamp);
  if (row.row() < job.rows) row.load(job.input, job.width);
  row.round(job);
}

constexpr int kTileWarps = 8;

// A warp rounds one tile.
__global__ void __launch_bounds__(32 * kTileWarps)
    round_weights_kernel(const __grid_constant__ RoundWeights job, uint64_t* stamp) {
  using Source = Codec<Packing::nvfp4>;
  constexpr float kGain = 16;  // the largest decoded weight, 6 * 448 / 2^7, becomes 336
  const int strip = blockIdx.y, k_tile = blockIdx.x * kTileWarps + warp_index(), lane = lane_index();
  const int64_t tile = int64_t{strip} * job.source.k_tiles + min(k_tile, job.source.k_tiles - 1);
  const std::byte* source = job.source.tiles + tile * tile_bytes(Packing::nvfp4) + 16 * lane;
  const Source::Share share{__ldg(reinterpret_cast<const uint4*>(source)),
                            __ldg(reinterpret_cast<const uint2*>(source + distance_to_scales(Packing::nvfp4)))};
  await_predecessor(stamp);
  if (k_tile >= job.source.k_tiles) return;

  uint32_t words[8];
#pragma unroll
  for (int i = 0; i < 8; ++i) {
    Fragment a;
    Source::decode(a, share, i / 2);
    const float2 low = unpack_bf16(a[i % 2]), high = unpack_bf16(a[i % 2 + 2]);
    words[i] = pack_fp8(float4{high.x, low.x, high.y, low.y} * kGain);
  }
  uint4* target = reinterpret_cast<uint4*>(job.target.tiles + tile * tile_bytes(Packing::fp8)) + lane;
  target[0] = {words[0], words[1], words[2], words[3]};
  target[32] = {words[4], words[5], words[6], words[7]};
  const int row = strip * kStripRows + lane;
  if (k_tile == 0 && lane < kStripRows) job.target.row_scales[row] = job.source.row_scales[row] / kGain;
}

}  // namespace

void launch(const RoundInputs& job, const Queue& queue) {
  enqueue<round_inputs_kernel>(queue, RowToRound::grid(job.rows, job.width), job);
}

void launch(const RoundWeights& job, const Queue& queue) {
  enqueue<round_weights_kernel>(
      queue, {dim3(ceil_div(job.source.k_tiles, kTileWarps), job.source.strips), 32 * kTileWarps}, job);
}

}  // namespace sluice::cuda
