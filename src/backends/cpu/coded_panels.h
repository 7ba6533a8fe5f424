#pragma once

#include <algorithm>
#include <array>
#include <bit>
#include <vector>

#include "backends/cpu/panels.h"
#include "tensor/coding.h"

// The panels of the formats whose weights are small integers times scales: the coded ones and NVFP4.
//
// Along a panel lie spans. A span is a scale for each row, perhaps an offset or a zero point for each, and then its
// chunks of kChunkCols columns. A chunk is its codes, then the factors of each group.
//
// A quad is four neighbouring columns, the unit of a dot-product instruction. A line is one 32-bit word of each row.
// A code is cut into a low and perhaps a high field, of 8, 4, 2 or 1 bits. Each byte of a line holds the same field of
// several quads, so a shift and a mask unpack a whole quad.
//
// IQ2 and IQ3 keep their codebooks. In place of the magnitudes, the lines before the signs' hold the low byte of each
// entry's index. The other bits follow the factors, in planes of one nibble for each row.
namespace sluice::cpu {

constexpr int kQuadCols = 4;
constexpr int kChunkQuads = kChunkCols / kQuadCols;
constexpr int kLineBytes = 4 * kPanelRows;
constexpr int kPlaneBytes = kPanelRows / 2;

constexpr bool has_integer_levels(WeightFormat format) { return is_coded(format) || format == WeightFormat::nvfp4; }

struct Field {
  int bits = 0;
  int first_bit = 0;  // of the code, and so also the number of lines before the field's own

  constexpr int line(int quad) const { return first_bit + quad * bits / 8; }
  constexpr int shift(int quad) const { return quad * bits % 8; }
  constexpr uint32_t mask() const { return 0x01010101U * ((1U << bits) - 1); }
};

enum class Factors : uint8_t {
  none,
  bytes,    // an int8 scale for each row, then the offsets alike
  nibbles,  // the offset above the scale
  e4m3,     // in place of a span's scales
  odd,      // a plane of n, for a scale of 2 n + 1
};

// What a kernel is compiled for. Formats that agree in it share their kernels.
struct Packing {
  int bits = 0;
  bool looked_up = false;  // a code is an index into the levels, and not itself one
  int level_bits = 0;      // once the levels are raised so that the least is 0
  int group_cols = 0;
  Factors factors = Factors::none;
  bool offsets = false;  // weight = scale * level - offset, and not scale * (level - zero point)
  int entry_cols = 0;    // of the codebook, if there is one
  int high_index_bits = 0;

  constexpr int lines() const { return entry_cols > 0 ? bits - 1 : bits; }
  constexpr Field signs() const { return {1, bits - 1}; }
  constexpr Field low() const { return {static_cast<int>(std::bit_floor<unsigned>(bits)), 0}; }
  constexpr Field high() const { return {bits - low().bits, low().bits}; }

  constexpr int group_bytes() const {
    if (factors == Factors::odd) return kPlaneBytes;
    return factors == Factors::none ? 0 : factors == Factors::bytes && offsets ? 2 * kPanelRows : kPanelRows;
  }

  constexpr int factors_at(int col) const { return lines() * kLineBytes + col / group_cols * group_bytes(); }
  constexpr int high_index_at(int entry) const {
    return factors_at(kChunkCols) + entry * high_index_bits / 4 * kPlaneBytes;
  }
  constexpr int twin_shift() const { return 16 / entry_cols; }
  constexpr int chunk_bytes() const { return high_index_at(entry_cols > 0 ? kChunkCols / entry_cols : 0); }
};

// The least and the greatest level.
constexpr std::pair<int, int> level_range(const Coding& coding) {
  std::pair range{0, 0};
  for (int code = 0; code < 1 << coding.bits; ++code) {
    range = {std::min(range.first, level(coding.levels, code)), std::max(range.second, level(coding.levels, code))};
  }
  return range;
}

constexpr Packing packing_of(WeightFormat format) {
  const Coding coding = coding_of(format);
  const bool nvfp4 = format == WeightFormat::nvfp4;
  const bool offsets = coding.shift == Coding::Shift::offset;
  const std::pair<int, int> range = level_range(coding);
  const Codebook codebook = codebook_of(format);
  return {.bits = coding.bits,
          .looked_up = coding.levels != Levels::linear,
          .level_bits = static_cast<int>(std::bit_width<unsigned>(range.second - range.first)),
          .group_cols = nvfp4 ? kNvfp4Group : coding.group_cols,
          .factors = nvfp4                               ? Factors::e4m3
                     : codebook.entries > 0              ? Factors::odd
                     : coding.group_bits == 0            ? Factors::none
                     : offsets && coding.group_bits <= 4 ? Factors::nibbles
                                                         : Factors::bytes,
          .offsets = offsets,
          .entry_cols = codebook.cols,
          .high_index_bits = codebook.entries / 512};
}

// Each entry's magnitudes, as a line would hold them in fields of four or eight bits, and the index of each entry.
// Entries that differ only in the ninth bit of their indices are twins, and share a word: the second takes the high
// half of each field. A vector shift then chooses between them, which is cheaper than a scalar one for each row.
struct CodebookTables {
  std::vector<uint32_t> magnitudes;
  std::vector<uint16_t> indices;
};

// The rest of a matrix's layout, which kernels learn at run time.
struct CodedLayout {
  explicit CodedLayout(const MatrixView& matrix);

  int64_t panel_bytes(int cols) const {
    return int64_t{cols} / kChunkCols / span_chunks * (header_bytes + span_chunks * packing.chunk_bytes());
  }

  Packing packing;
  DType scale_dtype = DType::f16;
  bool zero_points = false;  // each span has its own
  int zero = 0;              // the raised level that stands for 0 otherwise
  int span_chunks = 1;
  int scales_bytes = 0;  // of a span
  int header_bytes = 0;
  std::array<uint8_t, 16> levels{};  // raised
  const CodebookTables* codebook = nullptr;
  const uint32_t* magnitudes = nullptr;

  // Writes a row's chunks into its place in a panel.
  void pack_row(const Chunk* chunks, int count, int row, std::byte* panel) const;
};

}  // namespace sluice::cpu
