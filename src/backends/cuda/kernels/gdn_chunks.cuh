#pragma once

#include "backends/cuda/kernels/gdn.cuh"

// The delta rule in chunks of 64 rows (Yang et al., arXiv 2406.06484). With G the log decay summed from the chunk's
// start, and D[t][j] = exp(G_t - G_j) for j <= t:
//
//   T = (I + strictly lower part of diag(beta) D * K K^T)^-1 diag(beta)      P = D * Q K^T
//   U = T (V - diag(exp G) K S^T)      O = diag(exp G) Q S^T + P U      S = exp(G_last) S + U^T diag(D[last]) K
//
// T and P do not depend on S, so `solve` makes them for all chunks at once, and `scan` is left with five products.
// What the one hands the other is already laid out as panels. With a decay for each key channel, G is a vector, and
// `solve` hands over Q and K with their decays applied.
namespace sluice::cuda {

constexpr int kChunkPanelBytes = kChunkRows * kPanelRowBytes;

// Of a chunk and a key head.
struct ChunkKeys {
  std::byte queries[2][kChunkPanelBytes], keys[2][kChunkPanelBytes];
};

struct DecayedChunkKeys {
  ChunkKeys from_start;
  std::byte to_end[2][kChunkPanelBytes];
};

template <bool kPerChannel>
using ChunkKeysOf = std::conditional_t<kPerChannel, DecayedChunkKeys, ChunkKeys>;

// Of a chunk and a value head.
struct ChunkMixers {
  std::byte solver[kChunkPanelBytes];     // T^T
  std::byte attention[kChunkPanelBytes];  // P
  float decays[2 * kChunkRows];           // exp G, then D[last]; or exp G_last of each channel
};

static_assert(sizeof(ChunkKeys) == gdn_chunk_key_bytes(false) && sizeof(DecayedChunkKeys) == gdn_chunk_key_bytes(true));
static_assert(sizeof(ChunkMixers) == kGdnChunkMixerBytes);

void launch_gdn_norm(const GdnPrefill& layer, const Queue& queue);
void launch_gdn_solve(const GdnPrefill& layer, const Queue& queue);

// The convolution and its SiLU for kRows rows of a chunk by 2 * kPairs channels.
template <int kRows, int kPairs>
class Convolution {
 public:
  static constexpr int kPast = kGdnConvWidth - 1;

  struct alignas(4 * kPairs) Packed {
    uint32_t pairs[kPairs];
  };
  using Inputs = std::array<Packed, kPast + kRows>;

  __device__ __forceinline__ Convolution(const GdnLayer& layer, int channel) : layer_(layer), channel_(channel) {
#pragma unroll
    for (int i = 0; i < 2 * kPairs; ++i) taps_[i] = __ldg(reinterpret_cast<const float4*>(layer.conv) + channel + i);
  }

  // Rows outside the sequence are zeros.
  __device__ __forceinline__ void load(Inputs& inputs, const RowSpan& chunk, int first) const {
    using Vector = std::conditional_t<kPairs == 4, uint4, uint2>;
    const int channels = layer_.shape.channels();
    const Bf16* start = layer_.qkv + int64_t{chunk.first_row + first - kPast} * channels + channel_;
#pragma unroll
    for (int i = 0; i < kPast + kRows; ++i) {
      const int row = first + i - kPast;
      const bool live = row < chunk.rows && (i >= kPast || row >= -chunk.before);
      reinterpret_cast<Vector&>(inputs[i]) =
          live ? __ldcg(reinterpret_cast<const Vector*>(start + i * channels)) : Vector{};
    }
    if (first > 0 || chunk.before > 0) return;
#pragma unroll
    for (int i = 0; i < kPast; ++i) {
      const int position = chunk.position + i - kPast;
      if (position < 0) continue;
      reinterpret_cast<Vector&>(inputs[i]) =
          __ldcg(reinterpret_cast<const Vector*>(history_row(layer_, chunk.slot, position) + channel_));
    }
  }

  __device__ __forceinline__ void apply(float (&outputs)[2 * kPairs], const Inputs& inputs, int row) const {
#pragma unroll
    for (int i = 0; i < 2 * kPairs; ++i) {
      const auto input = [&](int tap) {
        const float2 pair = unpack_bf16(inputs[row + tap].pairs[i / 2]);
        return i % 2 ? pair.y : pair.x;
      };
      outputs[i] = rough_silu(dot(taps_[i], {input(0), input(1), input(2), input(3)}));
    }
  }

 private:
  const GdnLayer& layer_;
  int channel_;
  float4 taps_[2 * kPairs];
};

}  // namespace sluice::cuda
