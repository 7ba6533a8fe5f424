// Decodes quantised panels into panels of f32 or bf16, for products in which many rows share each weight.

// Two columns as the units of a bf16 panel. Ties round away from zero.
SLUICE_INLINE Words pair_bf16(Floats even, Floats odd) {
  return (as<Words>(even) + 0x8000U) >> 16 | ((as<Words>(odd) + 0x8000U) & 0xFFFF0000U);
}

// `col` is even.
template <WeightFormat kTarget>
SLUICE_INLINE void store_two_columns(std::byte* block, int row, int col, Floats even, Floats odd) {
  if constexpr (kTarget == WeightFormat::bf16) {
    store(block + unit_offset(kTarget, row, col), pair_bf16(even, odd));
  } else {
    store(block + unit_offset(kTarget, row, col), even);
    store(block + unit_offset(kTarget, row, col + 1), odd);
  }
}

constexpr int kExpandingLead = 2048;

template <WeightFormat kTarget, WeightFormat kFormat>
void expand_floats(const CodedLayout* /*layout*/, const std::byte* block, int cols, std::byte* to) {
  for (int first = 0; first < cols; first += kBlockCols, block += block_bytes(kFormat), to += block_bytes(kTarget)) {
    prefetch_lines(block + kExpandingLead, block_bytes(kFormat));
    for (int row = 0; row < kPanelRows; row += kLanes) {
      SLUICE_UNROLL for (int col = 0; col < kBlockCols; col += 2) {
        store_two_columns<kTarget>(to, row, col, decode<kFormat>(block, block, row, col),
                                   decode<kFormat>(block, block, row, col + 1));
      }
    }
  }
}

template <WeightFormat kTarget, Packing kPacking>
void expand_levels(const CodedLayout* layout, const std::byte* panel, int cols, std::byte* to) {
  const CodedLayout unaliased = *layout;
  ChunkReader<kPacking> reader(unaliased, panel);
  for (int first = 0; first < cols; first += kChunkCols, reader.next(), to += panel_bytes(kTarget, kChunkCols)) {
    prefetch_lines(reader.position() + kExpandingLead, kPacking.chunk_bytes() + 1);
    for (int row = 0; row < kPanelRows; row += kLanes) {
      for (int group = 0; group < kChunkCols; group += kPacking.group_cols) {
        const GroupScales scales = reader.scales(0, row, group);
        // A level set into the mantissa of 2^23 needs no conversion.
        const Floats origin = kPacking.offsets ? splat(0x1p23F) : scales.shift + 0x1p23F;
        const auto weight = [&](Words levels, int col) SLUICE_LAMBDA {
          const Floats level = as<Floats>((levels >> (8 * col) & 0xFFU) | 0x4B000000U) - origin;
          return kPacking.offsets ? fma(level, scales.scale, -scales.shift) : level * scales.scale;
        };
        for (int col = group; col < group + kPacking.group_cols; col += 2 * kQuadCols) {
          const std::array<Words, 2> pair = reader.levels(0, row, col / kQuadCols);
          SLUICE_UNROLL for (int i = 0; i < 2 * kQuadCols; i += 2) {
            const Words levels = pair[i / kQuadCols];
            store_two_columns<kTarget>(to, row, col + i, weight(levels, i % kQuadCols), weight(levels, i % kQuadCols + 1));
          }
        }
      }
    }
  }
}

template <WeightFormat kTarget>
void expand(const Group& weights, int cols, std::byte* to) {
  static constexpr auto kExpanders = for_each_format([]<WeightFormat kFormat>() {
    if constexpr (has_integer_levels(kFormat)) {
      return &expand_levels<kTarget, packing_of(kFormat)>;
    } else {
      return &expand_floats<kTarget, kFormat>;
    }
  });
  for (int64_t panel = 0; panel < weights.panels; ++panel) {
    kExpanders[static_cast<size_t>(weights.format)](weights.coded, weights.panel(panel), cols,
                                                    to + panel * panel_bytes(kTarget, cols));
  }
}
