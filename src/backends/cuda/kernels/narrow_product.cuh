#pragma once

#include "backends/cuda/kernels/codecs.cuh"

namespace sluice::cuda {

// One warp's product of a strip and up to eight tokens. It has two chains, as in one each `mma` would wait for the
// last.
class NarrowProduct {
 public:
  // `inputs` is where this lane's 16 bytes of the tile's first half lie, as load_matrices wants them.
  template <typename Codec>
  __device__ __forceinline__ void add_tile(const typename Codec::Share& share, uint32_t inputs) {
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      Fragment b;
      load_matrices(b, inputs + half * kPanelRowBytes / 2);
#pragma unroll
      for (int step = 0; step < 2; ++step) {
        Fragment a;
        Codec::decode(a, share, 2 * half + step);
        mma(chains_[step], a, b[2 * step], b[2 * step + 1]);
      }
    }
  }

  // Of the lane's even feature for its two tokens, then of its odd one.
  __device__ __forceinline__ float4 sums() const {
    const auto sum = [&](int i) { return chains_[0][i] + chains_[1][i]; };
    return {sum(0), sum(1), sum(2), sum(3)};
  }

 private:
  float chains_[2][4] = {};
};

}  // namespace sluice::cuda
