// Products of integer levels and int8 activations. A group of weights is unpacked into registers once, and all rows of
// activations pass by it while their sums wait in the first-level cache. So one kernel serves any number of rows, and a
// row's result does not depend on the others. The instruction set defines:
//
//   Dot            sums of products of a quad of levels in each lane with one quad of activations
//   kPairsInt16    the instruction adds each pair of products in 16 bits, with saturation
//   kSignedLevels  it takes levels as int8 and not as uint8

constexpr int kLargestActivation = 127;
constexpr bool kTight = kRegisters == 16 && kPairsInt16;  // AVX2

// How many pairs of products add up within 16 bits.
constexpr int pairs_in_int16(const Packing& packing) {
  return std::numeric_limits<int16_t>::max() / (2 * kLargestActivation * ((1 << packing.level_bits) - 1));
}

// Where not even one would, activations are scaled so that the sum of each pair is within int8 too. That costs a third
// of a bit, which a scale for each half of a group wins back. That scale is an integer, by which the pairs are multiplied
// as they are widened, and so it takes no instruction. Moving the signs across instead is a third slower.
constexpr bool bounds_pairs(const Packing& packing) { return kPairsInt16 && pairs_in_int16(packing) == 0; }
constexpr int rounded_parts(const Packing& packing) { return bounds_pairs(packing) ? 2 : 1; }
constexpr int kLargestPartScale = 2048;  // keeps a group's sum within 31 bits

// Staged activations are [cols / kCols, rows] of these.
template <int kCols, int kParts>
struct Rounded {
  int8_t values[kCols];
  float scale;
  float minus_sum;  // of the values, times the scales of their parts
};

template <int kCols>
struct Rounded<kCols, 2> : Rounded<kCols, 1> {
  int32_t part_scales[2];  // each as two int16
};

SLUICE_INLINE Floats swap_neighbours(Floats x) { return swap_lanes<1>(x, std::make_integer_sequence<int, kLanes>()); }

// Every thread does this before it can start on a product, so the scales of kLanes parts are worked out side by side.
template <int kCols, int kParts>
void round_row(const float* x, const op::RmsNorm* norm, const Staged& to, int row) {
  constexpr float kRounder = 0x1.8p23F;  // adding it leaves the nearest integer at the end of the mantissa
  constexpr int kPartCols = kCols / kParts;
  constexpr int kVectors = kPartCols / kLanes;
  const Staged staged = to;
  const InputRow input = read_input(x, norm, staged.cols);
  auto* rounded = reinterpret_cast<Rounded<kCols, kParts>*>(staged.data) + row;
  Floats bounds[kLanes]{}, sums[kLanes]{};
  for (int first = 0; first < staged.cols; first += kLanes * kPartCols, rounded += int64_t{staged.rows} * kLanes / kParts) {
    const int parts = std::min(kLanes, (staged.cols - first) / kPartCols);
    Floats values[kLanes][kVectors];
    for (int part = 0; part < parts; ++part) {
      Floats bound = splat(0x1p-100F);
      SLUICE_UNROLL for (int i = 0; i < kVectors; ++i) {
        const Floats value = values[part][i] = input.at(first + part * kPartCols + i * kLanes);
        bound = max(abs(value), bound);
        if constexpr (kParts > 1) bound = max(abs(value + swap_neighbours(value)), bound);
      }
      bounds[part] = bound;
    }
    Floats largest = reduce_each<max>(bounds);
    Floats part_scales = splat(1);
    if constexpr (kParts > 1) {
      const Floats unit = max(largest, swap_neighbours(largest)) * (1.0F / kLargestPartScale);
      part_scales = max(largest / unit + 0.5F + kRounder - kRounder, splat(1));
      largest = unit;
    }

    const Floats factors = static_cast<float>(kLargestActivation) / (largest * part_scales);
    for (int64_t part = 0; part < parts; ++part) {
      int8_t* codes = rounded[part / kParts * staged.rows].values + part % kParts * kPartCols;
      Floats sum{};
      SLUICE_UNROLL for (int64_t i = 0; i < kVectors; ++i) {
        const Floats value = fma(values[part][i], splat(factors[part]), splat(kRounder));
        store_int8(codes + i * kLanes, as<Ints>(value));
        sum -= value - kRounder;
      }
      sums[part] = sum;
    }

    const Floats scales = largest * (1.0F / kLargestActivation);
    Floats minus_sums = reduce_each<add>(sums) * part_scales;
    if constexpr (kParts > 1) minus_sums += swap_neighbours(minus_sums);
    const Ints doubled = __builtin_convertvector(part_scales, Ints) * 0x10001;
    for (int64_t part = 0; part < parts; part += kParts) {
      Rounded<kCols, kParts>& group = rounded[part / kParts * staged.rows];
      group.scale = scales[part];
      group.minus_sum = minus_sums[part];
      if constexpr (kParts > 1) group.part_scales[0] = doubled[part], group.part_scales[1] = doubled[part + 1];
    }
  }
}

// kVectors times kLanes rows of weights, in the columns of one Rounded.
template <Packing kPacking, int kVectors>
struct HeldGroup {
  using Activations = Rounded<kPacking.group_cols, rounded_parts(kPacking)>;
  static constexpr int kQuads = kPacking.group_cols / kQuadCols;
  static constexpr int kRun =
      static_cast<int>(std::bit_floor<unsigned>(std::clamp(pairs_in_int16(kPacking), 1, kQuads)));

  Words levels[kVectors][kQuads];
  GroupScales scales[kVectors];
  const std::byte* codes;

  SLUICE_INLINE HeldGroup(const ChunkReader<kPacking>& reader, int64_t skip, int64_t row, int col)
      : codes(reader.position() + skip + 4 * row) {
    SLUICE_UNROLL for (int64_t v = 0; v < kVectors; ++v) {
      scales[v] = reader.scales(skip, row + v * kLanes, col);
      constexpr bool kLowered = kSignedLevels && kPacking.level_bits == 8;
      if constexpr (kLowered) scales[v].shift -= 128.0F;
      SLUICE_UNROLL for (int quad = 0; quad < kQuads; quad += 2) {
        const std::array<Words, 2> pair = reader.levels(skip, row + v * kLanes, col / kQuadCols + quad);
        SLUICE_UNROLL for (int i = 0; i < 2; ++i) levels[v][quad + i] = pair[i] ^ (kLowered ? 0x80808080U : 0);
      }
    }
  }

  template <int kRows>
  SLUICE_INLINE void add_products(const Activations* x, float* sums) const {
    // Bytes need no unpacking, so where registers are short they are read again, which GCC must not see through.
    constexpr bool kRereads = kTight && kPacking.bits == 8;
    const std::byte* lines = codes;
    if constexpr (kRereads) asm volatile("" : "+r"(lines));
    std::array<std::array<Dot, kVectors>, kRows> dots{};
    SLUICE_UNROLL for (int64_t quad = 0; quad < kQuads; ++quad) {
      SLUICE_UNROLL for (int r = 0; r < kRows; ++r) {
        SLUICE_UNROLL for (int v = 0; v < kVectors; ++v) {
          const Words weights = kRereads ? load<Words>(lines + quad * kLineBytes + v * sizeof(Words)) : levels[v][quad];
          if constexpr (bounds_pairs(kPacking)) {
            dots[r][v].add_scaled(weights, x[r].values, quad, x[r].part_scales[2 * quad / kQuads]);
          } else {
            dots[r][v].add(weights, x[r].values, quad, kRun);
          }
        }
      }
    }
    SLUICE_UNROLL for (int64_t r = 0; r < kRows; ++r) {
      const Floats minus_sum = splat(x[r].minus_sum);
      const Floats scale = splat(x[r].scale);
      SLUICE_UNROLL for (int64_t v = 0; v < kVectors; ++v) {
        float* sum = sums + r * kPanelRows + v * kLanes;
        const Floats dot = to_floats(dots[r][v].total);
        if constexpr (kPacking.offsets) {
          store(sum, fma(fma(dot, scales[v].scale, minus_sum * scales[v].shift), scale, load(sum)));
        } else {
          store(sum, fma(fma(minus_sum, scales[v].shift, dot), scales[v].scale * scale, load(sum)));
        }
      }
    }
  }
};

constexpr int kFewRows = 16;

int integer_tile_panels(int rows) { return rows <= kFewRows ? kGroupPanels : 1; }

// Two streams, a line of each at a time. Zen 5 then reads Q8_0 a fifth faster than a chunk of each at a time.
SLUICE_INLINE void prefetch_in_turn(const std::byte* from, int64_t stride, int bytes) {
  SLUICE_UNROLL for (int i = 0; i < bytes; i += kLineBytes) {
    prefetch_lines<true>(from + i, 1);
    prefetch_lines<true>(from + stride + i, 1);
  }
}

template <Packing kPacking, bool kOneRow>
void multiply_panels(const Product& product, int first_panel, int panels) {
  // Weights take at most half of the registers, and four sums are under way at once. Where long runs of pairs leave
  // AVX2 waiting for its broadcasts, spilling weights so that two vectors share each is a tenth faster.
  constexpr int kCols = kPacking.group_cols;
  constexpr bool kSpills = kTight && !kOneRow && kCols == kChunkCols && (pairs_in_int16(kPacking) >= kChunkQuads || bounds_pairs(kPacking));
  constexpr int kVectors = kSpills ? 2 : std::min({kPanelVectors, kRegisters / 2 / (kCols / kQuadCols), 2});
  using Held = HeldGroup<kPacking, kVectors>;
  constexpr bool kCrowded = kTight && Held::kRun == 2;  // each sum takes two registers
  constexpr int kRows = (kSpills ? 8 : kCrowded ? 2 : 4) / kVectors;

  const int64_t rows = kOneRow ? 1 : product.x.rows;
  const int64_t panel_stride = product.weights.panel_stride;
  const int64_t lead = product.ahead - product.weights.data;
  constexpr int kFetchedBytes = kPacking.chunk_bytes() + 1;
  const bool alternates = kNearPrefetch && panels == 2;  // as on Zen 5
  const CodedLayout layout = *product.weights.coded;
  ChunkReader<kPacking> reader(layout, product.weights.panel(first_panel));
  alignas(kLineBytes) float sums[kMostBlockRows * kPanelRows];  // [panels, rows, kPanelRows]
  for (int64_t i = 0; i < panels * rows * kPanelRows; i += kLanes) store(sums + i, Floats{});

  const auto* x = reinterpret_cast<const typename Held::Activations*>(product.x.data);
  for (int cols = product.x.cols; cols > 0; cols -= kChunkCols, x += kChunkCols / kCols * rows, reader.next()) {
    if (alternates) prefetch_in_turn(reader.position() + lead, panel_stride, kFetchedBytes);
    for (int64_t panel = 0; panel < panels; ++panel) {
      // Two groups of activations do not fit in the vector registers, and GCC would hoist them into general ones.
      if constexpr (kOneRow && kTight && kCols < kChunkCols) asm volatile("" : "+r"(x));
      if (!alternates) prefetch_lines<kNearPrefetch>(reader.position() + panel * panel_stride + lead, kFetchedBytes);
      SLUICE_UNROLL for (int col = 0; col < kChunkCols; col += kCols) {
        for (int row = 0; row < kPanelRows; row += kVectors * kLanes) {
          const Held held(reader, panel * panel_stride, row, col);
          const auto* next = x + col / kCols * rows;
          float* sum = sums + panel * rows * kPanelRows + row;
          int64_t left = rows;
          for (; kRows > 1 && left >= kRows; left -= kRows, next += kRows, sum += int64_t{kRows} * kPanelRows) {
            held.template add_products<kRows>(next, sum);
          }
          for (; left > 0; --left, ++next, sum += kPanelRows) held.template add_products<1>(next, sum);
        }
      }
    }
  }
  for (int64_t panel = 0; panel < panels; ++panel) {
    write_panel(product, first_panel + panel, 0, static_cast<int>(rows), sums + panel * rows * kPanelRows);
  }
}

template <Packing kPacking>
void multiply_integers(const Product& product) {
  const int panels = std::min(integer_tile_panels(product.x.rows), product.weights.streams);
  for (int panel = 0; panel < product.weights.panels; panel += panels) {
    (product.x.rows == 1 ? multiply_panels<kPacking, true> : multiply_panels<kPacking, false>)(product, panel, panels);
  }
}

constexpr FormatTable<Multiplier> kIntegers = for_each_format([]<WeightFormat kFormat>() -> Multiplier {
  if constexpr (has_integer_levels(kFormat)) {
    constexpr Packing kPacking = packing_of(kFormat);
    return {.tile_rows = 4,
            .block_elements = 192 << 10,
            .stage = round_row<kPacking.group_cols, rounded_parts(kPacking)>,
            .multiply = multiply_integers<kPacking>,
            .tile_panels = integer_tile_panels};
  }
  return {};
});
