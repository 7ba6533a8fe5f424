#include "backends/cuda/kernels/attention.cuh"
#include "backends/cuda/kernels/tensor_maps.cuh"

// Attention for sequences that decode, split along the keys (Dao et al., "Flash-Decoding", 2023).
//
// A block stays for all of its equal share of the batch's keys. One warp streams them from the cache, and starts before
// the previous launch has ended. Four attend: each to every key for one of a sequence's rows, or, with fewer rows, to
// the slices of keys in turn. The products are transposed, with a slice as A and a row's query heads as the narrow B.
// The step's own keys are not in the cache by then, and make one more slice.
namespace sluice::cuda {
namespace {

constexpr int kWarps = kRangeRows;
constexpr int kMaxStages = 16;

__device__ __forceinline__ void synchronise_warps() { synchronise_first<32 * kWarps>(); }

// Up to kSliceKeys keys and their values in shared memory, as the cache holds them, cut into panels.
template <int kDim, bool kFp8>
struct Slice {
  static constexpr int kKeyBytes = kFp8 ? kDim : 2 * kDim;
  static constexpr int kPieces = kKeyBytes / 16;
  static constexpr int kPanels = ceil_div(kKeyBytes, kPanelRowBytes);
  static constexpr int kKeysPerRow = ceil_div(kPanelRowBytes, kKeyBytes);  // of a panel

  uint32_t start;
  int keys;

  static SLUICE_PORTABLE constexpr int bytes(int keys) {
    return 2 * kPanels * ceil_div(keys, kKeysPerRow) * kPanelRowBytes;
  }

  __device__ __forceinline__ uint32_t address(CachePart part, unsigned key, unsigned piece) const {
    return start + (part * kPanels + piece / 8) * (bytes(keys) / (2 * kPanels)) +
           panel_offset(key / kKeysPerRow, key % kKeysPerRow * kPieces + piece % 8);
  }

  // Two pieces of each key: those of keys 0 to 7 and 8 to 15 for the first, then the same for the second.
  template <CachePart kPart>
  __device__ __forceinline__ void load(Fragment& matrices, int pair) const {
    const unsigned piece = 2 * (pair % 4) + lane_index() / 16;
    load_matrices<kPart == kValues>(
        matrices, address(kPart, min(lane_index() % 16, keys - 1), piece) + pair / 4 * (bytes(keys) / (2 * kPanels)));
  }
};

// What follows the ring in shared memory, as offsets. `handover` takes the place of the three before it.
template <int kDim, bool kFp8>
struct SharedLayout {
  static constexpr int kQueryStride = kDim + 8;

  int statistics;  // [warp][head]
  int turns;       // [warp][frequency]
  int exchange;    // [warp][kDim]
  int queries;     // [row][head][kQueryStride]
  int own_slice;
  int handover;  // [warp][three quarters of its sums]
  int end;

  SharedLayout(const AttentionDecode& layer, int stages) {
    using Keys = Slice<kDim, kFp8>;
    statistics = stages * Keys::bytes(kSliceKeys) + kMaxStages * Ring::kBarrierBytes;
    turns = statistics + kWarps * kDecodeHeads * 8;
    handover = exchange = round_up(turns + kWarps * layer.frequency_count * 8, kPanelRowBytes);
    queries = exchange + kWarps * kDim * 4;
    own_slice = queries + std::min(layer.longest_run, kWarps) * kDecodeHeads * kQueryStride * 2;
    end = std::max(own_slice + Keys::bytes(layer.longest_run), handover + (kWarps - 1) * kDecodeHeads * kDim * 4);
  }
};

__device__ __forceinline__ int first_visible(const AttentionLayer& layer, int position) {
  return max(layer.first_key, layer.window > 0 ? position + 1 - layer.window : 0);
}

// A KeyRange at its sequence's true position.
struct Work : KeyRange {
  int cached;  // keys
  bool last;

  __device__ __forceinline__ Work(const AttentionLayer& layer, int index)
      : KeyRange(load_struct(layer.step.key_ranges + index)) {
    cached = position_of(layer.step, sequence.slot, offset);
    last = end == kAll;
    begin = max(begin, first_visible(layer, cached + first_row) / kSliceKeys * kSliceKeys);
    end = min(end, cached);
  }
};

template <typename Body>
__device__ __forceinline__ void for_each_range(const AttentionLayer& layer, Body body) {
  int index = blockIdx.y;
  do {
    const Work work(layer, index);
    if (work.rows == 0) return;
    body(work, index == blockIdx.y);
    index = work.next;
  } while (index != 0);
}

__device__ __forceinline__ int block_kv_head(const AttentionLayer& layer) {
  return blockIdx.x / head_groups(layer.shape);
}

// Slices are copied whole. What lies past the sequence's end may be anything, even NaN.
template <int kDim, bool kFp8>
__device__ __forceinline__ void stream_cache(const AttentionDecode& layer, const CUtensorMap& map, Ring ring) {
  using Keys = Slice<kDim, kFp8>;
  constexpr int kPartBytes = kPageTokens * Keys::kKeyBytes;
  const AttentionAddresses<kDim> at{layer};
  for_each_range(layer, [&](const Work& work, bool) {
    for (int key = work.begin; key < work.end; key += kSliceKeys, ring.advance()) {
      const std::byte* source = at.cached(kKeys, work.sequence.slot, key, block_kv_head(layer));
      ring.await_free();
      if (layer.tensor_map) {
        const int3 corner{key % kPageTokens / Keys::kKeysPerRow, 0,
                          static_cast<int>((source - layer.cache) / kPartBytes)};
        if (is_elected()) copy_box(ring.data(), map, corner, Keys::bytes(kSliceKeys), ring.full(), true);
        continue;
      }
      const Keys slice{ring.data(), kSliceKeys};
#pragma unroll 4
      for (int i = lane_index(); i < kSliceKeys * Keys::kPieces; i += 32) {
        for (const CachePart part : {kKeys, kValues}) {
          copy_async(slice.address(part, i / Keys::kPieces, i % Keys::kPieces), source + part * kPartBytes + 16 * i);
        }
      }
      ring.full().arrive_after_copies();
    }
  });
  await_all_copies();
}

// Online softmax of one row, in which a lane has heads 2t and 2t + 1.
template <int kDim, bool kFp8>
struct Softmax {
  static constexpr int kTiles = kDim / 16;

  uint2 queries[kTiles];
  float sums[kTiles][4] = {};
  float largest[2] = {kLowestScore, kLowestScore};
  float total[2] = {};

  // A sum may run over its dimensions in any order, so the queries follow whichever the keys come in.
  __device__ __forceinline__ explicit Softmax(const Bf16* query) {
    const int t = lane_index() % 4;
#pragma unroll
    for (int i = 0; i < kTiles; ++i) {
      const uint32_t* pairs = reinterpret_cast<const uint32_t*>(query + 16 * i);
      queries[i] = kFp8 ? reinterpret_cast<const uint2*>(pairs)[t] : uint2{pairs[t], pairs[t + 4]};
    }
  }

  // Of sums[tile][2 * half] and the next.
  static __device__ __forceinline__ int dimension(int tile, int half) {
    return 16 * tile + (kFp8 ? lane_index() / 4 * 2 + half : lane_index() / 4 + 8 * half);
  }

  // Takes the slice's keys [first, end).
  __device__ __forceinline__ void add(const Slice<kDim, kFp8>& slice, int first, int end, float factor) {
    float weights[4];
    score(slice, weights);
#pragma unroll
    for (int i = 0; i < 4; ++i) {
      const int key = lane_index() / 4 + i / 2 * 8;
      weights[i] = key >= first && key < end ? weights[i] * factor : -INFINITY;
    }
    float correction[2];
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
    if (__any_sync(kAllLanes, correction[0] != 1 || correction[1] != 1)) scale(correction);
    add_values(slice, end, b0, b1);
  }

  __device__ __forceinline__ void scale(const float (&factors)[2]) {
#pragma unroll
    for (int i = 0; i < 4 * kTiles; ++i) sums[i / 4][i % 4] *= factors[i % 2];
  }

 private:
  static constexpr int kPairs = Slice<kDim, kFp8>::kPieces / 2;

  __device__ __forceinline__ void score(const Slice<kDim, kFp8>& slice, float (&scores)[4]) const {
    float chains[4][4] = {};
    const auto multiply = [&](int tile, const Fragment& a) {
      mma(chains[tile % 4], a, queries[tile].x, queries[tile].y);
    };
#pragma unroll
    for (int pair = 0; pair < kPairs; ++pair) {
      Fragment k;
      slice.template load<kKeys>(k, pair);
      if constexpr (kFp8) {
#pragma unroll
        for (int i = 0; i < 4; i += 2) {
          multiply(2 * pair + i / 2,
                   {widen_fp8(k[i], 0), widen_fp8(k[i + 1], 0), widen_fp8(k[i], 1), widen_fp8(k[i + 1], 1)});
        }
      } else {
        multiply(pair, k);
      }
    }
#pragma unroll
    for (int i = 0; i < 4; ++i) scores[i] = chains[0][i] + chains[1][i] + (chains[2][i] + chains[3][i]);
  }

  // Values past the end are zeroed, since a weight of zero would not cancel a NaN.
  __device__ __forceinline__ void add_values(const Slice<kDim, kFp8>& slice, int end, uint32_t b0, uint32_t b1) {
    const auto mask = [&](int key) { return key + 1 < end ? 0xFFFFFFFFU : key < end ? 0xFFFFU : 0; };
    const uint32_t masks[2] = {mask(lane_index() % 4 * 2), mask(lane_index() % 4 * 2 + 8)};
#pragma unroll
    for (int pair = 0; pair < kPairs; ++pair) {
      Fragment v;
      slice.template load<kValues>(v, pair);
#pragma unroll
      for (int i = 0; i < 4; ++i) v[i] &= masks[i % 2];
      if constexpr (kFp8) {
#pragma unroll
        for (int i = 0; i < 4; i += 2) {
          mma(sums[2 * pair + i / 2],
              {widen_fp8(v[i], 0, 2), widen_fp8(v[i], 1, 3), widen_fp8(v[i + 1], 0, 2), widen_fp8(v[i + 1], 1, 3)}, b0,
              b1);
        }
      } else {
        mma(sums[pair], {v[0], v[2], v[1], v[3]}, b0, b1);
      }
    }
  }
};

// One of the warps that attend, for one range. The `ways` warps of a row take its slices in turn.
template <int kDim, bool kFp8>
class RangeWarp {
 public:
  using Shared = SharedLayout<kDim, kFp8>;

  __device__ __forceinline__ RangeWarp(const AttentionDecode& layer, std::byte* memory, const Shared& shared,
                                       const Work& work)
      : layer_(layer),
        at_{layer},
        memory_(memory),
        shared_(shared),
        work_(work),
        warp_(warp_index()),
        way_bits_(work.rows > 2 ? 0 : 3 - work.rows),
        way_(warp_ & ways() - 1),
        row_(warp_ >> way_bits_) {
    const int heads_per_kv = layer.shape.heads / layer.shape.kv_heads;
    const int skipped = blockIdx.x % head_groups(layer.shape) * kDecodeHeads;
    first_head_ = block_kv_head(layer) * heads_per_kv + skipped;
    heads_ = min(kDecodeHeads, heads_per_kv - skipped);
    writes_cache_ = skipped == 0;
  }

  __device__ __forceinline__ void run(Ring& ring, bool first, uint64_t* stamp) {
    const HeadTransform<kDim> transform(layer_, turns());
    if (live()) {
      prepare(transform, first, stamp);
    } else if (first) {
      await_predecessor(stamp);
    }
    if (work_.last && own_keys() > work_.rows) file_other_rows(transform);
    synchronise_warps();
    Softmax<kDim, kFp8> softmax(query(live() ? row_ : 0, lane_index() / 4));
    const int slices = ceil_div(max(work_.end - work_.begin, 0), kSliceKeys);
    for (int i = 0; i < slices + work_.last; ++i) {
      const bool cached = i < slices;
      const int key = cached ? work_.begin + i * kSliceKeys : work_.cached;
      if (cached) ring.await_full();  // even for another's slice, so that no warp can be a phase ahead
      if (live() && (i & ways() - 1) == way_) {
        softmax.add(cached ? Keys{ring.data(), kSliceKeys} : own_slice(),
                    first_visible(layer_, work_.cached + own_row()) - key,
                    cached          ? work_.end - key
                    : layer_.causal ? own_row() + 1
                                    : own_keys(),
                    score_factor(layer_));
      }
      if (cached) ring.free().arrive_as_warp(), ring.advance();
    }
    finish(softmax);
  }

 private:
  using Keys = Slice<kDim, kFp8>;

  template <typename T>
  __device__ __forceinline__ T* array(int offset) const {
    return reinterpret_cast<T*>(memory_ + offset);
  }

  __device__ __forceinline__ int ways() const { return 1 << way_bits_; }
  __device__ __forceinline__ bool live() const { return row_ < work_.rows; }
  __device__ __forceinline__ int own_row() const { return work_.first_row + row_; }  // in the sequence
  __device__ __forceinline__ float* exchange() const { return array<float>(shared_.exchange) + warp_ * kDim; }

  __device__ __forceinline__ Bf16* query(int row, int head) const {
    return array<Bf16>(shared_.queries) + (row * kDecodeHeads + head) * Shared::kQueryStride;
  }

  __device__ __forceinline__ Keys own_slice() const {
    return {shared_address(memory_ + shared_.own_slice), own_keys()};
  }

  __device__ __forceinline__ int own_keys() const {
    return layer_.causal ? work_.first_row + work_.rows : work_.sequence.rows;
  }
  __device__ __forceinline__ float2* turns() const {
    return array<float2>(shared_.turns) + warp_ * layer_.frequency_count;
  }

  // Norms and rotates this warp's share of its row's queries, key and value.
  __device__ __forceinline__ void prepare(const HeadTransform<kDim>& transform, bool first, uint64_t* stamp) const {
    const int kv_head = block_kv_head(layer_), row = own_row();
    compute_turns(turns(), layer_, work_.cached + row, lane_index(), 32);
    std::byte* place = writes_cache_ ? at_.cached(kKeys, work_.sequence.slot, work_.cached + row, kv_head) : nullptr;
    if (first) await_predecessor(stamp);

    for (int head = way_; head < kDecodeHeads; head += ways()) {
      const Bf16* source = at_.query(work_.sequence.first_row + row, first_head_ + min(head, heads_ - 1));
      if (lane_index() < kDim / 8)
        copy_async(shared_address(query(row_, head) + 8 * lane_index()), source + 8 * lane_index(), head < heads_);
    }
    const bool has_key = work_.last && way_ == ways() - 1, has_value = work_.last && way_ == max(ways() - 2, 0);
    HeadVector<kDim> key, value;
    if (has_key) key.load(at_.fresh(kKeys, work_.sequence.first_row + row, kv_head));
    if (has_value) value.load(at_.fresh(kValues, work_.sequence.first_row + row, kv_head));
    await_all_copies();
    __syncwarp();

#pragma unroll 1
    for (int head = way_; head < heads_; head += ways()) {
      HeadVector<kDim> vector;
      vector.load_shared(query(row_, head));
      transform.query(vector, exchange());
      vector.store(query(row_, head));
    }
    if (has_key) transform.key(key, exchange()), file(kKeys, row, key, place);
    if (has_value) file(kValues, row, value, place);
  }

  // The sequence's other rows have ranges of their own, which write them to the cache.
  __device__ __forceinline__ void file_other_rows(const HeadTransform<kDim>& transform) const {
#pragma unroll 1
    for (int other = warp_; other < own_keys() - work_.rows; other += kWarps) {
      const int row = other < work_.first_row ? other : other + work_.rows;
      HeadVector<kDim> key, value;
      key.load(at_.fresh(kKeys, work_.sequence.first_row + row, block_kv_head(layer_)));
      value.load(at_.fresh(kValues, work_.sequence.first_row + row, block_kv_head(layer_)));
      compute_turns(turns(), layer_, work_.cached + row, lane_index(), 32);
      transform.key(key, exchange());
      file(kKeys, row, key, nullptr);
      file(kValues, row, value, nullptr);
    }
  }

  // Puts a row's key or value in the step's own slice, and in the cache if the key's `place` there is given.
  __device__ __forceinline__ void file(CachePart part, int row, const HeadVector<kDim>& vector,
                                       std::byte* place) const {
    vector.cache(layer_, part, reinterpret_cast<std::byte*>(exchange()));
    __syncwarp();
    if (const int piece = lane_index(); piece < Keys::kPieces) {
      const uint4 codes = reinterpret_cast<const uint4*>(exchange())[piece];
      *at_shared<uint4>(own_slice().address(part, row, piece)) = codes;
      if (place) reinterpret_cast<uint4*>(place + part * kPageTokens * Keys::kKeyBytes)[piece] = codes;
    }
    __syncwarp();
  }

  // Joins the ways and stores the row's partial result. Quarter q of the dimensions falls to way q % ways.
  __device__ __forceinline__ void finish(Softmax<kDim, kFp8>& softmax) const {
    constexpr int kQuarter = kDim / 64;  // in tiles
    const int g = lane_index() / 4, t = lane_index() % 4, first_warp = warp_ - way_;
    const auto statistics = [&](int warp) { return array<float4>(shared_.statistics) + warp * kDecodeHeads / 2 + t; };
    const auto owns = [&](int quarter) { return (quarter & ways() - 1) == way_; };
    const auto handover = [&](int way, int tile) {
      const int third = (tile / kQuarter ^ way) - 1;
      return array<float4>(shared_.handover) + (((first_warp + way) * 3 + third) * kQuarter + tile % kQuarter) * 32 +
             lane_index();
    };
    float4 all = {softmax.largest[0], lanes_sum<4, 32>(softmax.total[0]), softmax.largest[1],
                  lanes_sum<4, 32>(softmax.total[1])};
    if (g == 0 && ways() > 1) *statistics(warp_) = all;
    synchronise_warps();

    if (ways() > 1) {
      float4 of[kWarps];
#pragma unroll
      for (int way = 0; way < kWarps; ++way) {
        of[way] = way < ways() ? *statistics(first_warp + way) : float4{kLowestScore, 0, kLowestScore, 0};
        all = {fmaxf(all.x, of[way].x), 0, fmaxf(all.z, of[way].z), 0};
      }
#pragma unroll
      for (const float4& other : of) {
        all.y += other.y * fast_exp2(other.x - all.x), all.w += other.w * fast_exp2(other.z - all.z);
      }
      softmax.scale({fast_exp2(softmax.largest[0] - all.x), fast_exp2(softmax.largest[1] - all.z)});
#pragma unroll
      for (int tile = 0; tile < softmax.kTiles; ++tile) {
        const float(&c)[4] = softmax.sums[tile];
        if (!owns(tile / kQuarter)) *handover(way_, tile) = {c[0], c[1], c[2], c[3]};
      }
      synchronise_warps();
    }

    const int64_t partial = int64_t{work_.first_partial + row_} * layer_.shape.heads + first_head_ + 2 * t;
    const bool even = live() && 2 * t < heads_, odd = live() && 2 * t + 1 < heads_;
    float* sums = layer_.partials.sums + partial * kDim;
#pragma unroll
    for (int quarter = 0; quarter < 4; ++quarter) {
      if (!owns(quarter)) continue;
#pragma unroll
      for (int tile = quarter * kQuarter; tile < (quarter + 1) * kQuarter; ++tile) {
        const float(&c)[4] = softmax.sums[tile];
        float4 sum = {c[0], c[1], c[2], c[3]};
#pragma unroll
        for (int other = 1; other < kWarps; ++other) {
          if (other < ways()) accumulate(sum, 1, *handover(way_ ^ other, tile));
        }
        if (even) sums[softmax.dimension(tile, 0)] = sum.x, sums[softmax.dimension(tile, 1)] = sum.z;
        if (odd) sums[kDim + softmax.dimension(tile, 0)] = sum.y, sums[kDim + softmax.dimension(tile, 1)] = sum.w;
      }
    }
    if (float2* target = reinterpret_cast<float2*>(layer_.partials.statistics) + partial; way_ == 0 && g == 0) {
      if (even) target[0] = {all.x, all.y};
      if (odd) target[1] = {all.z, all.w};
    }
    if (ways() > 1 && work_.next != 0) synchronise_warps();
  }

  const AttentionDecode& layer_;
  AttentionAddresses<kDim> at_;
  std::byte* memory_;
  const Shared& shared_;
  const Work& work_;
  int warp_, way_bits_, way_;
  int row_;  // among the range's
  int first_head_, heads_;
  bool writes_cache_;
};

// 160 registers leave room for a GEMM's block on the same multiprocessor.
template <int kDim, bool kFp8>
__global__ void __maxnreg__(160)
    attention_decode_kernel(const __grid_constant__ AttentionDecode layer, const __grid_constant__ CUtensorMap map,
                            const __grid_constant__ SharedLayout<kDim, kFp8> shared, int stages, uint64_t* stamp) {
  extern __shared__ __align__(1024) std::byte memory[];
  admit_successor();
  Ring ring(memory, stages, Slice<kDim, kFp8>::bytes(kSliceKeys));
  if (layer.tensor_map && threadIdx.x == 0) prefetch_map(map);
  ring.initialise(kWarps, layer.tensor_map ? 1 : 32);
  if (warp_index() == kWarps) return stream_cache<kDim, kFp8>(layer, map, ring);
  for_each_range(layer, [&](const Work& work, bool first) {
    RangeWarp<kDim, kFp8>(layer, memory, shared, work).run(ring, first, stamp);
  });
}

template <int kDim, bool kFp8>
void launch_decode(const AttentionDecode& layer, const Queue& queue) {
  using Keys = Slice<kDim, kFp8>;
  using Shared = SharedLayout<kDim, kFp8>;
  CUtensorMap map{};
  if (layer.tensor_map) {
    map =
        encode(layer.cache, CU_TENSOR_MAP_DATA_TYPE_UINT8, CU_TENSOR_MAP_SWIZZLE_128B,
               {{kPanelRowBytes, 1, kPanelRowBytes},
                {kPageTokens / Keys::kKeysPerRow, Keys::kKeysPerRow * Keys::kKeyBytes, kSliceKeys / Keys::kKeysPerRow},
                {Keys::kPanels, kPanelRowBytes, Keys::kPanels},
                {int64_t{2} * layer.pages * layer.shape.kv_heads, kPageTokens * Keys::kKeyBytes, 2}});
  }
  const int stages = std::min((layer.shared_bytes - Shared(layer, 0).end) / Keys::bytes(kSliceKeys), kMaxStages);
  const Shared shared(layer, stages);
  const dim3 blocks(layer.shape.kv_heads * head_groups(layer.shape), layer.parallel_ranges);
  enqueue<attention_decode_kernel<kDim, kFp8>>(queue, {blocks, 32 * (kWarps + 1), shared.end}, layer, map, shared,
                                               stages);
}

}  // namespace

void launch(const AttentionDecode& layer, const Queue& queue) {
  dispatch_head_dim(layer, [&](auto dim) {
    dispatch<false, true>(layer.fp8_cache, [&](auto fp8) { launch_decode<dim.value, fp8.value>(layer, queue); });
  });
}

}  // namespace sluice::cuda
