#include "backends/cuda/kernels/attention.cuh"
#include "backends/cuda/kernels/fours.cuh"
#include "backends/cuda/kernels/latent.h"

// The products with each head's own matrices have the rows as A, and make their B from the packed strips
// before the previous launch has ended.
namespace sluice::cuda {
namespace {

constexpr int kWarps = 8;
constexpr int kSharedDim = kLatentKeyDim - kWideDim;
constexpr int kTileRows = 32;
constexpr int kProductWarps = 4;

// A block prepares one row.
__global__ void __launch_bounds__(32 * kWarps) prepare_kernel(const __grid_constant__ Latent layer, uint64_t* stamp) {
  __shared__ float2 turns[kSharedDim / 2];
  __shared__ __align__(8) float exchange[kWarps][kSharedDim];
  admit_successor();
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

// A strip's share of 64 columns, as B.
struct TransposedStrip {
  uint4 fragments[4][32];
  float4 scales[4];
};

// A warp makes 64 columns of kTileRows rows of one head. The sum runs over a strip's rows, so its fragments are
// transposed, which leaves a lane rows 4t and 4t + 2 in one register and 4t + 1 and 4t + 3 in the other.
__global__ void __launch_bounds__(32 * kProductWarps, 3)
    absorb_kernel(const __grid_constant__ Latent layer, uint64_t* stamp) {
  constexpr int kBatch = 8;  // strips whose loads are on their way at once
  extern __shared__ TransposedStrip transposed[];
  const LatentShape& dims = layer.dims;
  const int head = blockIdx.y, first = first_strip(layer, head), strips = dims.key_dim / kStripRows,
            warp = warp_index();
  const int rows = __ldcg(&layer.step.counts->rows), first_row = (kProductWarps * blockIdx.z + warp) * kTileRows;
  const int g = lane_index() / 4, t = lane_index() % 4;
  for (int done = 0; done < strips; done += kBatch) {
    uint4 words[kBatch];
#pragma unroll
    for (int i = 0; i < kBatch; ++i)
      words[i] = __ldg(fragment_at(layer.weights, first + min(done + i, strips - 1), 4 * blockIdx.x + warp));
#pragma unroll
    for (int i = 0; i < kBatch && done + i < strips; ++i) {
      transposed[done + i].fragments[warp][lane_index()] = {transpose(words[i].x), transpose(words[i].y),
                                                            transpose(words[i].z), transpose(words[i].w)};
    }
  }
  for (int i = threadIdx.x; i < 4 * strips; i += blockDim.x)
    transposed[i / 4].scales[i % 4] = load_four(layer.weights.row_scales + first * kStripRows + 4 * i);
  __syncthreads();
  await_predecessor(stamp);
  if (first_row >= rows) return;

  const auto vector = [&](int i) { return int64_t{min(first_row + 8 * i + g, rows - 1)} * layer.shape.heads + head; };
  float sums[2][8][4] = {};
#pragma unroll 1
  for (int done = 0; done < strips; done += kBatch) {
    uint2 queries[kBatch][4];
#pragma unroll
    for (int i = 0; i < 4 * kBatch; ++i) {
      const Bf16* query = layer.qkv + vector(i % 4) * (dims.key_dim + dims.shared_dim);
      queries[i / 4][i % 4] =
          __ldcg(reinterpret_cast<const uint2*>(query + kStripRows * min(done + i / 4, strips - 1)) + t);
    }
#pragma unroll
    for (int index = 0; index < kBatch && done + index < strips; ++index) {
      const TransposedStrip& strip = transposed[done + index];
      Fragment a[2];
#pragma unroll
      for (int i = 0; i < 4; ++i) {
        const float4 q = unpack_bf16(queries[index][i]) * strip.scales[t];
        a[i / 2][i % 2] = pack_bf16(q.x, q.z), a[i / 2][i % 2 + 2] = pack_bf16(q.y, q.w);
      }
#pragma unroll
      for (int i = 0; i < 8; ++i) {
        const uint4 b = strip.fragments[i / 2][lane_index()];
        mma(sums[i % 2][i / 2 * 2], a[i % 2], b.x, b.y), mma(sums[i % 2][i / 2 * 2 + 1], a[i % 2], b.z, b.w);
      }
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

// A block takes kTileRows rows of one head, and a warp holds a strip of V. Its even rows make one product and its odd
// rows another.
__global__ void __launch_bounds__(32 * kProductWarps, 2)
    expand_kernel(const __grid_constant__ Latent layer, uint64_t* stamp) {
  constexpr int kMostTiles = kWideDim / kTileCols;
  __shared__ __align__(1024) std::byte panels[kMostTiles][kTileRows * kPanelRowBytes];
  admit_successor();
  const LatentShape& dims = layer.dims;
  const int head = blockIdx.y, tiles = layer.weights.k_tiles;
  const int strips = dims.value_dim / kStripRows, own = kProductWarps * blockIdx.x + warp_index();
  const int strip = first_strip(layer, head) + dims.key_dim / kStripRows + min(own, strips - 1),
            quad = lane_index() % 4 * 4;
  uint4 weights[4 * kMostTiles];
#pragma unroll
  for (int i = 0; i < 4 * kMostTiles; ++i)
    weights[i] = __ldcg(fragment_at(layer.weights, strip, min(i, 4 * tiles - 1)));
  const float4 scales = load_four(layer.weights.row_scales + strip * kStripRows + quad);
  const int rows = __ldcg(&layer.step.counts->rows);
  await_predecessor(stamp);

  const auto vector = [&](int row) { return int64_t{row} * layer.shape.heads + head; };
#pragma unroll 1
  for (int first_row = blockIdx.z * kTileRows; first_row < rows; first_row += gridDim.z * kTileRows) {
    for (int i = 0; i < 2 * tiles; ++i) {
      const int row = i % 2 * 16 + threadIdx.x / 8, piece = threadIdx.x % 8;
      copy_async(shared_address(panels[i / 2]) + panel_offset(row, piece),
                 layer.attended + vector(min(first_row + row, rows - 1)) * kWideDim + i / 2 * kTileCols + 8 * piece);
    }
    await_all_copies();
    __syncthreads();
    float sums[2][2][4] = {};
#pragma unroll
    for (int step = 0; step < 4 * kMostTiles; ++step) {
      if (step / 4 >= tiles) break;
#pragma unroll
      for (int half = 0; half < 2; ++half) {
        Fragment a;
        load_fragment(a, shared_address(panels[step / 4]), 16 * half, step % 4);
        mma(sums[half][0], a, weights[step].x, weights[step].z),
            mma(sums[half][1], a, weights[step].y, weights[step].w);
      }
    }
#pragma unroll
    for (int i = 0; i < 4; ++i) {
      const float *even = sums[i / 2][0] + i % 2 * 2, *odd = sums[i / 2][1] + i % 2 * 2;
      if (const int row = first_row + 8 * i + lane_index() / 4; row < rows && own < strips) {
        store_four(layer.output + vector(row) * dims.value_dim + kStripRows * own + quad,
                   float4{even[0], odd[0], even[1], odd[1]} * scales);
      }
    }
    __syncthreads();
  }
}

}  // namespace

void launch(const Latent& layer, const Queue& queue) {
  const int heads = layer.shape.heads, row_tiles = ceil_div(layer.rows, kTileRows);
  const int key_strips = layer.dims.key_dim / kStripRows, value_strips = layer.dims.value_dim / kStripRows;
  const Grid absorb{dim3(layer.weights.k_tiles, heads, ceil_div(row_tiles, kProductWarps)), 32 * kProductWarps,
                    key_strips * static_cast<int>(sizeof(TransposedStrip))};
  constexpr int kMostBlocks = 32;  // along the rows, so that each uses its weights several times
  const Grid expand{dim3(ceil_div(value_strips, kProductWarps), heads, std::min(row_tiles, kMostBlocks)),
                    32 * kProductWarps};
  switch (layer.pass) {
    case Latent::Pass::prepare: return enqueue<prepare_kernel>(queue, {dim3(layer.rows), 32 * kWarps}, layer);
    case Latent::Pass::absorb: return enqueue<absorb_kernel>(queue, absorb, layer);
    case Latent::Pass::expand: return enqueue<expand_kernel>(queue, expand, layer);
  }
}

}  // namespace sluice::cuda
