#include "backends/cpu/coded_panels.h"

#include <cmath>

#include "tensor/codebooks.h"

namespace sluice::cpu {
namespace {

// `value` is one that the dtype holds exactly.
void store_exact(DType dtype, float value, std::byte* array, int64_t index) {
  uint32_t bits = bits_of(value);
  if (dtype == DType::bf16) bits >>= 16;
  if (dtype == DType::f16) {
    const float size = std::abs(value);
    const uint32_t magnitude = size < 0x1p-14F ? static_cast<uint32_t>(size * 0x1p24F)
                                               : std::min((bits_of(size) >> 13) - (112U << 10), 0x7C00U);
    bits = (bits >> 16 & 0x8000U) | magnitude;
  }
  if (dtype == DType::f32) return static_cast<void>(memcpy(array + 4 * index, &bits, 4));
  memcpy(array + 2 * index, &bits, 2);
}

template <int kBits>
void pack_codes(const Chunk& chunk, std::byte* first_word) {
  constexpr Packing kPacking{.bits = kBits};
  std::array<uint32_t, kBits> words{};
  const auto add = [&](Field field) {
#pragma GCC unroll 8
    for (int quad = 0; quad < kChunkQuads; ++quad) {
      const auto codes = load_unaligned<uint32_t>(&chunk.codes[int64_t{quad} * kQuadCols]);
      words[field.line(quad)] |= (codes >> field.first_bit & field.mask()) << field.shift(quad);
    }
  };
  add(kPacking.low());
  if constexpr (kPacking.high().bits > 0) add(kPacking.high());
#pragma GCC unroll 8
  for (int64_t line = 0; line < kBits; ++line) memcpy(first_word + line * kLineBytes, &words[line], 4);
}

void pack_factors(const Packing& packing, const Chunk& chunk, int half, std::byte* factor) {
  const auto scale = static_cast<std::byte>(chunk.group_scales[half]);
  const auto offset = static_cast<std::byte>(chunk.group_offsets[half]);
  factor[0] = packing.factors == Factors::nibbles ? scale | offset << 4 : scale;
  if (packing.group_bytes() > kPanelRows) factor[kPanelRows] = offset;
}

// The magnitudes of an entry's codes, as the digits of one number.
template <int kBits, typename Code>
int entry_key(const Code* codes, int cols) {
  int key = 0;
  for (int col = 0; col < cols; ++col) key = key << (kBits - 1) | (codes[col] & ((1 << (kBits - 1)) - 1));
  return key;
}

template <WeightFormat kFormat>
const CodebookTables* codebook_tables() {
  constexpr Codebook kCodebook = codebook_of(kFormat);
  if constexpr (kCodebook.entries == 0) {
    return nullptr;
  } else {
    static const CodebookTables tables = [&] {
      constexpr int kBits = coding_of(kFormat).bits;
      CodebookTables made{std::vector<uint32_t>(std::max(kCodebook.entries / 2, 256)),
                          std::vector<uint16_t>(1 << ((kBits - 1) * kCodebook.cols))};
      for (int entry = 0; entry < kCodebook.entries; ++entry) {
        const char* digits = unpack::codebook<kFormat>() + int64_t{entry} * kCodebook.cols;
        made.indices[entry_key<kBits>(digits, kCodebook.cols)] = entry;
        for (int col = 0; col < kCodebook.cols; ++col) {
          const int shift =
              col % kQuadCols * 8 + col / kQuadCols * 4 + entry / 256 % 2 * packing_of(kFormat).twin_shift();
          made.magnitudes[entry / 512 * 256 + entry % 256] |= (digits[col] & 7U) << shift;
        }
      }
      return made;
    }();
    return &tables;
  }
}

template <int kBits>
void pack_entries(const CodedLayout& layout, const Chunk& chunk, int64_t row, std::byte* to) {
  constexpr int kCols = kBits == 3 ? 8 : 4;
  const Packing& packing = layout.packing;
  const auto add_nibble = [&](int plane, int bits) {
    to[plane + row / 2] |= static_cast<std::byte>(bits << (row % 2 * 4));
  };
  for (int entry = 0; entry < kChunkCols / kCols; ++entry) {
    const int index = layout.codebook->indices[entry_key<kBits>(&chunk.codes[int64_t{entry} * kCols], kCols)];
    to[int64_t{entry} / 4 * kLineBytes + 4 * row + entry % 4] = static_cast<std::byte>(index);
    if (index > 0xFF) add_nibble(packing.high_index_at(entry), index >> 8 << (entry * packing.high_index_bits % 4));
  }
  uint32_t signs = 0;
  for (int64_t quad = 0; quad < kChunkQuads; ++quad) {
    signs |= (load_unaligned<uint32_t>(&chunk.codes[quad * kQuadCols]) >> (kBits - 1) & packing.signs().mask()) << quad;
  }
  memcpy(to + int64_t{packing.lines() - 1} * kLineBytes + 4 * row, &signs, sizeof signs);
  for (int col = 0; col < kChunkCols; col += packing.group_cols) {
    add_nibble(packing.factors_at(col), chunk.group_scales[col / 16] / 2);
  }
}

template <int kBits>
[[gnu::flatten]] void pack_spans(const CodedLayout layout, const Chunk* chunks, int count, int64_t row, std::byte* to) {
  const int chunk_bytes = layout.packing.chunk_bytes();
  const int groups = layout.packing.factors == Factors::none ? 0 : kChunkCols / layout.packing.group_cols;
  const int64_t group_bytes = layout.packing.group_bytes();
  for (const Chunk* chunk = chunks; chunk < chunks + count;) {
    if (layout.scales_bytes > 0) store_exact(layout.scale_dtype, chunk->scale, to, row);
    if (layout.packing.offsets) store_exact(layout.scale_dtype, chunk->offset, to + layout.scales_bytes, row);
    if (layout.zero_points) to[layout.scales_bytes + row] = static_cast<std::byte>(chunk->zero_point - 128);
    to += layout.header_bytes;
    for (int i = 0; i < layout.span_chunks; ++i, ++chunk, to += chunk_bytes) {
      if constexpr (kBits == 3 || kBits == 4) {
        if (layout.codebook != nullptr) {
          pack_entries<kBits>(layout, *chunk, row, to);
          continue;
        }
      }
      pack_codes<kBits>(*chunk, to + 4 * row);
      std::byte* factors = to + int64_t{kBits} * kLineBytes + row;
      for (int half = 0; half < groups; ++half)
        pack_factors(layout.packing, *chunk, half, factors + half * group_bytes);
    }
  }
}

}  // namespace

CodedLayout::CodedLayout(const MatrixView& matrix) {
  static constexpr auto kPackings = for_each_format([]<WeightFormat kFormat>() { return packing_of(kFormat); });
  const Coding coding = coding_of(matrix);
  packing = kPackings[static_cast<size_t>(matrix.format)];
  static constexpr auto kCodebooks = for_each_format([]<WeightFormat kFormat>() { return &codebook_tables<kFormat>; });
  codebook = kCodebooks[static_cast<size_t>(matrix.format)]();
  if (codebook != nullptr) magnitudes = codebook->magnitudes.data();
  scale_dtype = coding.scale_dtype;
  zero_points = coding.shift == Coding::Shift::zero_point;
  zero = packing.looked_up ? -level_range(coding).first : coding.zero;
  // GGUF's blocks of 256 are still whole unless their columns have been moved.
  const bool whole_blocks = matrix.codes != nullptr && matrix.columns.is_identity();
  span_chunks = std::max(coding.span_cols, whole_blocks ? stored_block(matrix.format).cols : 0) / kChunkCols;
  scales_bytes = packing.factors == Factors::e4m3 ? 0 : kPanelRows * size_of(scale_dtype);
  header_bytes = scales_bytes + (packing.offsets ? scales_bytes : zero_points ? kPanelRows : 0);
  for (size_t code = 0; code < levels.size(); ++code) {
    levels[code] = static_cast<uint8_t>(level(coding.levels, static_cast<int>(code)) + zero);
  }
}

void CodedLayout::pack_row(const Chunk* chunks, int count, int row, std::byte* panel) const {
  switch (packing.bits) {
    case 2: return pack_spans<2>(*this, chunks, count, row, panel);
    case 3: return pack_spans<3>(*this, chunks, count, row, panel);
    case 4: return pack_spans<4>(*this, chunks, count, row, panel);
    case 5: return pack_spans<5>(*this, chunks, count, row, panel);
    case 6: return pack_spans<6>(*this, chunks, count, row, panel);
    default: return pack_spans<8>(*this, chunks, count, row, panel);
  }
}

}  // namespace sluice::cpu
