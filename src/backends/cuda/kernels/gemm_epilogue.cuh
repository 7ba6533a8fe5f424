#pragma once

#include "backends/cuda/kernels/gemm_work.cuh"

namespace sluice::cuda {

enum class Ending { narrow, wide, swiglu, residual };

// Turns one warp's sums into outputs, straight from registers. For each strip and each tile of eight tokens, a lane has
// two neighbouring features of two neighbouring tokens. Loading is apart from storing so that it can be done early.
template <int kStrips>
class GemmEpilogue {
 public:
  // Of one tile of tokens.
  struct Residuals {
    uint32_t pairs[kStrips][2];
  };

  // `first` is the warp's first strip within the item.
  __device__ __forceinline__ GemmEpilogue(const Gemm& gemm, const GemmItem& item, int first)
      : gemm_(gemm), wide_(gemm.segments[item.segment].wide), stride_(gemm.segments[item.segment].stride) {
    const GemmSegment& segment = gemm.segments[item.segment];
    const int feature = (item.first_strip + first) * kStripRows + lane_index() / 4 * 2;
    const int end = min((item.first_strip + item.strips) * kStripRows, segment.width * (gemm.swiglu ? 2 : 1));
    strips_ = ceil_div(end - feature, kStripRows);
    first_row_ = item.group.first + lane_index() % 4 * 2;
    rows_ = item.group.count - lane_index() % 4 * 2;
    offset_ = int64_t{first_row_} * stride_ + (gemm.swiglu ? feature / 2 : feature);
    output_ = segment.output + offset_ * (wide_ ? 4 : 2);

    const float* row_scales = segment.weights[item.group.expert].row_scales + feature;
    const float* norm_scales = gemm.output_norm.scale + feature;
#pragma unroll
    for (int strip = 0; strip < kStrips; ++strip) {
      row_scales_[strip] = norm_scales_[strip] = {};
      if (strip >= strips_) continue;
      row_scales_[strip] = __ldg(reinterpret_cast<const float2*>(row_scales + strip * kStripRows));
      if (stages()) norm_scales_[strip] = __ldg(reinterpret_cast<const float2*>(norm_scales + strip * kStripRows));
    }
  }

  // Calls `body` with the ending as a constant, which keeps the unrolled code for each short.
  template <typename Body>
  __device__ __forceinline__ void with_ending(Body body) const {
    if (gemm_.swiglu) return body(std::integral_constant<Ending, Ending::swiglu>{});
    if (gemm_.residual) return body(std::integral_constant<Ending, Ending::residual>{});
    if (wide_) return body(std::integral_constant<Ending, Ending::wide>{});
    body(std::integral_constant<Ending, Ending::narrow>{});
  }

  // Token i of the group has its sum of squares in lane i % 32, so that a few loads serve all tiles.
  template <int kCount>
  __device__ __forceinline__ void load_squares(double (&squares)[kCount], const TokenGroup& group) const {
    const Staging& norm = gemm_.input_norm;
    int rows[kCount];
#pragma unroll
    for (int i = 0; i < kCount; ++i) rows[i] = input_row(gemm_, group, min(32 * i + lane_index(), group.count - 1));
#pragma unroll
    for (int i = 0; i < kCount; ++i)
      squares[i] = norm.squares ? __ldcg(norm.squares + rows[i] * norm.squares_stride) : 0;
  }

  __device__ __forceinline__ Residuals load_residuals(int tile) const {
    Residuals residuals;
#pragma unroll
    for (int j = 0; j < 2; ++j) {
      const int row = 8 * tile + j;
      const Bf16* source = gemm_.residual + offset_ + row * stride_;
#pragma unroll
      for (int strip = 0; strip < kStrips; ++strip) {
        residuals.pairs[strip][j] = row < rows_ && strip < strips_ ? load_pair(source + strip * kStripRows) : 0;
      }
    }
    return residuals;
  }

  template <Ending kEnding, int kTiles>
  __device__ __forceinline__ void store(const float (&sums)[kStrips][kTiles][4], int tile, const double* input_squares,
                                        const Residuals& residuals) const {
    const Staging& norm = gemm_.input_norm;
    const float factors = fast_rsqrt(static_cast<float>(input_squares[tile / 4]) * norm.inverse_width + norm.eps);
#pragma unroll
    for (int j = 0; j < 2; ++j) {
      const int row = 8 * tile + j;
      const float factor = __shfl_sync(kAllLanes, factors, row % 32 + lane_index() % 4 * 2);
      Bf16* output = reinterpret_cast<Bf16*>(output_) + row * stride_;
      float squares = 0;
#pragma unroll
      for (int strip = 0; strip < kStrips; ++strip) {
        const bool live = row < rows_ && strip < strips_;
        float even = sums[strip][tile][j] * (row_scales_[strip].x * factor);
        float odd = sums[strip][tile][2 + j] * (row_scales_[strip].y * factor);
        if constexpr (kEnding == Ending::residual) {
          even += unpack_bf16(residuals.pairs[strip][j]).x;
          odd += unpack_bf16(residuals.pairs[strip][j]).y;
          Bf16* scaled = gemm_.output_norm.scaled + offset_ + row * stride_ + strip * kStripRows;
          if (live && stages()) store_pair(scaled, even * norm_scales_[strip].x, odd * norm_scales_[strip].y);
          if (live) squares += even * even + odd * odd;
        }
        if constexpr (kEnding == Ending::swiglu) {
          const Bf16 product = narrow(silu(even) * odd);
          if (live) output[strip * kStripRows / 2] = product;
        } else if constexpr (kEnding == Ending::wide) {
          if (live) *reinterpret_cast<float2*>(output_ + 4 * (row * stride_ + strip * kStripRows)) = {even, odd};
        } else {
          if (live) store_pair(output + strip * kStripRows, even, odd);
        }
      }
      if constexpr (kEnding == Ending::residual) {
        squares = lanes_sum<4, 32>(squares);
        if (stages() && row < rows_ && lane_index() < 4) add_squares(gemm_.output_norm, first_row_ + row, squares);
      }
    }
  }

 private:
  __device__ __forceinline__ bool stages() const { return gemm_.output_norm.scaled != nullptr; }

  const Gemm& gemm_;
  bool wide_;
  int stride_;
  // Counted from this lane's first feature and first token.
  int strips_, rows_, first_row_;
  int64_t offset_;
  std::byte* output_;
  float2 row_scales_[kStrips];
  float2 norm_scales_[kStrips];
};

}  // namespace sluice::cuda
