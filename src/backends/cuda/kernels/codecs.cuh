#pragma once

#include "backends/cuda/kernels/codec.cuh"
#include "backends/cuda/kernels/integer_codecs.cuh"

// The codecs of floats.
//
// A narrow float becomes a bf16 by moving its sign to bit 15 and its other bits to the bottom of the exponent, which
// keeps subnormals right. One multiplication then corrects the bias and applies the group's scale.
namespace sluice::cuda {

template <>
struct Codec<Packing::bf16> {
  static constexpr Packing kPacking = Packing::bf16;
  static constexpr float kRowScale = 1;

  // Takes any format: codes times their group scales are exact in bf16, except for f16, f32, block scales and
  // coded formats.
  static __device__ void encode(std::byte* tile, const RowPair& rows) {
    for (int step = 0; step < 4; ++step) {
      for (int index = 0; index < 4; ++index) {
        const MatrixView* source = rows.source[index % 2];
        const auto value = [&](int half) {
          if (source == nullptr) return 0.0F;
          const int col = rows.col(step, index, half);
          if (is_coded(source->format))
            return rows.chunk(step, index % 2).value(coding_of(source->format), col % kChunkCols);
          return source->code_value(rows.row[index % 2], col) * rows.group_scale(step, index % 2);
        };
        reinterpret_cast<uint32_t*>(tile)[(32 * step + lane_index()) * 4 + index] = pack_bf16(value(0), value(1));
      }
    }
  }

  using Share = uint32_t;  // its address, since it is too large to load ahead

  static __device__ __forceinline__ Share load(uint32_t words, int) { return words; }

  static __device__ __forceinline__ void decode(Fragment& a, Share share, int step) {
    const uint4 pairs = *at_shared<uint4>(share + 512 * step);
    a[0] = pairs.x, a[1] = pairs.y, a[2] = pairs.z, a[3] = pairs.w;
  }

  // The pair at an even `col` of a strip's `row`.
  static __device__ __forceinline__ uint32_t pair_at(const std::byte* strip, int row, int col) {
    const int lane = row / 2 * 4 + col % 8 / 2;
    return reinterpret_cast<const uint32_t*>(strip)[(col / 16 * 32 + lane) * 4 + col / 8 % 2 * 2 + row % 2];
  }
};

// A word holds one row's four codes of a step: columns 2t + 8, 2t, 2t + 9 and 2t + 1. Two steps are then also one
// fragment of an FP8 product, given inputs whose columns are in that order.
template <bool kBlockScaled>
struct Fp8Codec {
  static constexpr Packing kPacking = kBlockScaled ? Packing::fp8_block : Packing::fp8;
  static constexpr float kRowScale = kBlockScaled ? 0x1p8F : 1;  // leaves room for block scales up to 2^15

  static __device__ void encode(std::byte* tile, const RowPair& rows) {
    float scales[2];
    for (int row = 0; row < 2; ++row) {
      scales[row] = rows.group_scale(0, row);
      // Sums are divided by block scales, so a zero goes into the codes.
      const bool zero = kBlockScaled && fabsf(scales[row]) < 0x1p-60F;
      if (zero) scales[row] = 1;
      for (int step = 0; step < 4; ++step) {
        reinterpret_cast<uint32_t*>(tile)[(step / 2 * 32 + lane_index()) * 4 + step % 2 * 2 + row] =
            zero ? 0
                 : rows.code(step, row + 2, 0) | rows.code(step, row, 0) << 8 | rows.code(step, row + 2, 1) << 16 |
                       rows.code(step, row, 1) << 24;
      }
    }
    if (kBlockScaled && lane_index() < 4) {
      reinterpret_cast<uint32_t*>(tile + 1024)[lane_index()] = pack_bf16(scales[0] * 0x1p112F, scales[1] * 0x1p112F);
    }
  }

  struct Share {
    uint4 words[2];
    uint32_t factors;
  };

  static __device__ __forceinline__ Share load(uint32_t words, int to_scales) {
    constexpr uint32_t kTwoTo120 = 0x7B807B80;
    return {{*at_shared<uint4>(words), *at_shared<uint4>(words + 512)},
            kBlockScaled ? *at_shared<uint32_t>(words + to_scales) : kTwoTo120};
  }

  static __device__ __forceinline__ void decode(Fragment& a, const Share& share, int step) {
    constexpr uint32_t kSigns = 0x80008000, kMagnitudes = 0x07F007F0;
    const __nv_bfloat162 factors = as_pair(share.factors);
    const uint4 words = share.words[step / 2];
#pragma unroll
    for (int i = 0; i < 2; ++i) {
      const uint32_t word = step % 2 == 0 ? (i == 0 ? words.x : words.y) : (i == 0 ? words.z : words.w);
      const __nv_bfloat162 factor = i == 0 ? __low2bfloat162(factors) : __high2bfloat162(factors);
      a[i] = multiply_pair((word & kSigns) | (word >> 4 & kMagnitudes), factor);
      a[i + 2] = multiply_pair((word << 8 & kSigns) | (word << 4 & kMagnitudes), factor);
    }
  }

  // The codes of a tile's first or second half, and what the products of each row are to be multiplied by.
  static __device__ __forceinline__ void raw(Fragment& a, const Share& share, int half) {
    a[0] = share.words[half].x, a[1] = share.words[half].y, a[2] = share.words[half].z, a[3] = share.words[half].w;
  }

  static __device__ __forceinline__ float2 raw_factors(const Share& share) {
    const float2 factors = unpack_bf16(share.factors);
    return {factors.x * 0x1p-120F, factors.y * 0x1p-120F};
  }
};

template <>
struct Codec<Packing::fp8> : Fp8Codec<false> {};

template <>
struct Codec<Packing::fp8_block> : Fp8Codec<true> {};

// Each half of a word holds four codes. Three reach bits 15 and 8..6 by a shift of 0, 3 or 6. The fourth fills the
// gaps, and one multiplication gathers it. A scale is stored as bits 11..4 of the bf16 for scale * 2^119, which holds
// even E4M3's subnormals as normal numbers; those of odd steps are rotated by a byte into the gaps of the even steps'.
template <>
struct Codec<Packing::nvfp4> {
  static constexpr Packing kPacking = Packing::nvfp4;
  static constexpr float kRowScale = 0x1p7F;

  static __device__ void encode(std::byte* tile, const RowPair& rows) {
    uint32_t scales[2] = {};
#pragma unroll
    for (int step = 0; step < 4; ++step) {
      uint32_t word = 0;
#pragma unroll
      for (int index = 0; index < 4; ++index) {
        // A stored scale has no sign and no zero, so those go into the codes.
        const float scale = rows.group_scale(step, index % 2);
        for (int half = 0; half < 2; ++half) {
          const uint32_t code = scale == 0 ? 0 : rows.code(step, index, half) ^ (scale < 0 ? 8 : 0);
          const uint32_t sign = code >> 3, gathered = sign << 1 | (code >> 2 & 1) | (code & 3) << 3;
          word |= rotate_right((index < 3 ? sign << 15 | (code & 7) << 6 : gathered) << 16 * half, 3 * min(index, 2));
        }
        if (index < 2)
          scales[step / 2] |= rotate_right((narrow(fabsf(scale) * 0x1p119F) & 0x0FF0U) << 16 * index, step % 2 * 8);
      }
      reinterpret_cast<uint32_t*>(tile)[lane_index() * 4 + step] = word;
    }
    if (lane_index() % 4 == 0) reinterpret_cast<uint2*>(tile + 512)[lane_index() / 4] = {scales[0], scales[1]};
  }

  struct Share {
    uint4 words;
    uint2 scales;
  };

  static __device__ __forceinline__ Share load(uint32_t words, int to_scales) {
    return {*at_shared<uint4>(words), *at_shared<uint2>(words + to_scales)};
  }

  static __device__ __forceinline__ void decode(Fragment& a, const Share& share, int step) {
    constexpr uint32_t kCodes = 0x81C081C0, kGaps = 0x001B001B, kGather = 1 << 3 | 1 << 8 | 1 << 14;
    const uint32_t word = step == 0   ? share.words.x
                          : step == 1 ? share.words.y
                          : step == 2 ? share.words.z
                                      : share.words.w;
    const uint32_t scales = rotate_right(step < 2 ? share.scales.x : share.scales.y, step % 2 * 24);
    uint32_t factors;
    asm("lop3.b32 %0, %1, 0x0FF00FF0, 0x70007000, 0xEA;" : "=r"(factors) : "r"(scales));  // and, then or
    const uint32_t turned = rotate_right(word, 26);
    a[0] = multiply_pair(word & kCodes, __low2bfloat162(as_pair(factors)));
    a[1] = multiply_pair(word << 3 & kCodes, __high2bfloat162(as_pair(factors)));
    a[2] = multiply_pair(turned & kCodes, __low2bfloat162(as_pair(factors)));
    a[3] = multiply_pair((turned & kGaps) * kGather & kCodes, __high2bfloat162(as_pair(factors)));
  }

 private:
  static __device__ __forceinline__ uint32_t rotate_right(uint32_t word, int bits) {
    return bits == 0 ? word : __funnelshift_r(word, word, bits);
  }
};

// Calls `body` with the codec of `packing`.
template <typename Body>
__device__ __forceinline__ void with_codec(Packing packing, Body body) {
  switch (packing) {
    case Packing::bf16: return body(Codec<Packing::bf16>{});
    case Packing::fp8: return body(Codec<Packing::fp8>{});
    case Packing::fp8_block: return body(Codec<Packing::fp8_block>{});
    case Packing::nvfp4: return body(Codec<Packing::nvfp4>{});
    case Packing::int4: return body(integers::Int4{});
    case Packing::affine4: return body(integers::Affine4{});
    case Packing::table4: return body(integers::Table4{});
    case Packing::int6: return body(integers::SixBits<false>{});
    case Packing::affine6: return body(integers::SixBits<true>{});
    default: return body(integers::Int8{});
  }
}

}  // namespace sluice::cuda
