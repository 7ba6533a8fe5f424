#include "backends/cuda/kernels/attention_decode/softmax.cuh"
#include "backends/cuda/kernels/tensor_maps.cuh"

// Attention for sequences that decode, split along the keys (Dao et al., "Flash-Decoding", 2023).
//
// A block stays for all of its equal share of the batch's keys. One warp streams them from the cache, and starts once
// the previous GEMM has asked for its last weights. Four teams of two warps attend: each to every key for one of a
// sequence's rows, or, with fewer rows, to the slices of keys in turn. A warp has half of the dimensions. The products
// are transposed, with a slice as A and a row's query heads as the narrow B. The step's own keys are not in the cache
// by then, and make one more slice.
//
// Where a sequence has few ranges, the block with its first one merges them. A launch of its own for that would keep
// the next GEMM off the multiprocessors.
namespace sluice::cuda {
namespace {

using namespace attention_decode;

constexpr int kTeams = kRangeRows;
constexpr int kWarps = 2 * kTeams;
constexpr int kMaxStages = 16;

__device__ __forceinline__ void synchronise_warps() { synchronise_first<32 * kWarps>(); }

// What follows the ring in shared memory, as offsets. `sums` takes the place of the three before it.
template <int kDim, bool kFp8>
struct SharedLayout {
  static constexpr int kQueryStride = kDim + 8, kSumStride = kDim + 4;

  int statistics;  // [team][head]
  int turns;       // [warp][frequency]
  int exchange;    // [warp][exchange_floats]
  int queries;     // [row][head][kQueryStride]
  int own_slice;
  int sums;  // [team][head][kSumStride]
  int end;
  int exchange_floats;

  SharedLayout(const AttentionDecode& layer, int stages) {
    using Keys = Slice<kDim, kFp8>;
    exchange_floats = std::max(round_up(2 * layer.frequency_count, 64), 128);
    statistics = stages * Keys::bytes(kSliceKeys) + kMaxStages * Ring::kBarrierBytes;
    turns = statistics + kTeams * kDecodeHeads * 8;
    sums = exchange = round_up(turns + kWarps * layer.frequency_count * 8, 1024);
    queries = exchange + kWarps * exchange_floats * 4;
    own_slice = queries + std::min(layer.longest_run, kTeams) * kDecodeHeads * kQueryStride * 2;
    end = std::max(own_slice + Keys::bytes(layer.longest_run), sums + kTeams * kDecodeHeads * kSumStride * 4);
  }
};

// A KeyRange at its sequence's true position.
struct Work : KeyRange {
  int cached;  // keys, when the step began
  bool last;   // it takes the step's own slice

  // Unless the layer `stores`, an earlier one has put the step's keys in the cache.
  __device__ __forceinline__ Work(const AttentionLayer& layer, int index, bool stores)
      : KeyRange(load_struct(layer.step.key_ranges + index)) {
    cached = position_of(layer.step, sequence.slot, offset);
    last = stores && end == kAll;
    begin = max(begin, first_visible(layer, cached + first_row) / kSliceKeys * kSliceKeys);
    end = min(end, cached + (stores ? 0 : own_keys(layer)));
  }

  __device__ __forceinline__ int own_keys(const AttentionLayer& layer) const {
    return layer.causal ? first_row + rows : sequence.rows;
  }
};

template <bool kPlain, typename Body>
__device__ __forceinline__ void for_each_range(const AttentionLayer& layer, Body body) {
  int index = blockIdx.y;
  do {
    const Work work(layer, index, kPlain || layer.stores);
    if (work.rows == 0) return;
    body(work, index == blockIdx.y);
    index = work.next;
  } while (index != 0);
}

__device__ __forceinline__ int block_kv_head(const AttentionLayer& layer) {
  return blockIdx.x / head_groups(layer.shape);
}

// Slices are copied whole. What lies past the sequence's end may be anything, even NaN.
template <int kDim, bool kFp8, bool kPlain>
__device__ __forceinline__ void stream_cache(const AttentionDecode& layer, const CUtensorMap& map, Ring ring) {
  using Keys = Slice<kDim, kFp8>;
  constexpr int kPartBytes = kPageTokens * Keys::kKeyBytes;
  const AttentionAddresses<kDim> at{layer};
  for_each_range<kPlain>(layer, [&](const Work& work, bool first) {
    for (int key = work.begin; key < work.end; key += kSliceKeys, ring.advance()) {
      const std::byte* source = at.cached(kKeys, work.sequence.slot, key, block_kv_head(layer));
      if (key == work.begin && first) await_turn(layer.turn);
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
  if (blockIdx.x + blockIdx.y == 0) pass_turn(layer.next_turn);
  await_all_copies();
}

// One of the warps that attend, for one range. The `ways` teams of a row take its slices in turn.
template <int kDim, bool kFp8, bool kPlain>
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
        member_(warp_ & members() - 1),
        row_(warp_ / 2 >> way_bits_) {
    const int heads_per_kv = layer.shape.heads / layer.shape.kv_heads;
    const int skipped = blockIdx.x % head_groups(layer.shape) * kDecodeHeads;
    first_head_ = block_kv_head(layer) * heads_per_kv + skipped;
    heads_ = min(kDecodeHeads, heads_per_kv - skipped);
    writes_cache_ = skipped == 0;
  }

  __device__ __forceinline__ void run(Ring& ring, bool first, uint64_t* stamp) {
    if (live()) {
      prepare(first, stamp);
    } else if (first) {
      await_predecessor(stamp);
    }
    if (work_.last && own_keys() > work_.rows) file_other_rows();
    synchronise_warps();
    Softmax<kDim, kFp8> softmax(query(live() ? row_ : 0, lane_index() / 4), warp_,
                                array<float4>(shared_.exchange) + warp_ / 2 * 64);
    attend(softmax, ring);
    finish(softmax);
  }

 private:
  using Keys = Slice<kDim, kFp8>;
  using Vector = HeadVector<kDim>;
  using HeadSum = PartialSum<Vector>;

  template <typename T>
  __device__ __forceinline__ T* array(int offset) const {
    return reinterpret_cast<T*>(memory_ + offset);
  }

  __device__ __forceinline__ int ways() const { return 1 << way_bits_; }
  __device__ __forceinline__ int members() const { return 2 * ways(); }
  __device__ __forceinline__ bool live() const { return row_ < work_.rows; }
  __device__ __forceinline__ int own_row() const { return work_.first_row + row_; }  // in the sequence
  __device__ __forceinline__ float* exchange() const {
    return array<float>(shared_.exchange) + warp_ * shared_.exchange_floats;
  }

  __device__ __forceinline__ Bf16* query(int row, int head) const {
    return array<Bf16>(shared_.queries) + (row * kDecodeHeads + head) * Shared::kQueryStride;
  }

  __device__ __forceinline__ Keys own_slice() const {
    return {shared_address(memory_ + shared_.own_slice), own_keys()};
  }

  __device__ __forceinline__ int own_keys() const { return work_.own_keys(layer_); }
  __device__ __forceinline__ float2* turns() const {
    return array<float2>(shared_.turns) + warp_ * layer_.frequency_count;
  }

  // Norms and rotates this warp's share of its row's queries, key and value.
  __device__ __forceinline__ void prepare(bool first, uint64_t* stamp) const {
    const HeadTransform<kDim, kPlain> transform(layer_, turns());
    const int kv_head = block_kv_head(layer_), row = own_row();
    compute_turns(turns(), layer_, work_.sequence.first_row + row, work_.cached + row, lane_index(), 32);
    __syncwarp();
    std::byte* place = writes_cache_ ? at_.cached(kKeys, work_.sequence.slot, work_.cached + row, kv_head) : nullptr;
    if (first) await_predecessor(stamp);

#pragma unroll 1
    for (int head = member_; head < kDecodeHeads; head += members()) {
      const Bf16* source = at_.query(work_.sequence.first_row + row, first_head_ + min(head, heads_ - 1));
      const int column = 8 * lane_index();
      const bool within = kPlain || column < at_.dim();
      if (column < kDim)
        copy_async(shared_address(query(row_, head) + column), source + (within ? column : 0), head < heads_ && within);
    }
    if (work_.last && member_ >= members() - 2) {
      const CachePart part = member_ % 2 == 1 ? kKeys : kValues;
      Vector vector;
      vector.load(at_.fresh(part, work_.sequence.first_row + row, kv_head), at_.dim());
      transform.for_cache(part, vector, exchange());
      file(part, row, vector, place);
    }
    await_all_copies();
    __syncwarp();

#pragma unroll 1
    for (int head = member_; head < heads_; head += members()) {
      Vector vector;
      vector.load_shared(query(row_, head));
      transform.query(vector, work_.cached + row, exchange());
      vector.store(query(row_, head));
    }
  }

  // The step's own slice comes last in the same loop, since a second copy of that would miss the instruction cache.
  __device__ __forceinline__ void attend(Softmax<kDim, kFp8>& softmax, Ring& ring) const {
    const int slices = ceil_div(max(work_.end - work_.begin, 0), kSliceKeys);
    const int own = layer_.causal ? own_row() + 1 : own_keys();
    const int visible = first_visible(layer_, work_.cached + own_row());
    // The keys that the row sees, counted from the slice's first.
    int first = visible - work_.begin;
    int end = (at_.stores() ? work_.end : min(work_.end, work_.cached + own)) - work_.begin;
    int to_next = live() ? member_ / 2 : -1;  // of this team's slices
    SliceReader<kDim, kFp8> reader({0, kSliceKeys}, warp_ % 2);
#pragma unroll 1
    for (int left = slices; left > -work_.last; --left, first -= kSliceKeys, end -= kSliceKeys) {
      uint32_t offset = ring.data();
      if (left > 0) {
        ring.await_full();  // even for another's slice, so that no warp can be a phase ahead
      } else {
        reader = {own_slice(), warp_ % 2}, offset = 0, first = visible - work_.cached, end = own;
      }
      if (to_next-- == 0) {
        softmax.template add<kPlain>(layer_, reader, offset, first, end);
        to_next = ways() - 1;
      } else {
        synchronise_team(warp_ / 2);  // racecheck loses track of warps that pass unequal numbers of barriers
      }
      if (left > 0) ring.free().arrive(), ring.advance();
    }
  }

  // The sequence's other rows have ranges of their own, which write them to the cache.
  __device__ __forceinline__ void file_other_rows() const {
    const HeadTransform<kDim, kPlain> transform(layer_, turns());
#pragma unroll 1
    for (int other = warp_; other < own_keys() - work_.rows; other += kWarps) {
      const int row = other < work_.first_row ? other : other + work_.rows;
      Vector key, value;
      key.load(at_.fresh(kKeys, work_.sequence.first_row + row, block_kv_head(layer_)), at_.dim());
      value.load(at_.fresh(kValues, work_.sequence.first_row + row, block_kv_head(layer_)), at_.dim());
      compute_turns(turns(), layer_, work_.sequence.first_row + row, work_.cached + row, lane_index(), 32);
      __syncwarp();
      transform.for_cache(kKeys, key, exchange());
      transform.for_cache(kValues, value, exchange());
      file(kKeys, row, key, nullptr);
      file(kValues, row, value, nullptr);
    }
  }

  // Puts a row's key or value in the step's own slice, and in the cache if the key's `place` there is given.
  __device__ __forceinline__ void file(CachePart part, int row, const Vector& vector, std::byte* place) const {
    vector.template cache_as<kFp8>(layer_, part, reinterpret_cast<std::byte*>(exchange()));
    __syncwarp();
    if (const int piece = lane_index(); piece < Keys::kPieces) {
      const uint4 codes = reinterpret_cast<const uint4*>(exchange())[piece];
      *at_shared<uint4>(own_slice().address(part, row, piece)) = codes;
      if (place) reinterpret_cast<uint4*>(place + part * kPageTokens * Keys::kKeyBytes)[piece] = codes;
    }
    __syncwarp();
  }

  // Joins the ways, and stores each row's partial result or its output. A warp now takes one head.
  __device__ __forceinline__ void finish(const Softmax<kDim, kFp8>& softmax) const {
    const auto statistics = [&](int team) { return array<float2>(shared_.statistics) + team * kDecodeHeads; };
    const auto sums = [&](int team) { return array<float>(shared_.sums) + team * kDecodeHeads * Shared::kSumStride; };
    softmax.store_statistics(statistics(warp_ / 2));
    synchronise_warps();
    softmax.template store_sums<Shared::kSumStride>(sums(warp_ / 2));
    synchronise_warps();

    static_assert(kWarps == kDecodeHeads);
    HeadSum teams[kTeams];
#pragma unroll
    for (int team = 0; team < kTeams; ++team)
      load(teams[team], statistics(team) + warp_, sums(team) + warp_ * Shared::kSumStride);
    if (work_.next != 0) synchronise_warps();
    if (warp_ >= heads_) return;

    const bool leads = layer_.followers_done && work_.leader == KeyRange::kLeads;
    if (leads && work_.followers > 0) join_followers(teams);
    if (ways() > 1) teams[0].join(teams[1]), teams[2].join(teams[3]);
    if (ways() > 2) teams[0].join(teams[2]);
    leads ? store_outputs(teams) : store_partials(teams);
  }

  static __device__ __forceinline__ void load(HeadSum& head, const float2* statistics, const float* sums) {
    head.statistics = *statistics;
    head.sums.load(sums);
  }

  __device__ __forceinline__ int own_head() const { return first_head_ + warp_; }

  __device__ __forceinline__ int partial_of(int row, int follower = 0) const {
    return (work_.first_partial + follower * work_.rows + row) * layer_.shape.heads + own_head();
  }

  __device__ __forceinline__ unsigned* followers_done(int share) const {
    return layer_.followers_done + share * layer_.shape.heads + own_head();
  }

  // Calls visit(team, row) for the team in which each row's ways are joined.
  template <typename Visit>
  __device__ __forceinline__ void for_each_row(Visit visit) const {
#pragma unroll
    for (int team = 0; team < kTeams; ++team) {
      if ((team & ways() - 1) == 0 && team >> way_bits_ < work_.rows) visit(team, team >> way_bits_);
    }
  }

  // A row's ways take the followers in turn.
  __device__ __forceinline__ void join_followers(HeadSum (&teams)[kTeams]) const {
    await_count(followers_done(blockIdx.y), work_.followers);
    __syncwarp();
    if (lane_index() == 0) *followers_done(blockIdx.y) = 0;
#pragma unroll 1
    for (int first = 1; first <= work_.followers; first += ways()) {
      HeadSum others[kTeams];
#pragma unroll
      for (int team = 0; team < kTeams; ++team) {
        const int follower = first + (team & ways() - 1), row = team >> way_bits_, partial = partial_of(row, follower);
        others[team] = HeadSum::none();
        if (follower > work_.followers || row >= work_.rows) continue;
        load(others[team], reinterpret_cast<const float2*>(layer_.partials.statistics) + partial,
             layer_.partials.sums + int64_t{partial} * kDim);
      }
#pragma unroll
      for (int team = 0; team < kTeams; ++team) teams[team].join(others[team]);
    }
  }

  __device__ __forceinline__ void store_partials(const HeadSum (&teams)[kTeams]) const {
    for_each_row([&](int team, int row) {
      teams[team].sums.store(layer_.partials.sums + int64_t{partial_of(row)} * kDim);
      if (lane_index() == 0)
        reinterpret_cast<float2*>(layer_.partials.statistics)[partial_of(row)] = teams[team].statistics;
    });
    __syncwarp();
    if (layer_.followers_done && lane_index() == 0) count_up(followers_done(work_.leader));
  }

  __device__ __forceinline__ void store_outputs(const HeadSum (&teams)[kTeams]) const {
    const int first_row = work_.sequence.first_row + work_.first_row;
    Vector gates[kTeams] = {};
    if (layer_.shape.gated)
      for_each_row([&](int team, int row) { gates[team].load(at_.gate(first_row + row, own_head()), at_.dim()); });
    for_each_row([&](int team, int row) {
      const float factor = output_factor(layer_, own_head(), teams[team].statistics);
      const auto gated = [&](float sum, float gate) { return sum * factor * (layer_.shape.gated ? sigmoid(gate) : 1); };
#pragma unroll
      for (int i = 0; i < Vector::kPairs; ++i) {
        const float2 sum = teams[team].sums.pairs[i], gate = gates[team].pairs[i];
        if (Vector::within(i, at_.dim())) {
          store_pair(at_.output(first_row + row, own_head()) + Vector::dimension(i), gated(sum.x, gate.x),
                     gated(sum.y, gate.y));
        }
      }
    });
  }

  const AttentionDecode& layer_;
  AttentionAddresses<kDim, kPlain> at_;
  std::byte* memory_;
  const Shared& shared_;
  const Work& work_;
  int warp_, way_bits_;
  int member_;  // among the row's warps
  int row_;     // among the range's
  int first_head_, heads_;
  bool writes_cache_;
};

// 104 registers leave room for a GEMM's block on the same multiprocessor.
template <int kDim, bool kFp8, bool kPlain>
__global__ void __maxnreg__(104)
    attention_decode_kernel(const __grid_constant__ AttentionDecode layer, const __grid_constant__ CUtensorMap map,
                            const __grid_constant__ SharedLayout<kDim, kFp8> shared, int stages, uint64_t* stamp) {
  extern __shared__ __align__(1024) std::byte memory[];
  admit_successor();
  Ring ring(memory, stages, Slice<kDim, kFp8>::bytes(kSliceKeys));
  if (layer.tensor_map && threadIdx.x == 0) prefetch_map(map);
  ring.initialise(32 * kWarps, layer.tensor_map ? 1 : 32);
  if (warp_index() == kWarps) return stream_cache<kDim, kFp8, kPlain>(layer, map, ring);
  for_each_range<kPlain>(layer, [&](const Work& work, bool first) {
    RangeWarp<kDim, kFp8, kPlain>(layer, memory, shared, work).run(ring, first, stamp);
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
  dispatch<false, true>(layer.plain(), [&](auto plain) {
    enqueue<attention_decode_kernel<kDim, kFp8, plain.value>>(queue, {blocks, 32 * (kWarps + 1), shared.end}, layer,
                                                              map, shared, stages);
  });
}

}  // namespace

void launch(const AttentionDecode& layer, const Queue& queue) {
  dispatch_head_dim(layer, [&](auto dim) {
    dispatch<false, true>(layer.fp8_cache, [&](auto fp8) { launch_decode<dim.value, fp8.value>(layer, queue); });
  });
}

}  // namespace sluice::cuda
