#include "backends/cuda/kernels/codecs.cuh"
#include "backends/cuda/kernels/launch.cuh"

// The operands of the FP8 GEMM.
namespace sluice::cuda {
namespace {

constexpr float kLargestFp8 = 448;
constexpr int kRuns = 2;  // of 16 columns, for each thread

// A row has blockDim.x threads, and stays in their registers while its largest magnitude is found.
__global__ void __launch_bounds__(1024) round_inputs_kernel(const __grid_constant__ RoundInputs job, uint64_t* stamp) {
  __shared__ float warp_largest[32];
  const int row = blockIdx.x * blockDim.y + threadIdx.y, warps = blockDim.x / 32;
  const auto column = [&](int run) { return 16 * (run * blockDim.x + threadIdx.x); };
  const auto live = [&](int run) { return row < job.rows && column(run) < job.width; };
  await_predecessor(stamp);

  uint32_t pairs[kRuns][8] = {};
  __nv_bfloat162 largest_pair = as_pair(0);
#pragma unroll
  for (int i = 0; i < 2 * kRuns; ++i) {
    const uint4* source = reinterpret_cast<const uint4*>(job.input + int64_t{row} * job.width + column(i / 2));
    if (live(i / 2)) reinterpret_cast<uint4*>(pairs)[i] = __ldcg(source + i % 2);
  }
#pragma unroll
  for (int i = 0; i < 8 * kRuns; ++i) largest_pair = __hmax2(largest_pair, __habs2(as_pair(pairs[i / 8][i % 8])));
  float largest = lanes_max(fmaxf(__low2float(largest_pair), __high2float(largest_pair)));
  if (lane_index() == 0) warp_largest[threadIdx.y * warps + threadIdx.x / 32] = largest;
  __syncthreads();
  largest = lanes_max(lane_index() < warps ? warp_largest[threadIdx.y * warps + lane_index()] : 0);

  const float scale = fmaxf(largest, 0x1p-100F) / kLargestFp8, inverse = 1 / scale;
  if (threadIdx.x == 0 && row < job.rows) job.scales[row] = scale;
#pragma unroll
  for (int run = 0; run < kRuns; ++run) {
    uint32_t words[4];
#pragma unroll
    for (int t = 0; t < 4; ++t) {
      const float2 low = unpack_bf16(pairs[run][t]), high = unpack_bf16(pairs[run][t + 4]);
      words[t] = pack_fp8(float4{high.x, low.x, high.y, low.y} * inverse);
    }
    if (live(run))
      *reinterpret_cast<uint4*>(job.output + int64_t{row} * job.width + column(run)) = {words[0], words[1], words[2],
                                                                                        words[3]};
  }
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
  const int threads = round_up(ceil_div(job.width, 16 * kRuns), 32), rows = std::max(256 / threads, 1);
  enqueue<round_inputs_kernel>(queue, {dim3(ceil_div(job.rows, rows)), dim3(threads, rows)}, job);
}

void launch(const RoundWeights& job, const Queue& queue) {
  enqueue<round_weights_kernel>(
      queue, {dim3(ceil_div(job.source.k_tiles, kTileWarps), job.source.strips), 32 * kTileWarps}, job);
}

}  // namespace sluice::cuda
