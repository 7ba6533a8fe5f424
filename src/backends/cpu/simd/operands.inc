// How every kind of product reads its activations and its weights, and writes its results.

constexpr int kPanelVectors = kPanelRows / kLanes;

float sum_of_squares(const float* x, int count) {
  Floats sums[kBlockCols / kLanes]{};
  for (int i = 0; i < count; i += kBlockCols) {
    SLUICE_UNROLL for (int j = 0; j < kBlockCols; j += kLanes) {
      sums[j / kLanes] = fma(load(x + i + j), load(x + i + j), sums[j / kLanes]);
    }
  }
  SLUICE_UNROLL for (int j = 1; j < kBlockCols / kLanes; ++j) sums[0] += sums[j];
  return reduce<add>(sums[0]);
}

struct InputRow {
  const float* x;
  const float* scales;  // of its norm, if it has one
  float factor;

  SLUICE_INLINE Floats at(int i) const {
    return scales != nullptr ? load(x + i) * factor * load(scales + i) : load(x + i);
  }
};

SLUICE_INLINE InputRow read_input(const float* x, const op::RmsNorm* norm, int cols) {
  if (norm == nullptr) return {x, nullptr, 1};
  return {x, norm->scale.data(), 1 / std::sqrt(sum_of_squares(x, cols) / static_cast<float>(cols) + norm->eps)};
}

SLUICE_INLINE Floats load_or_zero(const float* array, int64_t index) { return array != nullptr ? load(array + index) : Floats{}; }

// Writes a panel's part of a product from `sums`, which are [rows, kPanelRows].
SLUICE_INLINE void write_panel(const Product& product, int64_t panel, int64_t first_row, int rows, const float* sums) {
  const int64_t stride = product.stride;
  const int64_t corner = first_row * stride + panel * kPanelRows;
  float* y = product.y + corner;
  const float* addend = product.addend != nullptr ? product.addend + corner : nullptr;
  const float* scales = product.weights.row_scales;
  SLUICE_UNROLL for (int i = 0; i < kPanelRows; i += kLanes) {
    const Floats factors = scales != nullptr ? load(scales + panel * kPanelRows + i) : splat(1);
    const Floats biases = load_or_zero(product.biases, panel * kPanelRows + i);
    for (int64_t r = 0; r < rows; ++r) {
      store(y + r * stride + i, fma(load(sums + r * kPanelRows + i), factors, biases) + load_or_zero(addend, r * stride + i));
    }
  }
}

// For weights that are read once. It is up to a fifth faster on Zen 5, and a little on Sapphire Rapids.
constexpr bool kNearPrefetch = kLanes == 16;

// Into the second-level cache, or if kNear into the first.
template <bool kNear = false>
SLUICE_INLINE void prefetch_lines(const std::byte* from, int bytes) {
  SLUICE_UNROLL for (int i = 0; i < bytes; i += kLineBytes) __builtin_prefetch(from + i, 0, kNear ? 3 : 2);
}

// Where column `col` of a row lies among the codes of a block of floats.
constexpr int64_t unit_offset(WeightFormat format, int64_t row, int64_t col) {
  return (col * code_bits(format) / 8 / unit_bytes(format) * kPanelRows + row) * unit_bytes(format);
}

// The weights of rows [row, row + kLanes) in column `col`, counted from `codes`, which lie in `block`.
template <WeightFormat kFormat>
SLUICE_INLINE Floats decode(const std::byte* block, const std::byte* codes, int row, int col) {
  using enum WeightFormat;
  const std::byte* units = codes + unit_offset(kFormat, row, col);
  if constexpr (kFormat == f32) return load(units);
  if constexpr (kFormat == f16) return load_f16(units);
  if constexpr (kFormat == bf16) {
    return as<Floats>(col % 2 == 0 ? load<Words>(units) << 16 : load<Words>(units) & 0xFFFF0000U);
  }
  if constexpr (kFormat == fp8) return load_e4m3(units - row, row);
  if constexpr (kFormat == fp8_block)
    return load_e4m3(units - row, row) * load<float>(block + block_code_bytes(kFormat));
}

SLUICE_INLINE Floats to_floats(Ints x) { return __builtin_convertvector(x, Floats); }

// The nibbles of rows [row, row + kLanes) of a plane, each below other bits.
SLUICE_INLINE Words load_nibbles(const std::byte* plane, int64_t row) {
  const auto word = [&](int64_t index) SLUICE_LAMBDA { return load<uint32_t>(plane + 4 * index) - Words{}; };
  const Words words = kLanes <= 8 ? word(row / 8) : lane_indices() < 8 ? word(0) : word(1);
  return words >> (kLanes < 8 ? row % 8 * 4 : 0) >> as<Words>((lane_indices() & 7) * 4);
}

// Of kLanes rows in one group: weight = scale * level - shift with offsets, and scale * (level - shift) without.
struct GroupScales {
  Floats scale, shift;
};

// Walks along a panel of integer levels.
template <Packing kPacking>
class ChunkReader {
 public:
  SLUICE_INLINE ChunkReader(const CodedLayout& layout, const std::byte* panel)
      : layout_(layout), span_(panel), chunk_(panel + layout.header_bytes), chunks_left_(layout.span_chunks) {}

  SLUICE_INLINE const std::byte* position() const { return chunk_; }

  SLUICE_INLINE void next() {
    chunk_ += kPacking.chunk_bytes();
    if (--chunks_left_ == 0) {
      span_ = chunk_;
      chunk_ += layout_.header_bytes;
      chunks_left_ = layout_.span_chunks;
    }
  }

  // These two read rows [row, row + kLanes) of the panel that lies `skip` bytes further on.

  // Of an even quad and the next.
  SLUICE_INLINE std::array<Words, 2> levels(int64_t skip, int64_t row, int first_quad) const {
    const auto line = [&](int64_t index) SLUICE_LAMBDA { return load<Words>(chunk_ + skip + index * kLineBytes + 4 * row); };
    std::array<Words, 2> levels;
    [[maybe_unused]] Words magnitudes{};
    SLUICE_UNROLL for (int quad = first_quad; quad < first_quad + 2; ++quad) {
      const auto take = [&](Field field, Words from) SLUICE_LAMBDA {
        const int up = field.first_bit - field.shift(quad);
        return (up >= 0 ? from << up : from >> -up) & field.mask() << field.first_bit;
      };
      Words codes;
      if constexpr (kPacking.entry_cols > 0) {
        if (quad == first_quad || kPacking.entry_cols == kQuadCols) {
          magnitudes = entries(chunk_ + skip, row, quad * kQuadCols / kPacking.entry_cols);
        }
        codes = take({.bits = 32 / kPacking.entry_cols}, magnitudes) | take(kPacking.signs(), line(kPacking.lines() - 1));
      } else {
        codes = take(kPacking.low(), line(kPacking.low().line(quad)));
        if constexpr (kPacking.high().bits > 0) codes |= take(kPacking.high(), line(kPacking.high().line(quad)));
      }
      levels[quad - first_quad] = kPacking.looked_up ? look_up(layout_.levels.data(), codes) : codes;
    }
    return levels;
  }

  SLUICE_INLINE GroupScales scales(int64_t skip, int64_t row, int col) const {
    const std::byte* factors = chunk_ + skip + kPacking.factors_at(col) + row;
    GroupScales scales{.shift = splat(static_cast<float>(layout_.zero))};
    if constexpr (kPacking.factors == Factors::e4m3) return {load_e4m3(factors - row, row), scales.shift};

    scales.scale = load_scales(span_ + skip, row);
    const std::byte* shifts = span_ + skip + layout_.scales_bytes;
    if constexpr (kPacking.offsets) {
      scales.shift = load_scales(shifts, row);
    } else if (kMayBeIntegerFormat && layout_.zero_points) {
      scales.shift = to_floats(load_int8(shifts + row) + 128);
    }
    if constexpr (kPacking.factors == Factors::bytes) {
      scales.scale *= to_floats(load_int8(factors));
      if constexpr (kPacking.offsets) scales.shift *= to_floats(load_int8(factors + kPanelRows));
    } else if constexpr (kPacking.factors == Factors::nibbles) {
      scales.scale *= to_floats(load_int8(factors) & 15);
      scales.shift *= to_floats(load_int8(factors) >> 4 & 15);
    } else if constexpr (kPacking.factors == Factors::odd) {
      scales.scale *= to_floats(as<Ints>(load_nibbles(factors - row, row) << 1 & 30U) + 1);
    }
    return scales;
  }

 private:
  static constexpr bool kMayBeIntegerFormat = kPacking.factors == Factors::none && !kPacking.offsets;

  // What the codebook holds for each row's `entry`th index.
  SLUICE_INLINE Words entries(const std::byte* chunk, int64_t row, int entry) const {
    const auto* low = reinterpret_cast<const uint8_t*>(chunk) + int64_t{entry} / 4 * kLineBytes + 4 * row + entry % 4;
    const std::byte* plane = chunk + kPacking.high_index_at(entry);
    const int bit = entry * kPacking.high_index_bits % 4;
    const uint64_t tenth_bits = kPacking.high_index_bits < 2 ? 0 : load<uint64_t>(plane) >> (4 * row + bit + 1);
    const Words words = gather([&](int64_t lane) SLUICE_LAMBDA {
      return layout_.magnitudes[(tenth_bits >> (4 * lane) & 1) << 8 | low[4 * lane]];
    });
    if constexpr (kPacking.high_index_bits == 0) return words;
    constexpr int kTwinShift = kPacking.twin_shift();
    const Words shifts = (load_nibbles(plane, row) >> bit & 1U) * kTwinShift;
    return words >> shifts & ~0U / ((1U << kTwinShift) + 1);  // the low half of each field
  }

  SLUICE_INLINE Floats load_scales(const std::byte* from, int64_t row) const {
    if (!kMayBeIntegerFormat || layout_.scale_dtype == DType::f16) return load_f16(from + 2 * row);
    if (layout_.scale_dtype == DType::f32) return load(from + 4 * row);
    return as<Floats>(__builtin_convertvector(load<Halves>(from + 2 * row), Words) << 16);
  }

  const CodedLayout& layout_;
  const std::byte* span_;
  const std::byte* chunk_;
  int chunks_left_;
};
