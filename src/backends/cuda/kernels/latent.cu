#include "backends/cuda/kernels/attention.cuh"
#include "backends/cuda/kernels/fours.cuh"
#include "backends/cuda/kernels/latent.h"

// The products with each head's own matrices have the rows as A, and read their B straight from the packed strips.
namespace sluice::cuda {
namespace {

constexpr int kWarps = 8;
constexpr int kSharedDim = kLatentKeyDim - kWideDim;
constexpr int kTileRows = 32;

// A block prepares one row.
__global__ void __launch_bounds__(32 * kWarps) prepare_kernel(const __grid_constant__ Latent layer, uint64_t* stamp) {
  __shared__ float2 turns[kSharedDim / 2];
  __shared__ __align__(8) float exchange[kWarps][kSharedDim];
  const LatentShape& dims = layer.dims;
  const int64_t index = blockIdx.x;
  if (index >= __ldcg(&layer.step.counts->rows)) return;
  const Row row = load_struct(layer.step.rows + index);
  const int position = position_of(layer.step, row), warp = warp_index();
  const int element_bytes = layer.fp8_cache ? 1 : 2;
  std::byte* cached = cached_latent(layer, row.slot, position);
  const Bf16* source = layer.latents + index * (dims.latent_dim + dims.shared_dim);
  HeadVector<kWideDim> scale = {};
  if (warp == 0) scale.load(layer.k_norm, dims.latent_dim);
  compute_turns(turns, layer, index, position);
  __syncthreads();
  await_predecessor(stamp);

  if (warp == 0) {
    HeadVector<kWideDim> latent;
    latent.load(source, dims.latent_dim);
    latent.normalise(scale, layer.k_eps, dims.latent_dim);
    return latent.cache(layer, kKeys, cached);
  }
  const int heads = layer.shape.heads;
  const auto load = [&](HeadVector<kSharedDim>& vector, int head) {  // the key counts as one more head
    const Bf16* query = layer.qkv + (index * heads + head) * (dims.key_dim + dims.shared_dim);
    if (head <= heads) vector.load(head < heads ? query + dims.key_dim : source + dims.latent_dim, dims.shared_dim);
  };
  constexpr int kBatch = 5, kStep = kWarps - 1;
  for (int first = warp - 1; first <= heads; first += kBatch * kStep) {
    HeadVector<kSharedDim> vectors[kBatch];
#pragma unroll
    for (int i = 0; i < kBatch; ++i) load(vectors[i], first + i * kStep);
#pragma unroll
    for (int i = 0; i < kBatch; ++i) {
      const int head = first + i * kStep;
      if (head > heads) break;
      vectors[i].rotate(turns, layer.frequency_count, layer.interleaved, exchange[warp]);
      if (head == heads) return vectors[i].cache(layer, kKeys, cached + kWideDim * element_bytes);
      Bf16* query = layer.absorbed + (index * heads + head) * kLatentKeyDim;
      vectors[i].store(query + kWideDim);
      for (int d = dims.latent_dim + 2 * lane_index(); d < kWideDim; d += 64) store_pair(query + d, 0, 0);
    }
  }
}

// The first of a head's strips of K. Those of V follow.
__device__ __forceinline__ int first_strip(const Latent& layer, int head) {
  return head * (layer.dims.key_dim + layer.dims.value_dim) / kStripRows;
}

// A lane's A fragment of a strip's `step`th 16 columns. See packing.h.
__device__ __forceinline__ const uint4* fragment_at(const PackedMatrix& weights, int strip, int step) {
  return reinterpret_cast<const uint4*>(weights.tiles + strip * weights.strip_bytes()) + 32 * step + lane_index();
}

// A warp makes 64 columns of kTileRows rows of one head. The sum runs over a strip's rows, so its fragments are
// transposed, which leaves a lane rows 4t and 4t + 2 in one register and 4t + 1 and 4t + 3 in the other.
__global__ void __launch_bounds__(128) absorb_kernel(const __grid_constant__ Latent layer, uint64_t* stamp) {
  const LatentShape& dims = layer.dims;
  const int head = blockIdx.y, first = first_strip(layer, head), strips = dims.key_dim / kStripRows;
  const int rows = __ldcg(&layer.step.counts->rows), first_row = (4 * blockIdx.z + warp_index()) * kTileRows;
  const int g = lane_index() / 4, t = lane_index() % 4;
  for (int strip = 0; strip < strips && blockIdx.z == 0; ++strip)
    prefetch_line(fragment_at(layer.weights, first + strip, 4 * blockIdx.x + warp_index()));
  await_predecessor(stamp);
  if (first_row >= rows) return;

  const auto vector = [&](int i) { return int64_t{min(first_row + 8 * i + g, rows - 1)} * layer.shape.heads + head; };
  float sums[2][8][4] = {};
#pragma unroll 4
  for (int strip = 0; strip < strips; ++strip) {
    const float4 scales = load_four(layer.weights.row_scales + (first + strip) * kStripRows + 4 * t);
    Fragment a[2];
#pragma unroll
    for (int i = 0; i < 4; ++i) {
      const float4 q =
          load_four(layer.qkv + vector(i) * (dims.key_dim + dims.shared_dim) + kStripRows * strip + 4 * t) * scales;
      a[i / 2][i % 2] = pack_bf16(q.x, q.z), a[i / 2][i % 2 + 2] = pack_bf16(q.y, q.w);
    }
#pragma unroll
    for (int step = 0; step < 4; ++step) {
      const uint4 words = __ldg(fragment_at(layer.weights, first + strip, 4 * blockIdx.x + step));
      const Fragment b{transpose(words.x), transpose(words.y), transpose(words.z), transpose(words.w)};
#pragma unroll
      for (int i = 0; i < 4; ++i) mma(sums[i / 2][2 * step + i % 2], a[i / 2], b[i % 2 * 2], b[i % 2 * 2 + 1]);
    }
  }
#pragma unroll
  for (int i = 0; i < 4; ++i) {
    if (first_row + 8 * i + g >= rows) break;
    Bf16* output = layer.absorbed + vector(i) * kLatentKeyDim + kTileCols * blockIdx.x + 2 * t;
#pragma unroll
    for (int n = 0; n < 8; ++n) store_pair(output + 8 * n, sums[i / 2][n][i % 2 * 2], sums[i / 2][n][i % 2 * 2 + 1]);
  }
}

// A block takes kTileRows rows of one head, and a warp a strip of the outputs. Its even rows make one product and its
// odd rows another.
__global__ void __launch_bounds__(32 * kWarps) expand_kernel(const __grid_constant__ Latent layer, uint64_t* stamp) {
  constexpr int kPanelBytes = kTileRows * kPanelRowBytes;
  __shared__ __align__(1024) std::byte panels[kWideDim / kTileCols][kPanelBytes];
  admit_successor();
  const LatentShape& dims = layer.dims;
  const int head = blockIdx.x, first_row = blockIdx.y * kTileRows, rows = __ldcg(&layer.step.counts->rows) - first_row;
  const int first = first_strip(layer, head) + dims.key_dim / kStripRows, strips = dims.value_dim / kStripRows;
  const int tiles = layer.weights.k_tiles;
  for (int line = threadIdx.x; blockIdx.y == 0 && line < strips * layer.weights.strip_bytes() / 128; line += blockDim.x)
    prefetch_line(layer.weights.tiles + first * layer.weights.strip_bytes() + 128 * line);
  await_predecessor(stamp);
  if (rows <= 0) return;

  const auto vector = [&](int row) { return int64_t{first_row + row} * layer.shape.heads + head; };
  const int own_row = threadIdx.x / 8, piece = threadIdx.x % 8;
  for (int tile = 0; tile < tiles; ++tile) {
    copy_async(shared_address(panels[tile]) + panel_offset(own_row, piece),
               layer.attended + vector(min(own_row, rows - 1)) * kWideDim + kTileCols * tile + 8 * piece);
  }
  await_all_copies();
  __syncthreads();

  for (int strip = warp_index(); strip < strips; strip += kWarps) {
    float sums[2][2][4] = {};
#pragma unroll 4
    for (int tile = 0; tile < tiles; ++tile) {
#pragma unroll
      for (int step = 0; step < 4; ++step) {
        const uint4 b = __ldg(fragment_at(layer.weights, first + strip, 4 * tile + step));
#pragma unroll
        for (int half = 0; half < 2; ++half) {
          Fragment a;
          load_fragment(a, shared_address(panels[tile]), 16 * half, step);
          mma(sums[half][0], a, b.x, b.z), mma(sums[half][1], a, b.y, b.w);
        }
      }
    }
    const int column = kStripRows * strip + lane_index() % 4 * 4;
    const float4 scales = load_four(layer.weights.row_scales + first * kStripRows + column);
#pragma unroll
    for (int i = 0; i < 4; ++i) {
      const float *even = sums[i / 2][0] + i % 2 * 2, *odd = sums[i / 2][1] + i % 2 * 2;
      if (const int row = 8 * i + lane_index() / 4; row < rows)
        store_four(layer.output + vector(row) * dims.value_dim + column,
                   float4{even[0], odd[0], even[1], odd[1]} * scales);
    }
  }
}

}  // namespace

void launch(const Latent& layer, const Queue& queue) {
  const int heads = layer.shape.heads, row_tiles = ceil_div(layer.rows, kTileRows);
  switch (layer.pass) {
    case Latent::Pass::prepare: return enqueue<prepare_kernel>(queue, {dim3(layer.rows), 32 * kWarps}, layer);
    case Latent::Pass::absorb:
      return enqueue<absorb_kernel>(queue, {dim3(layer.weights.k_tiles, heads, ceil_div(row_tiles, 4)), 128}, layer);
    case Latent::Pass::expand: return enqueue<expand_kernel>(queue, {dim3(heads, row_tiles), 32 * kWarps}, layer);
  }
}

}  // namespace sluice::cuda
