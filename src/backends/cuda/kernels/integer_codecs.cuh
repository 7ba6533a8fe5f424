#pragma once

#include "backends/cuda/kernels/codec.cuh"

// The codecs of the coded formats.
//
// A byte u, read as a bf16, is u * 2^-133, since subnormals and the first normal numbers are evenly spaced. One exact
// multiply-add therefore gives (u - centre) * 2^-32, and a second one applies the group's scale and offset. Codes are
// centred so that an offset is small, and rounding it costs no more than rounding the weight.
namespace sluice::cuda::integers {

constexpr float kRowScale = 0x1p7F;
constexpr float kScaleGain = 0x1p32F / kRowScale;

// The bf16 pair of 2^exponent.
constexpr uint32_t power_of_two(int exponent) { return 0x00800080U * (127 + exponent); }

__device__ __forceinline__ uint32_t multiply_add(uint32_t pair, __nv_bfloat162 factors, __nv_bfloat162 addends) {
  const __nv_bfloat162 result = __hfma2(as_pair(pair), factors, addends);
  return reinterpret_cast<const uint32_t&>(result);
}

// The value for the first or the second row of a pair, twice.
__device__ __forceinline__ __nv_bfloat162 of_row(uint32_t pair, int row) {
  return row == 0 ? __low2bfloat162(as_pair(pair)) : __high2bfloat162(as_pair(pair));
}

template <int kBits>
__device__ __forceinline__ __nv_bfloat162 minus_centre() {
  return as_pair(0x80008000U | power_of_two(kBits - 1 - 32));
}

__device__ __forceinline__ uint32_t word_of(const uint4& words, int index) {
  return index == 0 ? words.x : index == 1 ? words.y : index == 2 ? words.z : words.w;
}

// Nibble i of each half belongs to register i. The odd ones stay where they are, 16 times too large.
__device__ __forceinline__ uint32_t centred_nibbles(uint32_t word, int index, __nv_bfloat162 minus_zero) {
  const uint32_t codes = (index < 2 ? word : word >> 8) & (index % 2 == 0 ? 0x000F000FU : 0x00F000F0U);
  return multiply_add(codes, as_pair(power_of_two(index % 2 == 0 ? 101 : 97)), minus_zero);
}

// A word holds one row's codes of a step: the even bytes are its first register.
template <int kBits>
__device__ __forceinline__ uint32_t centred_bytes(uint32_t word, int which) {
  constexpr uint32_t kMask = 0x00010001U * ((1U << kBits) - 1);
  const uint32_t codes = which == 0 ? word & kMask : kBits == 8 ? __byte_perm(word, 0, 0x4341) : word >> 8 & kMask;
  return multiply_add(codes, as_pair(power_of_two(101)), minus_centre<kBits>());
}

// Such a word, given code(index, half).
template <typename Code>
__device__ uint32_t word_of_bytes(int row, Code code) {
  return code(row, 0) | code(row + 2, 0) << 8 | code(row, 1) << 16 | code(row + 2, 1) << 24;
}

// 16 columns of a row, as weight = scale * (level - zero_point) - offset. All are 0 past the matrix's end.
struct Group {
  const uint8_t* codes = nullptr;
  Levels levels = Levels::linear;
  int middle = 0;  // of the format's codes
  int zero_point = 0;
  float scale = 0, offset = 0;

  __device__ Group(const RowPair& rows, int step, int row) {
    if (rows.source[row] == nullptr) return;
    const Coding coding = coding_of(rows.source[row]->format);
    const Chunk& chunk = rows.chunk(step, row);
    codes = chunk.codes + step % 2 * 16;
    levels = coding.levels;
    middle = 1 << (coding.bits - 1);
    zero_point = chunk.zero_point;
    scale = chunk.scale * chunk.group_scales[step % 2];
    offset = chunk.offset * chunk.group_offsets[step % 2];
  }

  __device__ int code(int index, int half) const {
    return codes == nullptr ? 0 : codes[8 * (index / 2) + 2 * (lane_index() % 4) + half];
  }

  // A 12-bit scale has no sign and no zero, so those go into the codes: a negative scale mirrors them.
  __device__ bool vanishes() const { return fabsf(scale) < 0x1p-24F; }

  __device__ uint32_t centred_code(int index, int half, int centre) const {
    const int distance = code(index, half) - middle;
    return centre + (vanishes() ? 0 : scale < 0 ? -1 - distance : distance);
  }

  // What a centred code of zero stands for.
  __device__ float centre_value() const { return scale * (middle - zero_point - (scale < 0 ? 1 : 0)) - offset; }
};

__device__ inline void store_centred_nibbles(std::byte* tile, const RowPair& rows) {
  for (int step = 0; step < 4; ++step) {
    uint32_t word = 0;
    for (int i = 0; i < 8; ++i) word |= Group(rows, step, i % 2).centred_code(i % 4, i / 4, 8) << 4 * i;
    reinterpret_cast<uint32_t*>(tile)[lane_index() * 4 + step] = word;
  }
}

// A field is the low 12 bits of a bf16, so it spans 32 binades: magnitudes from 2^-24 to 2^8.
constexpr uint32_t kScaleTop = 0x40004000, kOffsetTop = 0x30003000, kFields = 0x0FFF0FFF;

__device__ inline uint32_t scale_field(float scale) {
  return min(max(uint32_t{narrow(fabsf(scale) * kScaleGain)}, 0x4000U), 0x4FFFU) & 0xFFFU;
}

// Its last bit is also its sign.
__device__ inline uint32_t offset_field(float offset) {
  const uint32_t sign = offset < 0 ? 1 : 0;
  const uint32_t even = (__float_as_uint(fabsf(offset) / kRowScale) + ((1 - sign) << 16)) >> 17 << 1;
  return (min(max(even, 0x3000U), 0x3FFEU) | sign) & 0xFFFU;
}

// The scales and offsets of two groups of both rows. The last field lies in the spare nibbles of the other three.
struct AffinePairs {
  uint32_t words[3];

  static __device__ AffinePairs of(const RowPair& rows, int first_step, int second_step) {
    AffinePairs pairs{};
    for (int row = 0; row < 2; ++row) {
      const Group first(rows, first_step, row), second(rows, second_step, row);
      const uint32_t fields[3] = {scale_field(first.scale), scale_field(second.scale),
                                  offset_field(first.centre_value())};
      const uint32_t last = offset_field(second.centre_value());
      for (int i = 0; i < 3; ++i) pairs.words[i] |= (fields[i] | (last >> 4 * i & 15) << 12) << 16 * row;
    }
    return pairs;
  }

  __device__ __forceinline__ uint32_t apply(uint32_t centred, int group, int row) const {
    const uint32_t field =
        group == 0 ? words[2] & kFields
                   : (words[0] >> 12 & 0x000F000F) | (words[1] >> 8 & 0x00F000F0) | (words[2] >> 4 & 0x0F000F00);
    const uint32_t offsets = field | kOffsetTop | (field << 15 & 0x80008000);
    return multiply_add(centred, of_row((words[group] & kFields) | kScaleTop, row), of_row(offsets, row));
  }
};

__device__ inline uint32_t plain_scales(const RowPair& rows, int step) {
  return pack_bf16(Group(rows, step, 0).scale * kScaleGain, Group(rows, step, 1).scale * kScaleGain);
}

// Where this lane's pair of rows keeps its scales.
template <typename T>
__device__ void store_scales(std::byte* tile, Packing packing, const T& scales) {
  if (lane_index() % 4 == 0) *reinterpret_cast<T*>(tile + 16 * lane_index() + distance_to_scales(packing)) = scales;
}

template <Packing kOwn>
struct Base {
  static constexpr Packing kPacking = kOwn;
  static constexpr float kRowScale = integers::kRowScale;
};

// A row has a 12-bit scale and, above it, a zero point.
struct Int4 : Base<Packing::int4> {
  static __device__ void encode(std::byte* tile, const RowPair& rows) {
    store_centred_nibbles(tile, rows);
    uint32_t scales = 0;
    for (int row = 0; row < 2; ++row) {
      const Group group(rows, 0, row);
      const uint32_t zero = group.vanishes() ? 8 : group.scale < 0 ? 15 - group.zero_point : group.zero_point;
      scales |= (zero << 12 | scale_field(group.scale)) << 16 * row;
    }
    store_scales(tile, kPacking, scales);
  }

  struct Share {
    uint4 words;
    uint32_t scales;
  };

  static __device__ __forceinline__ Share load(uint32_t words, int to_scales) {
    return {*at_shared<uint4>(words), *at_shared<uint32_t>(words + to_scales)};
  }

  static __device__ __forceinline__ void decode(Fragment& a, const Share& share, int step) {
    const uint32_t minus_zeros =
        multiply_pair(share.scales >> 12 & 0x000F000F, as_pair(0x80008000U | power_of_two(101)));
#pragma unroll
    for (int i = 0; i < 4; ++i) {
      a[i] = multiply_pair(centred_nibbles(word_of(share.words, step), i, of_row(minus_zeros, i % 2)),
                           of_row((share.scales & kFields) | kScaleTop, i % 2));
    }
  }
};

struct Affine4 : Base<Packing::affine4> {
  static __device__ void encode(std::byte* tile, const RowPair& rows) {
    store_centred_nibbles(tile, rows);
    store_scales(tile, kPacking, AffinePairs::of(rows, 0, 2));
  }

  struct Share {
    uint4 words;
    AffinePairs pairs;
  };

  static __device__ __forceinline__ Share load(uint32_t words, int to_scales) {
    return {*at_shared<uint4>(words), *at_shared<AffinePairs>(words + to_scales)};
  }

  static __device__ __forceinline__ void decode(Fragment& a, const Share& share, int step) {
#pragma unroll
    for (int i = 0; i < 4; ++i) {
      a[i] = share.pairs.apply(centred_nibbles(word_of(share.words, step), i, minus_centre<4>()), step / 2, i % 2);
    }
  }
};

// Codes choose among 16 levels, which follow the scales as bytes. Nibbles 0 to 3 of a word are its first row's.
struct Table4 : Base<Packing::table4> {
  static constexpr int kTableAt = 640;

  static __device__ void encode(std::byte* tile, const RowPair& rows) {
    uint32_t scales[4];
    for (int step = 0; step < 4; ++step) {
      uint32_t word = 0;
      for (int row = 0; row < 2; ++row) {
        const Group group(rows, step, row);
        for (int i = 0; i < 4; ++i) word |= group.code(2 * (i % 2), i / 2) << (16 * row + 4 * i);
      }
      reinterpret_cast<uint32_t*>(tile)[lane_index() * 4 + step] = word;
      scales[step] = plain_scales(rows, step);
    }
    store_scales(tile, kPacking, uint4{scales[0], scales[1], scales[2], scales[3]});
    if (lane_index() != 0) return;
    const Group first(rows, 0, 0);
    for (int code = 0; code < 16; ++code) {
      tile[kTableAt + code] = static_cast<std::byte>(level(first.levels, code) - first.zero_point + 128);
    }
  }

  struct Share {
    uint4 words, scales, table;
  };

  static __device__ __forceinline__ Share load(uint32_t words, int to_scales) {
    return {*at_shared<uint4>(words), *at_shared<uint4>(words + to_scales),
            *at_shared<uint4>(words - 16 * lane_index() + kTableAt)};
  }

  static __device__ __forceinline__ void decode(Fragment& a, const Share& share, int step) {
    const uint32_t word = word_of(share.words, step);
    const uint32_t places = word & 0x77777777, halves = (word >> 1 & 0x44444444) | 0x32103210;
#pragma unroll
    for (int row = 0; row < 2; ++row) {
      const uint32_t bytes = choose(choose(share.table.x, share.table.y, places >> 16 * row),
                                    choose(share.table.z, share.table.w, places >> 16 * row), halves >> 16 * row);
#pragma unroll
      for (int i = 0; i < 2; ++i) {
        a[row + 2 * i] = multiply_pair(centred_bytes<8>(bytes, i), of_row(word_of(share.scales, step), row));
      }
    }
  }

 private:
  // __byte_perm, without its masking of the selector.
  static __device__ __forceinline__ uint32_t choose(uint32_t low, uint32_t high, uint32_t selector) {
    uint32_t bytes;
    asm("prmt.b32 %0, %1, %2, %3;" : "=r"(bytes) : "r"(low), "r"(high), "r"(selector));
    return bytes;
  }
};

// Two steps are four words of six-bit bytes, the last of which lies in the spare bits of the other three.
struct Affine6 : Base<Packing::affine6> {
  struct alignas(8) Scales {
    AffinePairs halves[2];
  };

  static __device__ void encode(std::byte* tile, const RowPair& rows) {
    uint32_t words[6];
    for (int part = 0; part < 2; ++part) {
      const auto bytes = [&](int i) {
        const Group group(rows, 2 * part + i / 2, i % 2);
        return word_of_bytes(i % 2, [&](int index, int half) { return group.centred_code(index, half, 32); });
      };
      const uint32_t last = bytes(3);
      for (int i = 0; i < 3; ++i) words[3 * part + i] = bytes(i) | (last >> 2 * i & 0x03030303) << 6;
    }
    reinterpret_cast<uint4*>(tile)[lane_index()] = {words[0], words[1], words[2], words[3]};
    reinterpret_cast<uint2*>(tile + 512)[lane_index()] = {words[4], words[5]};
    store_scales(tile, kPacking, Scales{{AffinePairs::of(rows, 0, 1), AffinePairs::of(rows, 2, 3)}});
  }

  struct Share {
    uint4 first;
    uint2 rest;
    Scales scales;
  };

  static __device__ __forceinline__ Share load(uint32_t words, int to_scales) {
    return {*at_shared<uint4>(words), *at_shared<uint2>(words + 512 - 8 * lane_index()),
            *at_shared<Scales>(words + to_scales)};
  }

  static __device__ __forceinline__ void decode(Fragment& a, const Share& share, int step) {
    const uint3 w = step < 2 ? uint3{share.first.x, share.first.y, share.first.z}
                             : uint3{share.first.w, share.rest.x, share.rest.y};
    const uint4 words{w.x, w.y, w.z, (w.x >> 6 & 0x03030303) | (w.y >> 4 & 0x0C0C0C0C) | (w.z >> 2 & 0x30303030)};
#pragma unroll
    for (int i = 0; i < 4; ++i) {
      const uint32_t centred = centred_bytes<6>(word_of(words, step % 2 * 2 + i % 2), i / 2);
      a[i] = share.scales.halves[step / 2].apply(centred, step % 2, i % 2);
    }
  }
};

struct Int8 : Base<Packing::int8> {
  static __device__ void encode(std::byte* tile, const RowPair& rows) {
    for (int i = 0; i < 8; ++i) {
      const Group group(rows, i / 2, i % 2);
      reinterpret_cast<uint32_t*>(tile)[(i / 4 * 32 + lane_index()) * 4 + i % 4] =
          word_of_bytes(i % 2, [&](int index, int half) -> uint32_t {
            return level(group.levels, group.code(index, half)) - group.zero_point + 128;
          });
    }
    store_scales(tile, kPacking, uint2{plain_scales(rows, 0), plain_scales(rows, 2)});
  }

  struct Share {
    uint4 words[2];
    uint2 scales;
  };

  static __device__ __forceinline__ Share load(uint32_t words, int to_scales) {
    return {{*at_shared<uint4>(words), *at_shared<uint4>(words + 512)}, *at_shared<uint2>(words + to_scales)};
  }

  static __device__ __forceinline__ void decode(Fragment& a, const Share& share, int step) {
#pragma unroll
    for (int i = 0; i < 4; ++i) {
      a[i] = multiply_pair(centred_bytes<8>(word_of(share.words[step / 2], step % 2 * 2 + i % 2), i / 2),
                           of_row(step < 2 ? share.scales.x : share.scales.y, i % 2));
    }
  }
};

}  // namespace sluice::cuda::integers
