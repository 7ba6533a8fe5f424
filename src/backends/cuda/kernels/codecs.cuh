#pragma once

#include "backends/cuda/kernels/packing.h"
#include "backends/cuda/kernels/tensor_core.cuh"

// Each packing, written and read. Both directions work on one lane's share of one tile.
//
// A narrow float becomes a bf16 by moving its sign to bit 15 and its other bits to the bottom of the exponent, which
// keeps subnormals right. One multiplication then corrects the bias and applies the group's scale.
namespace sluice::cuda {

// Two neighbouring rows of a source, which a lane packs.
struct RowPair {
  const MatrixView* source[2];  // null past the matrix's end
  int row[2];
  int first_col;

  // Where half `half` of register `index` of the fragment for `step` comes from.
  __device__ int col(int step, int index, int half) const {
    return first_col + 16 * step + 8 * (index / 2) + 2 * (lane_index() % 4) + half;
  }

  __device__ uint32_t code(int step, int index, int half) const {
    return source[index % 2] ? source[index % 2]->code(row[index % 2], col(step, index, half)) : 0;
  }

  __device__ float group_scale(int step, int which) const {
    return source[which] ? source[which]->group_scale(row[which], first_col + 16 * step) : 0;
  }
};

__device__ __forceinline__ uint32_t multiply_pair(uint32_t pair, __nv_bfloat162 factors) {
  const __nv_bfloat162 product = __hmul2(reinterpret_cast<const __nv_bfloat162&>(pair), factors);
  return reinterpret_cast<const uint32_t&>(product);
}

__device__ __forceinline__ __nv_bfloat162 as_pair(uint32_t bits) {
  return reinterpret_cast<const __nv_bfloat162&>(bits);
}

template <Packing kPacking>
struct Codec;

template <>
struct Codec<Packing::bf16> {
  static constexpr float kRowScale = 1;

  // Takes any format: codes times their group scales are exact in bf16, except for f16, f32 and block scales.
  static __device__ void encode(std::byte* tile, const RowPair& rows) {
    for (int step = 0; step < 4; ++step) {
      for (int index = 0; index < 4; ++index) {
        const MatrixView* source = rows.source[index % 2];
        const auto value = [&](int half) {
          if (source == nullptr) return 0.0F;
          return source->code_value(rows.row[index % 2], rows.col(step, index, half)) *
                 rows.group_scale(step, index % 2);
        };
        reinterpret_cast<uint32_t*>(tile)[(32 * step + lane_index()) * 4 + index] = pack_bf16(value(0), value(1));
      }
    }
  }

  using Share = const uint4*;  // too large to load ahead

  static __device__ __forceinline__ Share load(const std::byte* tile) {
    return reinterpret_cast<const uint4*>(tile) + lane_index();
  }

  static __device__ __forceinline__ void decode(Fragment& a, Share share, int step) {
    const uint4 pairs = share[32 * step];
    a[0] = pairs.x, a[1] = pairs.y, a[2] = pairs.z, a[3] = pairs.w;
  }

  // The pair at an even `col` of a strip's `row`.
  static __device__ __forceinline__ uint32_t pair_at(const std::byte* strip, int row, int col) {
    const int lane = row / 2 * 4 + col % 8 / 2;
    return reinterpret_cast<const uint32_t*>(strip)[(col / 16 * 32 + lane) * 4 + col / 8 % 2 * 2 + row % 2];
  }
};

// A word holds a pair of each row: the first row's in its odd bytes.
template <bool kBlockScaled>
struct Fp8Codec {
  static constexpr float kRowScale = kBlockScaled ? 0x1p8F : 1;  // leaves room for block scales up to 2^15

  static __device__ void encode(std::byte* tile, const RowPair& rows) {
    for (int step = 0; step < 4; ++step) {
      for (int index = 0; index < 4; index += 2) {
        reinterpret_cast<uint32_t*>(tile)[(step / 2 * 32 + lane_index()) * 4 + step % 2 * 2 + index / 2] =
            rows.code(step, index + 1, 0) | rows.code(step, index, 0) << 8 | rows.code(step, index + 1, 1) << 16 |
            rows.code(step, index, 1) << 24;
      }
    }
    if (kBlockScaled && lane_index() < 4) {
      const uint32_t factors = pack_bf16(rows.group_scale(0, 0) * 0x1p112F, rows.group_scale(0, 1) * 0x1p112F);
      reinterpret_cast<uint32_t*>(tile + 1024)[lane_index()] = factors;
    }
  }

  struct Share {
    uint4 words[2];
    uint32_t factors;
  };

  static __device__ __forceinline__ Share load(const std::byte* tile) {
    constexpr uint32_t kTwoTo120 = 0x7B807B80;
    const uint4* words = reinterpret_cast<const uint4*>(tile) + lane_index();
    return {{words[0], words[32]}, kBlockScaled ? *reinterpret_cast<const uint32_t*>(tile + 1024) : kTwoTo120};
  }

  static __device__ __forceinline__ void decode(Fragment& a, const Share& share, int step) {
    constexpr uint32_t kSigns = 0x80008000, kMagnitudes = 0x07F007F0;
    const __nv_bfloat162 factors = as_pair(share.factors);
    const uint4 words = share.words[step / 2];
#pragma unroll
    for (int i = 0; i < 2; ++i) {
      const uint32_t word = step % 2 == 0 ? (i == 0 ? words.x : words.y) : (i == 0 ? words.z : words.w);
      a[2 * i] = multiply_pair((word & kSigns) | (word >> 4 & kMagnitudes), __low2bfloat162(factors));
      a[2 * i + 1] = multiply_pair((word << 8 & kSigns) | (word << 4 & kMagnitudes), __high2bfloat162(factors));
    }
  }
};

template <>
struct Codec<Packing::fp8> : Fp8Codec<false> {};

template <>
struct Codec<Packing::fp8_block> : Fp8Codec<true> {};

// Each half of a word holds four codes, placed so that few shifts bring them to bits 15 and 8..6. A scale is stored as
// bits 11..4 of the bf16 for scale * 2^119, which holds even E4M3's subnormals as normal numbers.
template <>
struct Codec<Packing::nvfp4> {
  static constexpr float kRowScale = 0x1p7F;

  static __device__ void encode(std::byte* tile, const RowPair& rows) {
    constexpr int kSignBit[4] = {15, 9, 14, 10}, kMagnitudeBit[4] = {6, 0, 11, 3};
    for (int step = 0; step < 4; ++step) {
      uint32_t word = 0;
#pragma unroll
      for (int index = 0; index < 4; ++index) {
        // A stored scale has no sign and no zero, so those go into the codes.
        const float scale = rows.group_scale(step, index % 2);
        for (int half = 0; half < 2; ++half) {
          const uint32_t code = scale == 0 ? 0 : rows.code(step, index, half) ^ (scale < 0 ? 8 : 0);
          word |= (code >> 3 << kSignBit[index] | (code & 7) << kMagnitudeBit[index]) << 16 * half;
        }
        if (index < 2 && lane_index() % 4 == step) {
          tile[512 + lane_index() / 4 * 8 + step / 2 * 4 + index * 2 + step % 2] =
              static_cast<std::byte>(narrow(fabsf(scale) * 0x1p119F) >> 4);
        }
      }
      reinterpret_cast<uint32_t*>(tile)[lane_index() * 4 + step] = word;
    }
  }

  struct Share {
    uint4 words;
    uint2 scales;
  };

  static __device__ __forceinline__ Share load(const std::byte* tile) {
    return {reinterpret_cast<const uint4*>(tile)[lane_index()],
            reinterpret_cast<const uint2*>(tile + 512)[lane_index() / 4]};
  }

  static __device__ __forceinline__ void decode(Fragment& a, const Share& share, int step) {
    constexpr uint32_t kSigns = 0x80008000, kMagnitudes = 0x01C001C0;
    const uint4 words = share.words;
    const uint32_t word = step == 0 ? words.x : step == 1 ? words.y : step == 2 ? words.z : words.w;
    const uint32_t scales = step < 2 ? share.scales.x : share.scales.y;
    const __nv_bfloat162 factors = as_pair(((step % 2 == 0 ? scales << 4 : scales >> 4) & 0x0FF00FF0) | 0x70007000);
    a[0] = multiply_pair(word & (kSigns | kMagnitudes), __low2bfloat162(factors));
    a[1] = multiply_pair(word << 6 & (kSigns | kMagnitudes), __high2bfloat162(factors));
    a[2] = multiply_pair((word << 1 & kSigns) | (word >> 5 & kMagnitudes), __low2bfloat162(factors));
    a[3] = multiply_pair((word << 5 & kSigns) | (word << 3 & kMagnitudes), __high2bfloat162(factors));
  }
};

// Calls `body` with the codec of `packing`.
template <typename Body>
__device__ __forceinline__ void with_codec(Packing packing, Body body) {
  switch (packing) {
    case Packing::bf16: return body(Codec<Packing::bf16>{});
    case Packing::fp8: return body(Codec<Packing::fp8>{});
    case Packing::fp8_block: return body(Codec<Packing::fp8_block>{});
    default: return body(Codec<Packing::nvfp4>{});
  }
}

}  // namespace sluice::cuda
