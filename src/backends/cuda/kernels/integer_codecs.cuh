#pragma once

#include "backends/cuda/kernels/codec.cuh"

// The codecs of the coded formats.
//
// A byte u, read as a bf16, is u * 2^-133, since subnormals and the first normal numbers are evenly spaced. So a mask
// and one multiply-add, by the group's scale and offset, make two weights. Where the code of zero is a power of two the
// offset is exact; any other is rounded to bf16.
namespace sluice::cuda::integers {

constexpr float kRowScale = 0x1p14F;  // leaves room for scales up to 2^9
constexpr float kScaleGain = 0x1p119F;

// A group's scales and offsets, each for the first row and the second.
struct Terms {
  uint32_t scales, offsets;

  template <int kZero>
  static __device__ __forceinline__ Terms around(uint32_t scales) {
    return {scales, multiply_pair(scales, as_pair(0x00010001U * (0x8000U | kZero)))};
  }

  __device__ __forceinline__ uint32_t apply(uint32_t codes, int row) const {
    const auto own = [&](uint32_t pair) {
      return row == 0 ? __low2bfloat162(as_pair(pair)) : __high2bfloat162(as_pair(pair));
    };
    const __nv_bfloat162 weights = __hfma2(as_pair(codes), own(scales), own(offsets));
    return reinterpret_cast<const uint32_t&>(weights);
  }
};

__device__ __forceinline__ uint32_t word_of(const uint4& words, int index) {
  return index == 0 ? words.x : index == 1 ? words.y : index == 2 ? words.z : words.w;
}

// Nibble i of each half belongs to register i. The second row's are not shifted down, so its scale is a sixteenth.
__device__ __forceinline__ void decode_nibbles(Fragment& a, uint32_t word, const Terms& terms) {
#pragma unroll
  for (int i = 0; i < 4; ++i) a[i] = terms.apply((i < 2 ? word : word >> 8) & 0x000F000FU << i % 2 * 4, i % 2);
}

// A word holds one row's codes of a step: the even bytes are its first register.
template <int kBits>
__device__ __forceinline__ void decode_bytes(Fragment& a, int row, uint32_t word, const Terms& terms) {
  constexpr uint32_t kMask = 0x00010001U * ((1U << kBits) - 1);
  a[row] = terms.apply(word & kMask, row);
  a[row + 2] = terms.apply(kBits == 8 ? __byte_perm(word, 0, 0x4341) : word >> 8 & kMask, row);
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

  // Of half `half` of this lane's register `index`.
  __device__ int code(int index, int half) const {
    return codes == nullptr ? 0 : codes[8 * (index / 2) + 2 * (lane_index() % 4) + half];
  }

  // The word that decode_bytes reads, given what each code becomes.
  template <typename Recode>
  __device__ uint32_t bytes(Recode recode) const {
    uint32_t word = 0;
    for (int i = 0; i < 4; ++i) word |= static_cast<uint32_t>(recode(code(2 * (i % 2), i / 2))) << 8 * i;
    return word;
  }

  // The weight of code 0. It takes up the rounding of the scale at the middle code, where most weights are.
  __device__ float lowest() const { return scale * (middle - zero_point) - offset - from_bf16(narrow(scale)) * middle; }
};

__device__ inline Terms terms_of(const RowPair& rows, int step, bool nibbles = false) {
  const Group first(rows, step, 0), second(rows, step, 1);
  return {pack_bf16(first.scale * kScaleGain, second.scale * (nibbles ? kScaleGain / 16 : kScaleGain)),
          pack_bf16(first.lowest() / kRowScale, second.lowest() / kRowScale)};
}

__device__ inline uint4 four_scales(const RowPair& rows) {
  return {terms_of(rows, 0).scales, terms_of(rows, 1).scales, terms_of(rows, 2).scales, terms_of(rows, 3).scales};
}

// Where this lane's pair of rows keeps its scales.
template <typename T>
__device__ void store_scales(std::byte* tile, Packing packing, const T& scales, int index = 0) {
  if (lane_index() % 4 == 0)
    reinterpret_cast<T*>(tile + 16 * lane_index() + distance_to_scales(packing))[index] = scales;
}

template <typename Recode>
__device__ void store_nibbles(std::byte* tile, const RowPair& rows, Recode recode) {
#pragma unroll 1
  for (int step = 0; step < 4; ++step) {
    const Group groups[2] = {{rows, step, 0}, {rows, step, 1}};
    uint32_t word = 0;
    for (int i = 0; i < 8; ++i)
      word |= static_cast<uint32_t>(recode(groups[i % 2], groups[i % 2].code(i % 4, i / 4))) << 4 * i;
    reinterpret_cast<uint32_t*>(tile)[lane_index() * 4 + step] = word;
  }
}

template <Packing kOwn>
struct Base {
  static constexpr Packing kPacking = kOwn;
  static constexpr float kRowScale = integers::kRowScale;
};

// A row has a zero point above the low 12 bits of its scale. Those hold no sign and no zero, which go into the codes.
struct Int4 : Base<Packing::int4> {
  static constexpr float kRowScale = 0x1p10F;  // for scales from 2^-22 to 2^5

  static __device__ void encode(std::byte* tile, const RowPair& rows) {
    const auto recode = [](const Group& group, int code) {
      return fabsf(group.scale) < 0x1p-22F ? 0 : group.scale < 0 ? 15 - code : code;
    };
    store_nibbles(tile, rows, recode);
    uint32_t scales = 0;
    for (int row = 0; row < 2; ++row) {
      const Group group(rows, 0, row);
      const uint32_t scale = min(uint32_t{narrow(fabsf(group.scale) * (row == 0 ? 0x1p123F : 0x1p119F))}, 0x7F7FU);
      scales |= (static_cast<uint32_t>(recode(group, group.zero_point)) << 12 | (scale < 0x7000 ? 0 : scale & 0xFFF))
                << 16 * row;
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
    constexpr uint32_t kMinusOneAndSixteen = 0xC180BF80;
    const uint32_t scales = (share.scales & 0x0FFF0FFF) | 0x70007000;
    const uint32_t zeros = multiply_pair(share.scales >> 12 & 0x000F000F, as_pair(scales));
    decode_nibbles(a, word_of(share.words, step), {scales, multiply_pair(zeros, as_pair(kMinusOneAndSixteen))});
  }
};

struct Affine4 : Base<Packing::affine4> {
  static __device__ void encode(std::byte* tile, const RowPair& rows) {
    store_nibbles(tile, rows, [](const Group&, int code) { return code; });
    for (int i = 0; i < 2; ++i) store_scales(tile, kPacking, terms_of(rows, 2 * i, /*nibbles=*/true), i);
  }

  struct Share {
    uint4 words, terms;
  };

  static __device__ __forceinline__ Share load(uint32_t words, int to_scales) {
    return {*at_shared<uint4>(words), *at_shared<uint4>(words + to_scales)};
  }

  static __device__ __forceinline__ void decode(Fragment& a, const Share& share, int step) {
    decode_nibbles(a, word_of(share.words, step),
                   {word_of(share.terms, step / 2 * 2), word_of(share.terms, step / 2 * 2 + 1)});
  }
};

// Codes choose among 16 levels, which follow the scales as bytes. Nibbles 0 to 3 of a word are its first row's.
struct Table4 : Base<Packing::table4> {
  static constexpr int kTableAt = tile_bytes(kPacking) - 16;

  static __device__ void encode(std::byte* tile, const RowPair& rows) {
#pragma unroll 1
    for (int step = 0; step < 4; ++step) {
      uint32_t word = 0;
      for (int row = 0; row < 2; ++row) {
        const Group group(rows, step, row);
        for (int i = 0; i < 4; ++i) word |= static_cast<uint32_t>(group.code(2 * (i % 2), i / 2)) << (16 * row + 4 * i);
      }
      reinterpret_cast<uint32_t*>(tile)[lane_index() * 4 + step] = word;
    }
    store_scales(tile, kPacking, four_scales(rows));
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
      decode_bytes<8>(a, row, bytes, Terms::around<128>(word_of(share.scales, step)));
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
template <bool kAffine>
struct SixBits : Base<kAffine ? Packing::affine6 : Packing::int6> {
  static __device__ void encode(std::byte* tile, const RowPair& rows) {
    uint32_t words[6];
    for (int part = 0; part < 2; ++part) {
      const auto bytes = [&](int i) {
        const Group group(rows, 2 * part + i / 2, i % 2);
        return group.bytes([&](int code) { return kAffine ? code : code - group.zero_point + 32; });
      };
      const uint32_t last = bytes(3);
      for (int i = 0; i < 3; ++i) words[3 * part + i] = bytes(i) | (last >> 2 * i & 0x03030303) << 6;
    }
    reinterpret_cast<uint4*>(tile)[lane_index()] = {words[0], words[1], words[2], words[3]};
    reinterpret_cast<uint2*>(tile + 512)[lane_index()] = {words[4], words[5]};
    if constexpr (kAffine) {
      for (int step = 0; step < 4; ++step) store_scales(tile, Packing::affine6, terms_of(rows, step), step);
    } else {
      store_scales(tile, Packing::int6, four_scales(rows));
    }
  }

  struct Share {
    uint4 first;
    uint2 rest;
    std::conditional_t<kAffine, uint32_t, uint4> scales;  // or their address, since they are too many to load ahead
  };

  static __device__ __forceinline__ Share load(uint32_t words, int to_scales) {
    Share share{*at_shared<uint4>(words), *at_shared<uint2>(words + 512 - 8 * lane_index())};
    if constexpr (kAffine) {
      share.scales = words + to_scales;
    } else {
      share.scales = *at_shared<uint4>(words + to_scales);
    }
    return share;
  }

  static __device__ __forceinline__ void decode(Fragment& a, const Share& share, int step) {
    Terms terms;
    if constexpr (kAffine) {
      const uint2 pair = *at_shared<uint2>(share.scales + 8 * step);
      terms = {pair.x, pair.y};
    } else {
      terms = Terms::around<32>(word_of(share.scales, step));
    }
    const uint3 w = step < 2 ? uint3{share.first.x, share.first.y, share.first.z}
                             : uint3{share.first.w, share.rest.x, share.rest.y};
    const uint32_t last = (w.x >> 6 & 0x03030303) | (w.y >> 4 & 0x0C0C0C0C) | (w.z >> 2 & 0x30303030);
    decode_bytes<6>(a, 0, step % 2 == 0 ? w.x : w.z, terms);
    decode_bytes<6>(a, 1, step % 2 == 0 ? w.y : last, terms);
  }
};

struct Int8 : Base<Packing::int8> {
  static __device__ void encode(std::byte* tile, const RowPair& rows) {
#pragma unroll 1
    for (int i = 0; i < 8; ++i) {
      const Group group(rows, i / 2, i % 2);
      reinterpret_cast<uint32_t*>(tile)[(i / 4 * 32 + lane_index()) * 4 + i % 4] =
          group.bytes([&](int code) { return level(group.levels, code) - group.zero_point + 128; });
    }
    store_scales(tile, kPacking, uint2{terms_of(rows, 0).scales, terms_of(rows, 2).scales});
  }

  struct Share {
    uint4 words[2];
    uint2 scales;
  };

  static __device__ __forceinline__ Share load(uint32_t words, int to_scales) {
    return {{*at_shared<uint4>(words), *at_shared<uint4>(words + 512)}, *at_shared<uint2>(words + to_scales)};
  }

  static __device__ __forceinline__ void decode(Fragment& a, const Share& share, int step) {
    const Terms terms = Terms::around<128>(step < 2 ? share.scales.x : share.scales.y);
#pragma unroll
    for (int row = 0; row < 2; ++row)
      decode_bytes<8>(a, row, word_of(share.words[step / 2], step % 2 * 2 + row), terms);
  }
};

}  // namespace sluice::cuda::integers
