#include "backends/cuda/kernels/activation.cuh"
#include "backends/cuda/kernels/launch.cuh"
#include "backends/cuda/kernels/narrow_product.cuh"
#include "backends/cuda/kernels/scores.cuh"

// A mixture of experts for the fewest rows, on Hopper, where the limit is the chain of dependent steps. A block routes
// its row for itself and asks for all its weights at once. Rows that choose the same expert share it only through L2.
namespace sluice::cuda {
namespace {

#ifdef __CUDA_ARCH_FEAT_SM90_ALL

// Called by the whole warp.
template <int kPerLane>
__device__ __forceinline__ Choice choose(const Routing& routing, int row) {
  Scores<kPerLane> scores;
  scores.load(routing, row);
  return scores.choose(routing);
}

// The sums of this lane's two features. All eight tokens are the same row.
__device__ __forceinline__ float2 multiply(Packing packing, uint32_t weights, uint32_t inputs, int tiles) {
  NarrowProduct product;
  weights += 16 * lane_index(), inputs += lane_index() / 8 * 16;
  with_codec(packing, [&](auto codec) {
    using Codec = decltype(codec);
    const int to_scales = distance_to_scales(Codec::kPacking);
    typename Codec::Share next = Codec::load(weights, to_scales);
#pragma unroll 2
    for (int tile = 0; tile < tiles; ++tile) {
      const typename Codec::Share share = next;
      next = Codec::load(weights + min(tile + 1, tiles - 1) * tile_bytes(Codec::kPacking), to_scales);
      product.add_tile<Codec>(share, inputs + tile * kPanelRowBytes);
    }
  });
  const float4 sums = product.sums();
  return {sums.x, sums.z};
}

// What a lane's two sums are multiplied by, and what is then added.
struct Affine {
  float2 scales = {}, biases = {};

  __device__ __forceinline__ void load(const ExpertStrips::Bank& bank, int expert) {
    const int pair = (expert * bank.weights.strips + blockIdx.x) * (kStripRows / 2) + lane_index() / 4;
    scales = __ldg(reinterpret_cast<const float2*>(bank.weights.row_scales) + pair);
    if (bank.biases) biases = __ldg(reinterpret_cast<const float2*>(bank.biases) + pair);
  }
};

__device__ __forceinline__ const std::byte* strip_of(const PackedMatrix& weights, int expert) {
  return weights.tiles + (int64_t{expert} * weights.strips + blockIdx.x) * weights.strip_bytes();
}

// Called by the whole block. Gives each warp its own.
__device__ __forceinline__ Barrier prepare_barriers(uint64_t* barriers) {
  const Barrier own{shared_address(barriers + warp_index())};
  if (is_elected()) own.initialise(1);
  GroupCore::see_shared_writes();
  __syncthreads();
  return own;
}

#endif

// A block has one strip for one choice of one row, and its warps split K.
template <int kPerLane>
__global__ void __launch_bounds__(32 * ExpertStrips::kUpWarps)
    strips_up_kernel(const __grid_constant__ ExpertStrips job, uint64_t* stamp) {
#ifdef __CUDA_ARCH_FEAT_SM90_ALL
  constexpr int kWarps = ExpertStrips::kUpWarps;
  extern __shared__ __align__(128) std::byte memory[];
  __shared__ uint64_t barriers[kWarps];
  __shared__ float2 parts[kWarps][kStripRows / 2];
  const int warp = warp_index(), lane = lane_index(), choice = blockIdx.y, row = blockIdx.z;
  const bool routed = choice < job.top_k;
  const ExpertStrips::Bank bank = routed ? job.routed_bank : job.shared_bank;
  if (blockIdx.x >= bank.weights.strips || row >= __ldcg(job.rows)) return;
  const Barrier landed = prepare_barriers(barriers);

  // Lane w of the first warp asks for warp w's share.
  const int k_tiles = bank.weights.k_tiles, bytes = tile_bytes(bank.weights.packing), owner = warp == 0 ? lane : warp;
  const int first = k_tiles * owner / kWarps, tiles = k_tiles * (owner + 1) / kWarps - first;
  const uint32_t inputs = shared_address(memory) + first * kPanelRowBytes;
  const uint32_t weights = shared_address(memory) + k_tiles * kPanelRowBytes + first * bytes;
  if (warp == 0) Scores<kPerLane>::prepare(job);
  await_predecessor(stamp);
  Affine affine;
  double squares = 0;
  if (warp == 0) {
    if (job.norm.squares) squares = __ldcg(job.norm.squares + row * job.norm.squares_stride);
    const int expert = routed ? __shfl_sync(kAllLanes, choose<kPerLane>(job, row).expert, choice) : 0;
    if (lane < kWarps) {
      const Barrier own{landed.address + 8 * lane};
      const bool wanted = expert != kAbsent && tiles > 0;
      own.expect(wanted ? tiles * (bytes + kPanelRowBytes) : 0);
      if (wanted) copy_bulk_once(weights, strip_of(bank.weights, expert) + first * bytes, tiles * bytes, own);
      if (wanted) copy_bulk(inputs, job.input + (row * k_tiles + first) * kTileCols, tiles * kPanelRowBytes, own);
    }
    affine.load(bank, max(expert, 0));
  }
  landed.await(0);
  float2 sum = multiply(bank.weights.packing, uniform(weights), uniform(inputs), uniform(tiles));
  if (lane % 4 == 0) parts[warp][lane / 4] = sum;
  __syncthreads();
  if (warp > 0 || lane % 4 > 0) return;

#pragma unroll
  for (int i = 1; i < kWarps; ++i) sum = {sum.x + parts[i][lane / 4].x, sum.y + parts[i][lane / 4].y};
  const float factor = fast_rsqrt(static_cast<float>(squares) * job.norm.inverse_width + job.norm.eps);
  const float even = fmaf(sum.x * affine.scales.x, factor, affine.biases.x);
  const float odd = fmaf(sum.y * affine.scales.y, factor, affine.biases.y);
  Bf16* hidden = job.hidden + (row * job.choices() + choice) * job.hidden_stride;
  const int pair = blockIdx.x * (kStripRows / 2) + lane / 4;
  if (job.gated) {
    hidden[pair] = narrow(activate(job.activation, even, odd));
  } else {
    store_pair(hidden + 2 * pair, activate(job.activation, even), activate(job.activation, odd));
  }
#endif
}

// A block has one strip of one row's output, and a warp for each choice.
template <int kPerLane>
__global__ void __launch_bounds__(32 * kMaxChoices)
    strips_down_kernel(const __grid_constant__ ExpertStrips job, uint64_t* stamp) {
#ifdef __CUDA_ARCH_FEAT_SM90_ALL
  extern __shared__ __align__(128) std::byte memory[];
  __shared__ uint64_t barriers[kMaxChoices];
  __shared__ Choice chosen[kMaxChoices];
  __shared__ float2 parts[kMaxChoices][kStripRows / 2];
  const int warp = warp_index(), lane = lane_index(), row = blockIdx.y;
  admit_successor();
  const bool live = row < __ldcg(job.rows);
  if (live && warp == 0) {
    const Choice choice = choose<kPerLane>(job, row);
    if (lane < kMaxChoices) chosen[lane] = choice;
  }
  const Barrier landed = prepare_barriers(barriers);

  const bool routed = warp < job.top_k;
  const ExpertStrips::Bank bank = routed ? job.routed_bank : job.shared_bank;
  const int expert = routed ? chosen[warp].expert : 0, k_tiles = bank.weights.k_tiles;
  const bool works = live && expert != kAbsent;
  const uint32_t inputs = shared_address(memory) + warp * job.routed_bank.bytes(),
                 weights = inputs + k_tiles * kPanelRowBytes;
  const Bf16* hidden = job.hidden + (row * job.choices() + warp) * job.hidden_stride;
  Affine affine;
  if (works) {
    if (is_elected()) {
      landed.expect(bank.bytes());
      copy_bulk_once(weights, strip_of(bank.weights, expert), bank.weights.strip_bytes(), landed);
    }
    affine.load(bank, expert);
  }
  if (threadIdx.x == 0 && blockIdx.x == gridDim.x - 1 && row == gridDim.y - 1) pass_turn(job.next_turn);
  if (!live) return;
  const int feature = blockIdx.x * kStripRows + lane / 4 * 2, at = row * gridDim.x * kStripRows + feature;
  const float2 residual = warp == 0 && job.residual ? unpack_bf16(load_pair(job.residual + at)) : float2{};
  const float2 scale =
      warp == 0 && job.norm.scaled ? __ldg(reinterpret_cast<const float2*>(job.norm.scale + feature)) : float2{};
  await_predecessor(stamp);

  float2 sum = {};
  if (works) {
    if (is_elected()) copy_bulk(inputs, hidden, k_tiles * kPanelRowBytes, landed);
    const float weight = chosen[warp].weight;
    landed.await(0);
    sum = multiply(bank.weights.packing, weights, inputs, k_tiles);
    sum = {weight * fmaf(sum.x, affine.scales.x, affine.biases.x),
           weight * fmaf(sum.y, affine.scales.y, affine.biases.y)};
  }
  if (lane % 4 == 0) parts[warp][lane / 4] = sum;
  __syncthreads();
  if (warp > 0) return;

  sum = {};
#pragma unroll
  for (int i = lane % 4; i < kMaxChoices; i += 4) {
    if (i < job.choices()) sum = {sum.x + parts[i][lane / 4].x, sum.y + parts[i][lane / 4].y};
  }
  sum = {residual.x + lanes_sum<1, 4>(sum.x), residual.y + lanes_sum<1, 4>(sum.y)};
  if (lane % 4 == 0) store_pair(job.output + at, sum.x, sum.y);
  if (!job.norm.scaled) return;
  if (lane % 4 == 1) store_pair(job.norm.scaled + at, sum.x * scale.x, sum.y * scale.y);
  const float squares = lanes_sum<4, 32>(sum.x * sum.x + sum.y * sum.y);
  if (lane == 0) add_squares(job.norm, row, squares);
#endif
}

}  // namespace

void launch(const ExpertStrips& job, const Queue& queue) {
  dispatch<8, 16>(job.experts <= 256 ? 8 : 16, [&](auto per_lane) {
    const unsigned strips = std::max(job.routed_bank.weights.strips, job.shared_bank.weights.strips);
    if (job.down) {
      enqueue<strips_down_kernel<per_lane.value>>(
          queue, {dim3(strips, job.most_rows), 32U * job.choices(), std::max(job.shared_bytes(), job.reserved_bytes)},
          job);
    } else {
      enqueue<strips_up_kernel<per_lane.value>>(
          queue, {dim3(strips, job.choices(), job.most_rows), 32 * ExpertStrips::kUpWarps, job.shared_bytes()}, job);
    }
  });
}

}  // namespace sluice::cuda
