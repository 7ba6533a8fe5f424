#pragma once

#include "tensor/codebooks.h"
#include "tensor/coding.h"

// The decoder of each coded format, for the host and for CUDA. Host code calls unpack_chunks instead of including this.
namespace sluice::unpack {

using Bytes = const uint8_t*;

SLUICE_PORTABLE float half_at(Bytes bytes) { return from_f16(load_unaligned<uint16_t>(bytes)); }

// Adds to each code, from bit `to` up, the `bits` bits that lie from bit `from` up in its byte. Eight go at once.
SLUICE_PORTABLE void take_bits(uint8_t* codes, int count, Bytes bytes, int from, int bits, int to = 0) {
  const uint64_t mask = 0x0101010101010101ULL * ((1U << bits) - 1);
  for (int i = 0; i < count; i += 8) {
    const uint64_t word = load_unaligned<uint64_t>(codes + i) | (load_unaligned<uint64_t>(bytes + i) >> from & mask)
                                                                    << to;
    memcpy(codes + i, &word, sizeof word);
  }
}

// The same for the eight bits of one byte, one to a code.
SLUICE_PORTABLE void spread_bits(uint8_t* codes, uint32_t byte, int to) {
  const uint64_t picked = byte * 0x0101010101010101ULL & 0x8040201008040201ULL;
  const uint64_t ones = (picked + 0x7F7F7F7F7F7F7F7FULL) >> 7 & 0x0101010101010101ULL;
  const uint64_t word = load_unaligned<uint64_t>(codes) | ones << to;
  memcpy(codes, &word, sizeof word);
}

// Byte j holds columns j and j + 16.
SLUICE_PORTABLE void take_split_nibbles(Chunk& chunk, Bytes bytes) {
  take_bits(chunk.codes, 16, bytes, 0, 4);
  take_bits(chunk.codes + 16, 16, bytes, 4, 4);
}

SLUICE_PORTABLE void set_group_scales(Chunk& chunk, int first, int second) {
  chunk.group_scales[0] = static_cast<int8_t>(first);
  chunk.group_scales[1] = static_cast<int8_t>(second);
}

// Q4_0 to Q5_1 and IQ4_NL: a scale, perhaps a minimum, perhaps the fifth bits, then nibbles.
SLUICE_PORTABLE void small_block(Chunk& chunk, Bytes block, const Coding& coding) {
  chunk.scale = half_at(block);
  block += 2;
  if (coding.shift == Coding::Shift::offset) {
    chunk.offset = -half_at(block);
    block += 2;
  }
  if (coding.bits == 5) {
    for (int i = 0; i < 4; ++i) spread_bits(chunk.codes + 8 * i, *block++, 4);
  }
  take_split_nibbles(chunk, block);
}

SLUICE_PORTABLE void q2_k(Chunk& chunk, Bytes block, int i) {
  take_bits(chunk.codes, 32, block + 16 + i / 4 * 32, i % 4 * 2, 2);
  set_group_scales(chunk, block[2 * i] & 15, block[2 * i + 1] & 15);
  for (int half = 0; half < 2; ++half) chunk.group_offsets[half] = block[2 * i + half] >> 4;
  chunk.scale = half_at(block + 80);
  chunk.offset = half_at(block + 82);
}

SLUICE_PORTABLE void q3_k(Chunk& chunk, Bytes block, int i) {
  take_bits(chunk.codes, 32, block + 32 + i / 4 * 32, i % 4 * 2, 2);
  take_bits(chunk.codes, 32, block, i, 1, 2);
  const auto group = [&](int g) {
    return ((block[96 + g % 8] >> (g / 8 * 4) & 15) | (block[104 + g % 4] >> (g / 4 * 2) & 3) << 4) - 32;
  };
  set_group_scales(chunk, group(2 * i), group(2 * i + 1));
  chunk.scale = half_at(block + 108);
}

// The last four groups keep the top bits of their factors above those of the first four.
SLUICE_PORTABLE void q4_k_or_q5_k(Chunk& chunk, Bytes block, int i, int bits) {
  const auto factor = [&](int which) {
    const int early = block[4 + 4 * which + i % 4];
    return i < 4 ? early & 63 : (block[8 + i] >> (4 * which) & 15) | early >> 6 << 4;
  };
  chunk.scale = half_at(block);
  chunk.offset = half_at(block + 2);
  set_group_scales(chunk, factor(0), factor(0));
  chunk.group_offsets[0] = chunk.group_offsets[1] = static_cast<uint8_t>(factor(1));
  if (bits == 5) take_bits(chunk.codes, 32, block + 16, i, 1, 4);
  take_bits(chunk.codes, 32, block + (bits == 5 ? 48 : 16) + i / 2 * 32, i % 2 * 4, 4);
}

SLUICE_PORTABLE void q6_k(Chunk& chunk, Bytes block, int i) {
  take_bits(chunk.codes, 32, block + i / 4 * 64 + i % 2 * 32, i % 4 / 2 * 4, 4);
  take_bits(chunk.codes, 32, block + 128 + i / 4 * 32, i % 4 * 2, 2, 4);
  set_group_scales(chunk, block[192 + 2 * i], block[193 + 2 * i]);
  chunk.scale = half_at(block + 208);
}

SLUICE_PORTABLE void iq4_xs(Chunk& chunk, Bytes block, int i) {
  const int group = ((block[4 + i / 2] >> (i % 2 * 4) & 15) | (block[2 + i / 4] >> (i % 4 * 2) & 3) << 4) - 32;
  set_group_scales(chunk, group, group);
  chunk.scale = half_at(block);
  take_split_nibbles(chunk, block + 8 + 16 * i);
}

// Eight signs of which the last makes the number of negatives even.
SLUICE_PORTABLE uint32_t with_parity(uint32_t seven) {
  seven &= 127;
  return seven | (0x6996U >> ((seven ^ seven >> 4) & 15) & 1) << 7;
}

// IQ2 and IQ3: an index into a codebook of magnitudes for every eight or four columns, signs, and odd group scales.
template <WeightFormat kFormat>
SLUICE_PORTABLE void codebook_block(Chunk& chunk, Bytes block, int i) {
  constexpr int kEntry = codebook_of(kFormat).cols;
  Bytes indices = block + 2;
  uint32_t signs_and_scale = 0;
  int scales = 0;  // of the two groups, a nibble each
  if constexpr (kFormat == WeightFormat::iq2_xxs || kFormat == WeightFormat::iq3_xxs) {
    signs_and_scale = load_unaligned<uint32_t>(kEntry == 8 ? indices + 8 * i + 4 : indices + 64 + 4 * i);
    scales = static_cast<int>(signs_and_scale >> 28) * 0x11;
  } else if constexpr (kFormat == WeightFormat::iq3_s) {
    scales = (block[106 + i / 2] >> (i % 2 * 4) & 15) * 0x11;
  } else {
    scales = block[(kFormat == WeightFormat::iq2_xs ? 66 : 74) + i];
  }
  chunk.scale = half_at(block);
  set_group_scales(chunk, 2 * (scales & 15) + 1, 2 * (scales >> 4) + 1);

  for (int j = 0; j < kChunkCols / kEntry; ++j) {
    int index = indices[8 * i + j];
    if constexpr (kFormat == WeightFormat::iq2_xs) index = load_unaligned<uint16_t>(indices + 8 * i + 2 * j) & 511;
    if constexpr (kFormat == WeightFormat::iq2_s) index = indices[4 * i + j] | (block[66 + i] >> (2 * j) & 3) << 8;
    if constexpr (kFormat == WeightFormat::iq3_s) index |= (block[66 + i] >> j & 1) << 8;
    for (int k = 0; k < kEntry; ++k) chunk.codes[kEntry * j + k] = codebook<kFormat>()[kEntry * index + k] & 7;
  }
  for (int j = 0; j < 4; ++j) {
    const uint32_t signs = kFormat == WeightFormat::iq2_xs  ? with_parity(indices[8 * i + 2 * j + 1] >> 1)
                           : kFormat == WeightFormat::iq2_s ? block[34 + 4 * i + j]
                           : kFormat == WeightFormat::iq3_s ? block[74 + 4 * i + j]
                                                            : with_parity(signs_and_scale >> (7 * j));
    spread_bits(chunk.codes + 8 * j, signs, coding_of(kFormat).bits - 1);
  }
}

SLUICE_PORTABLE void integers(Chunk& chunk, const MatrixView& matrix, Bytes row_codes, int row, int col, int bits) {
  if (bits == 8) {
    memcpy(chunk.codes, row_codes + col, kChunkCols);
  } else {
    for (int i = 0; i < kChunkCols; i += 8) {
      uint64_t word = load_unaligned<uint32_t>(row_codes + (col + i) / 2);
      word = (word | word << 16) & 0x0000FFFF0000FFFFULL;
      word = (word | word << 8) & 0x00FF00FF00FF00FFULL;
      word = (word | word << 4) & 0x0F0F0F0F0F0F0F0FULL;
      memcpy(chunk.codes + i, &word, sizeof word);
    }
  }
  const int64_t group = int64_t{row} * ceil_div(matrix.cols, matrix.group_cols) + col / matrix.group_cols;
  chunk.scale = load_float(matrix.scale_dtype, matrix.scales, group);
  if (has_zero_points(matrix.format)) chunk.zero_point = static_cast<int>(matrix.zero_points[group]);
}

// Uniform codes under scales between 1 and 2 of either sign, so that the mean is zero whatever the levels are.
SLUICE_PORTABLE void synthetic(Chunk& chunk, const MatrixView& matrix, const Coding& coding, int row, int col) {
  const int64_t index = (int64_t{matrix.first_row + row} * matrix.cols + col) / kChunkCols;
  for (int i = 0; i < 4; ++i) {
    const uint64_t word = random_bits(matrix.seed, 4 * index + i);
    take_bits(chunk.codes + 8 * i, 8, reinterpret_cast<Bytes>(&word), 0, coding.bits);
  }
  const int span_cols = is_integer(matrix.format) ? matrix.group_cols : coding.span_cols;
  const uint64_t span = random_bits(~matrix.seed, int64_t{matrix.first_row + row} * matrix.cols + col / span_cols);
  const int middle = 1 << (coding.bits - 1);
  chunk.scale =
      (span & 8 ? -1.0F : 1.0F) * (matrix.format == WeightFormat::mxfp4 ? 1 + (span & 1) : 1 + (span & 7) / 8.0F);
  if (coding.shift == Coding::Shift::zero_point) chunk.zero_point = middle - static_cast<int>(span >> 4 & 1);
  if (coding.shift == Coding::Shift::offset) chunk.offset = chunk.scale * middle;
  if (coding.group_bits == 0) return;
  const uint64_t groups = random_bits(matrix.seed + 1, index);
  for (int half = 0; half < 2; ++half) {
    chunk.group_offsets[half] = 8 | (groups >> (coding.group_cols == 16 ? 3 * half : 0) & 7);
    chunk.group_scales[half] = static_cast<int8_t>(chunk.group_offsets[half]);
  }
}

// Makes a synthetic chunk one that the format can store.
template <WeightFormat kFormat>
SLUICE_PORTABLE void keep_to_codebook(Chunk& chunk) {
  constexpr Codebook kCodebook = codebook_of(kFormat);
  if constexpr (kCodebook.entries > 0) {
    constexpr int kSign = 1 << (coding_of(kFormat).bits - 1);
    for (int first = 0; first < kChunkCols; first += kCodebook.cols) {
      const int index = random_bits(first, load_unaligned<uint32_t>(chunk.codes + first)) % kCodebook.entries;
      for (int k = 0; k < kCodebook.cols; ++k) {
        chunk.codes[first + k] =
            (chunk.codes[first + k] & kSign) | (codebook<kFormat>()[kCodebook.cols * index + k] & 7);
      }
    }
    set_group_scales(chunk, chunk.group_scales[0] | 1, chunk.group_scales[1] | 1);
  }
}

// The chunk of a row that starts at the model's column `col`.
template <WeightFormat kFormat>
SLUICE_PORTABLE void chunk_at(Chunk& chunk, const MatrixView& matrix, int row, int col) {
  constexpr Coding kCoding = coding_of(kFormat);
  constexpr StoredBlock kBlock = stored_block(kFormat);
  chunk = {.group_scales = {1, 1}, .group_offsets = {1, 1}, .zero_point = kCoding.zero};
  if (matrix.codes == nullptr) {
    synthetic(chunk, matrix, kCoding, row, col);
    return keep_to_codebook<kFormat>(chunk);
  }

  col = matrix.columns.stored(col);
  const Bytes row_codes =
      reinterpret_cast<Bytes>(matrix.codes) + int64_t{row} * (matrix.cols / kBlock.cols) * kBlock.bytes;
  [[maybe_unused]] const Bytes block = row_codes + col / kBlock.cols * kBlock.bytes;
  [[maybe_unused]] const int i = col % 256 / kChunkCols;
  if constexpr (is_integer(kFormat)) {
    integers(chunk, matrix, row_codes, row, col, kCoding.bits);
  } else if constexpr (kFormat == WeightFormat::q8_0) {
    chunk.scale = half_at(block);
    for (int j = 0; j < kChunkCols; j += 8) {
      const uint64_t biased = load_unaligned<uint64_t>(block + 2 + j) ^ 0x8080808080808080ULL;
      memcpy(chunk.codes + j, &biased, sizeof biased);
    }
  } else if constexpr (kFormat == WeightFormat::mxfp4) {
    // Half of the E8M0 scale, since the levels are doubled.
    chunk.scale = float_from_bits(block[0] < 2 ? 0x00200000U << block[0] : (block[0] - 1U) << 23);
    take_split_nibbles(chunk, block + 1);
  } else if constexpr (kBlock.cols == kChunkCols) {
    small_block(chunk, block, kCoding);
  } else if constexpr (kFormat == WeightFormat::q2_k) {
    q2_k(chunk, block, i);
  } else if constexpr (kFormat == WeightFormat::q3_k) {
    q3_k(chunk, block, i);
  } else if constexpr (kFormat == WeightFormat::q4_k || kFormat == WeightFormat::q5_k) {
    q4_k_or_q5_k(chunk, block, i, kCoding.bits);
  } else if constexpr (kFormat == WeightFormat::q6_k) {
    q6_k(chunk, block, i);
  } else if constexpr (kFormat == WeightFormat::iq4_xs) {
    iq4_xs(chunk, block, i);
  } else {
    codebook_block<kFormat>(chunk, block, i);
  }
}

// Reads `count` chunks of a row from `first_chunk` on.
template <int kCandidate = static_cast<int>(WeightFormat::int4)>
SLUICE_PORTABLE void chunks_at(Chunk* chunks, const MatrixView& matrix, int row, int first_chunk, int count) {
  constexpr auto kFormat = static_cast<WeightFormat>(kCandidate);
  if (matrix.format == kFormat) {
    for (int i = 0; i < count; ++i) chunk_at<kFormat>(chunks[i], matrix, row, (first_chunk + i) * kChunkCols);
  } else if constexpr (kFormat != WeightFormat::mxfp4) {
    chunks_at<kCandidate + 1>(chunks, matrix, row, first_chunk, count);
  }
}

}  // namespace sluice::unpack
