#include "backends/cuda/kernels/attention.cuh"

// Attention for sequences of one row, split along the keys (Dao et al., "Flash-Decoding", 2023).
//
// The products are transposed, with 16 keys as A and the query heads of one KV head as the narrow B. A sum may run over
// its dimensions in any order, so each lane multiplies exactly the bytes it copied: warps stream the cache through
// private rings with no barrier, and start before the previous launch has ended. The row's own key and value are not in
// the cache by then, and join as one more partial result.
namespace sluice::cuda {
namespace {

constexpr int kWarps = 4;
constexpr int kSliceKeys = 16;

// A warp's stream of the cache: 16 keys, their 16 values, the next keys, and so on.
template <int kDim, bool kFp8, int kRingBytes>
class CacheStream {
 public:
  __device__ CacheStream(const AttentionLayer& layer, std::byte* ring, const KeyRange& range, int kv_head)
      : at_{layer}, ring_(ring + lane_index() * kPieceBytes), range_(range), kv_head_(kv_head) {
#pragma unroll
    for (int unit = 0; unit < kUnits; ++unit) request();
  }

  __device__ int first_key(int slice) const { return range_.begin + (slice * kWarps + threadIdx.x / 32) * kSliceKeys; }
  __device__ void await() const { await_copies<kUnits - 1>(); }

  // Eight values of the current unit. Keys: row g + 8 (i % 2) at 8 (4 (i / 2) + t).
  // Values: row 2t + (i % 2) + 8 (i / 2 % 2) at 8 (8 (i / 4) + g).
  __device__ uint4 piece(int i) const {
    const std::byte* address = ring_ + slot_ * kUnitBytes + i * 32 * kPieceBytes;
    if constexpr (kFp8) return widen_fp8(*reinterpret_cast<const uint2*>(address));
    return *reinterpret_cast<const uint4*>(address);
  }

  // Refills the current unit's place, and moves on.
  __device__ void request() {
    const int key = first_key(requested_ / 2), g = lane_index() / 4, t = lane_index() % 4;
    if (key < range_.end) {
      const auto part = static_cast<CachePart>(requested_ % 2);
      const std::byte* source = at_.cached(part, range_.slot, key, kv_head_);
      const uint32_t target = shared_address(ring_) + slot_ * kUnitBytes;
      const auto copy = [&](int i, int row, int piece) {
        copy_async<kPieceBytes>(target + i * 32 * kPieceBytes, source + (row * kDim / 8 + piece) * kPieceBytes,
                                key + row < range_.end);
      };
      if (part == kKeys) {
#pragma unroll
        for (int i = 0; i < kDim / 16; ++i) copy(i, g + i % 2 * 8, i / 2 * 4 + t);
      } else {
#pragma unroll
        for (int i = 0; i < kDim / 16; ++i) copy(i, 2 * t + i % 2 + i / 2 % 2 * 8, i / 4 * 8 + g);
      }
    }
    commit_copies();
    ++requested_;
    slot_ = slot_ + 1 == kUnits ? 0 : slot_ + 1;
  }

 private:
  static constexpr int kPieceBytes = kFp8 ? 8 : 16;
  static constexpr int kUnitBytes = kSliceKeys * kDim / 8 * kPieceBytes;
  static constexpr int kUnits = std::min(kRingBytes / kUnitBytes, 8);

  AttentionAddresses<kDim> at_;
  std::byte* ring_;
  KeyRange range_;
  int kv_head_;
  int requested_ = 0;
  int slot_ = 0;
};

template <int kDim, int kRingBytes>
struct DecodeShared {
  static constexpr int kSumStride = kDim + 2;

  std::byte rings[kWarps][kRingBytes];  // afterwards each warp's sums, [head][kSumStride]
  float exchange[kWarps][kDim];
  Bf16 queries[kDecodeHeads][kDim];
  float own_key[kDim], own_value[kDim];
  float2 turns[kDim / 2];
  float2 statistics[kWarps][kDecodeHeads];
  float own_scores[kDecodeHeads];

  __device__ float* sums(int warp, int head) { return reinterpret_cast<float*>(rings[warp]) + head * kSumStride; }
};

// Online softmax over a warp's slices, for heads 2t and 2t + 1. Leaves sums and statistics in shared memory.
template <int kDim, typename Stream, typename Shared>
__device__ __forceinline__ void attend(const AttentionLayer& layer, Stream& stream, int end, Shared& shared) {
  const int warp = threadIdx.x / 32, g = lane_index() / 4, t = lane_index() % 4;
  uint4 queries[kDim / 32];
#pragma unroll
  for (int i = 0; i < kDim / 32; ++i) queries[i] = reinterpret_cast<const uint4*>(shared.queries[g])[4 * i + t];

  float sums[kDim / 16][4] = {}, largest[2] = {kLowestScore, kLowestScore}, total[2] = {};
  for (int slice = 0; stream.first_key(slice) < end; ++slice) {
    float products[2][4] = {};
    stream.await();
#pragma unroll
    for (int i = 0; i < kDim / 32; ++i) {
      const uint4 upper = stream.piece(2 * i), lower = stream.piece(2 * i + 1);
      mma(products[0], {upper.x, lower.x, upper.y, lower.y}, queries[i].x, queries[i].y);
      mma(products[1], {upper.z, lower.z, upper.w, lower.w}, queries[i].z, queries[i].w);
    }
    stream.request();

    float weights[4], correction[2];
#pragma unroll
    for (int i = 0; i < 4; ++i) {
      const bool cached = stream.first_key(slice) + g + i / 2 * 8 < end;
      weights[i] = cached ? (products[0][i] + products[1][i]) * score_factor(layer) : -INFINITY;
    }
#pragma unroll
    for (int j = 0; j < 2; ++j) {
      const float next = fmaxf(largest[j], lanes_max<4, 32>(fmaxf(weights[j], weights[2 + j])));
      correction[j] = fast_exp2(largest[j] - next);
      largest[j] = next;
      weights[j] = fast_exp2(weights[j] - next);
      weights[2 + j] = fast_exp2(weights[2 + j] - next);
      total[j] = total[j] * correction[j] + weights[j] + weights[2 + j];
    }
    const uint32_t b0 = transpose(pack_bf16(weights[0], weights[1])), b1 = transpose(pack_bf16(weights[2], weights[3]));

    stream.await();
#pragma unroll
    for (int i = 0; i < kDim / 64; ++i) {
      const uint4 v[4] = {stream.piece(4 * i), stream.piece(4 * i + 1), stream.piece(4 * i + 2),
                          stream.piece(4 * i + 3)};
#pragma unroll
      for (int word = 0; word < 4; ++word) {
        const auto of = [&](int row) { return reinterpret_cast<const uint32_t*>(&v[row])[word]; };
        float(&c)[4] = sums[4 * i + word];
#pragma unroll
        for (int e = 0; e < 4; ++e) c[e] *= correction[e % 2];
        mma(c,
            {__byte_perm(of(0), of(1), 0x5410), __byte_perm(of(0), of(1), 0x7632), __byte_perm(of(2), of(3), 0x5410),
             __byte_perm(of(2), of(3), 0x7632)},
            b0, b1);
      }
    }
    stream.request();
  }

  await_copies<0>();
  __syncwarp();
#pragma unroll
  for (int j = 0; j < 2; ++j) {
    total[j] = lanes_sum<4, 32>(total[j]);
    if (g == 0) shared.statistics[warp][2 * t + j] = {largest[j], total[j]};
#pragma unroll
    for (int i = 0; i < kDim / 16; ++i) {
      *reinterpret_cast<float2*>(shared.sums(warp, 2 * t + j) + i / 4 * 64 + g * 8 + i % 4 * 2) = {sums[i][j],
                                                                                                   sums[i][2 + j]};
    }
  }
}

template <int kDim, bool kFp8, int kRingBytes>
__global__ void __maxnreg__(224)
    attention_decode_kernel(const __grid_constant__ AttentionDecode layer, uint64_t* stamp) {
  extern __shared__ __align__(16) std::byte memory[];
  auto& shared = *reinterpret_cast<DecodeShared<kDim, kRingBytes>*>(memory);
  const AttentionAddresses<kDim> at{layer};
  const int warp = warp_index();
  const int kv_head = blockIdx.x / head_groups(layer.shape), head_group = blockIdx.x % head_groups(layer.shape);
  const int heads_per_kv = layer.shape.heads / layer.shape.kv_heads;
  const int first_head = kv_head * heads_per_kv + head_group * kDecodeHeads;
  const int heads = min(kDecodeHeads, heads_per_kv - head_group * kDecodeHeads);

  const int ranges = __ldcg(&layer.step.counts->key_ranges);
  admit_successor();
  for (int index = blockIdx.y; index < ranges; index += gridDim.y) {
    const KeyRange range = load_struct(layer.step.key_ranges + index);
    CacheStream<kDim, kFp8, kRingBytes> stream(layer, shared.rings[warp], range, kv_head);
    const int position = __ldcg(&layer.step.rows[range.row].position);
    const bool adds_own = range.begin == 0, handles_own = adds_own && warp < 2;
    const auto part = static_cast<CachePart>(warp);
    std::byte* own_place = handles_own && head_group == 0 ? at.cached(part, range.slot, position, kv_head) : nullptr;
    const HeadTransform<kDim> transform(layer, shared.turns);
    compute_turns(shared.turns, layer, position);
    __syncthreads();
    if (index == blockIdx.y) await_predecessor(stamp);

    HeadVector<kDim> queries[2] = {}, own;
#pragma unroll
    for (int i = 0; i < 2; ++i) {
      if (2 * warp + i < heads) queries[i].load(at.query(range.row, first_head + 2 * warp + i));
    }
    if (handles_own) own.load(at.fresh(part, range.row, kv_head));
#pragma unroll
    for (int i = 0; i < 2; ++i) {
      transform.query(queries[i], shared.exchange[warp]);
      queries[i].store(shared.queries[2 * warp + i]);
    }
    if (handles_own) {
      if (part == kKeys) transform.key(own, shared.exchange[warp]);
      own.cache(layer, part, own_place);
      own.store(part == kKeys ? shared.own_key : shared.own_value);
    }
    __syncthreads();
    if (adds_own) own.load(shared.own_key);
#pragma unroll
    for (int i = 0; i < 2; ++i) {
      const float score = adds_own ? own.dot(queries[i]) * score_factor(layer) : -INFINITY;
      if (lane_index() == 0) shared.own_scores[2 * warp + i] = score;
    }

    attend<kDim>(layer, stream, range.end, shared);
    __syncthreads();

    for (int head = warp; head < heads; head += kWarps) {
      float largest = shared.own_scores[head];
#pragma unroll
      for (int w = 0; w < kWarps; ++w) largest = fmaxf(largest, shared.statistics[w][head].x);
      float total = 0;
      HeadVector<kDim> sum = {};
      const auto add = [&](const float* source, float2 statistics) {
        const float weight = fast_exp2(statistics.x - largest);
        HeadVector<kDim> part_sum;
        part_sum.load(source);
        total += weight * statistics.y;
#pragma unroll
        for (int i = 0; i < sum.kPairs; ++i) {
          sum.pairs[i] = {sum.pairs[i].x + weight * part_sum.pairs[i].x, sum.pairs[i].y + weight * part_sum.pairs[i].y};
        }
      };
#pragma unroll
      for (int w = 0; w < kWarps; ++w) add(shared.sums(w, head), shared.statistics[w][head]);
      if (adds_own) add(shared.own_value, {shared.own_scores[head], 1});
      const int64_t partial = int64_t{index} * layer.shape.heads + first_head + head;
      sum.store(layer.partials.sums + partial * kDim);
      if (lane_index() == 0) reinterpret_cast<float2*>(layer.partials.statistics)[partial] = {largest, total};
    }
    __syncthreads();
  }
}

// A softmax-weighted sum over some ranges, for four dimensions.
struct Partial {
  float4 sum = {};
  float2 statistics = {kLowestScore, 0};

  template <int kCount>
  __device__ __forceinline__ void add(const Partial (&others)[kCount]) {
    float largest = statistics.x;
#pragma unroll
    for (const Partial& other : others) largest = fmaxf(largest, other.statistics.x);
    const float correction = fast_exp2(statistics.x - largest);
    sum = sum * correction;
    statistics = {largest, statistics.y * correction};
#pragma unroll
    for (const Partial& other : others) {
      const float weight = fast_exp2(other.statistics.x - largest);
      statistics.y += weight * other.statistics.y;
      accumulate(sum, weight, other.sum);
    }
  }
};

constexpr int kMergeBatch = 5;  // ranges that a thread loads at once
constexpr int kMergeWays = 4;   // threads that share the ranges, at most

// A block joins one head of one row. Threads go along the dimensions in x and share the ranges in y.
template <int kDim>
__global__ void __launch_bounds__(kDim / 4 * kMergeWays)
    attention_merge_kernel(const __grid_constant__ AttentionMerge layer, uint64_t* stamp) {
  __shared__ float4 sums[kMergeWays][kDim / 4];
  __shared__ float2 statistics[kMergeWays];
  admit_successor();
  const AttentionAddresses<kDim> at{layer};
  const int head = blockIdx.x, row = blockIdx.y, ways = blockDim.y;
  const RangeList ranges = load_struct(layer.step.range_lists + row);
  if (row >= __ldcg(&layer.step.counts->decode_rows)) return;
  await_predecessor(stamp);
  const uint2 gates =
      layer.shape.gated ? __ldcg(reinterpret_cast<const uint2*>(at.gate(row, head)) + threadIdx.x) : uint2{};

  Partial all;
#pragma unroll 1
  for (int first = threadIdx.y; first < ranges.count; first += kMergeBatch * ways) {
    Partial batch[kMergeBatch];
#pragma unroll
    for (int i = 0; i < kMergeBatch; ++i) {
      if (first + i * ways >= ranges.count) continue;
      const int partial = (ranges.first + first + i * ways) * layer.shape.heads + head;
      batch[i] = {__ldcg(reinterpret_cast<const float4*>(layer.partials.sums) + partial * (kDim / 4) + threadIdx.x),
                  __ldcg(reinterpret_cast<const float2*>(layer.partials.statistics) + partial)};
    }
    all.add(batch);
  }
  if (ways > 1) {
    sums[threadIdx.y][threadIdx.x] = all.sum;
    if (threadIdx.x == 0) statistics[threadIdx.y] = all.statistics;
    __syncthreads();
    if (threadIdx.y > 0) return;
    Partial others[kMergeWays - 1];
#pragma unroll
    for (int way = 1; way < kMergeWays; ++way) others[way - 1] = {sums[way][threadIdx.x], statistics[way]};
    all.add(others);
  }

  float4 result = all.sum * __fdividef(value_factor(layer), all.statistics.y);
  if (const float4 gate = unpack_bf16(gates); layer.shape.gated) {
    result = {result.x * sigmoid(gate.x), result.y * sigmoid(gate.y), result.z * sigmoid(gate.z),
              result.w * sigmoid(gate.w)};
  }
  store_four(layer.output + at.head_offset(row, head) + 4 * threadIdx.x, result);
}

}  // namespace

void launch(const AttentionDecode& layer, const Queue& queue) {
  constexpr int kDeep = 24 * 1024, kShallow = 16 * 1024;
  const dim3 blocks(layer.shape.kv_heads * head_groups(layer.shape), layer.parallel_ranges);
  dispatch_head_dim(layer, [&](auto dim) {
    dispatch<false, true>(layer.fp8_cache, [&](auto fp8) {
      dispatch<kDeep, kShallow>(int{sizeof(DecodeShared<dim.value, kDeep>)} <= layer.shared_bytes ? kDeep : kShallow,
                                [&](auto ring) {
                                  enqueue<attention_decode_kernel<dim.value, fp8.value, ring.value>>(
                                      queue, {blocks, 32 * kWarps, sizeof(DecodeShared<dim.value, ring.value>)}, layer);
                                });
    });
  });
}

void launch(const AttentionMerge& layer, const Queue& queue) {
  dispatch_head_dim(layer, [&](auto dim) {
    enqueue<attention_merge_kernel<dim.value>>(
        queue, {dim3(layer.shape.heads, layer.rows), dim3(dim.value / 4, layer.rows <= 8 ? kMergeWays : 1)}, layer);
  });
}

}  // namespace sluice::cuda
