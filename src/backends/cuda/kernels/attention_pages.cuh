#pragma once

#include "backends/cuda/kernels/attention.cuh"
#include "backends/cuda/kernels/tensor_maps.cuh"

// How the cache reaches the shared memory of a block that attends for a prompt.
namespace sluice::cuda {

// What one block reads of the cache.
struct KeySpan {
  int slot, kv_head;
  int begin, end;  // `begin` starts a page
};

// A bf16 cache as [row][panel][column], with the two dimensions of rows that cut a box off; see store_box.
inline CUtensorMap map_pages(const AttentionLayer& layer) {
  const int dim = padded_dim(layer.shape.head_dim), row_bytes = 2 * dim;
  const int64_t rows = int64_t{layer.pages} * layer.shape.kv_heads * 2 * kPageTokens;
  return encode(layer.cache - kPageTokens * row_bytes, CU_TENSOR_MAP_DATA_TYPE_BFLOAT16, CU_TENSOR_MAP_SWIZZLE_128B,
                {{dim, 2, 64}, {kPageTokens, row_bytes, kPageTokens}, {rows + 1, row_bytes, 1}, {1, row_bytes, 1}});
}

// A warpgroup that fills each stage of a ring with the keys or the values of kPages pages, as bf16. Keys run one stage
// ahead of values. Rows past the end are zeroed, since a weight of zero would not cancel a NaN that a page's last owner
// left.
template <int kDim, int kPages, bool kMapped>
class PageLoader {
 public:
  static constexpr int kThreads = 128;
  static constexpr int kPanels = kDim / 64;
  static constexpr int kStageKeys = kPages * kPageTokens;
  static constexpr int kPanelBytes = kPageTokens * kPanelRowBytes;
  static constexpr int kStageBytes = kPages * kPanels * kPanelBytes;

  // A panel of keys runs on through the pages, and a page of values through its panels, as the products read them.
  static __device__ __forceinline__ int offset(CachePart part, int page, int panel) {
    return (part == kKeys ? panel * kPages + page : page * kPanels + panel) * kPanelBytes;
  }

  static __host__ __device__ bool maps(const AttentionLayer& layer) { return kMapped && !layer.fp8_cache; }

  __device__ __forceinline__ PageLoader(const AttentionLayer& layer, const CUtensorMap& map, KeySpan span)
      : layer_(layer), map_(map), span_(span) {}

  __device__ __forceinline__ void run(Ring ring) const {
    if (maps(layer_) && threadIdx.x % kThreads > 0) return;
    const int units = 2 * ceil_div(span_.end - span_.begin, kStageKeys);
    for (int unit = 0; unit < units; ++unit, ring.advance()) {
      const CachePart part = unit == units - 1 || (unit > 0 && unit % 2 == 0) ? kValues : kKeys;
      fill(ring, part, span_.begin + (part == kValues ? (unit - 1) / 2 : (unit + 1) / 2) * kStageKeys);
    }
    await_all_copies();
  }

 private:
  __device__ __forceinline__ void fill(const Ring& ring, CachePart part, int first_key) const {
    int64_t first_rows[kPages];
    int live_rows[kPages];
#pragma unroll
    for (int page = 0; page < kPages; ++page) {
      // A page past the end, which is all masked, repeats the first.
      const int key = first_key + (first_key + page * kPageTokens < span_.end ? page * kPageTokens : 0);
      live_rows[page] = min(span_.end - key, kPageTokens);
      first_rows[page] = cached_row(layer_, part, span_.slot, key, span_.kv_head);
    }
    ring.await_free();
    if (maps(layer_)) ring.full().expect(kStageBytes);
#pragma unroll
    for (int page = 0; page < kPages; ++page) {
      const uint32_t target = ring.data() + offset(part, page, 0);
      const int pitch = offset(part, 0, 1);
      if (layer_.fp8_cache) {
        widen(target, pitch, layer_.cache + first_rows[page] * kDim, live_rows[page]);
      } else if constexpr (kMapped) {
        ask(target, pitch, static_cast<int>(first_rows[page]), live_rows[page], ring.full());
      } else {
        copy(target, pitch, reinterpret_cast<const Bf16*>(layer_.cache) + first_rows[page] * kDim, live_rows[page]);
      }
    }
    if (layer_.fp8_cache) {
      ring.full().arrive();
    } else if (!kMapped) {
      ring.full().arrive_after_copies();
    }
  }

  __device__ __forceinline__ void ask(uint32_t target, int pitch, int row, int live_rows, Barrier landed) const {
#pragma unroll
    for (int panel = 0; panel < kPanels; ++panel) {
      copy_shared_box(target + panel * pitch, map_, {64 * panel, kPageTokens - live_rows, row + live_rows}, landed,
                      /*to_pair=*/false);
    }
  }

  // A thread moves the same 8 columns of every 16th row of each panel.
  static constexpr int kMoves = 4 * kPanels;
  struct Mover {
    int thread = fresh_thread_index() % kThreads;

    __device__ int row(int move) const { return thread / 8 + move % 4 * 16; }
    __device__ int element(int move) const { return row(move) * kDim + move / 4 * 64 + thread % 8 * 8; }
    __device__ int place(int move, int pitch) const {
      return move / 4 * pitch + panel_offset(row(0), thread % 8) + move % 4 * 16 * kPanelRowBytes;
    }
  };

  static __device__ __forceinline__ void copy(uint32_t target, int pitch, const Bf16* source, int live_rows) {
    const Mover mover;
#pragma unroll
    for (int i = 0; i < kMoves; ++i)
      copy_async(target + mover.place(i, pitch), source + mover.element(i), mover.row(i) < live_rows);
  }

  static __device__ __forceinline__ void widen(uint32_t target, int pitch, const std::byte* source, int live_rows) {
    const Mover mover;
    uint2 codes[kMoves];
#pragma unroll
    for (int i = 0; i < kMoves; ++i) {
      const auto* eight = reinterpret_cast<const uint2*>(source + mover.element(i));
      codes[i] = mover.row(i) < live_rows ? __ldcg(eight) : uint2{};
    }
#pragma unroll
    for (int i = 0; i < kMoves; ++i) *at_shared<uint4>(target + mover.place(i, pitch)) = widen_fp8(codes[i]);
  }

  const AttentionLayer& layer_;
  const CUtensorMap& map_;
  KeySpan span_;
};

}  // namespace sluice::cuda
