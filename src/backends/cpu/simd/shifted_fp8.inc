// FP8 weights times one or two rows, with a third fewer instructions than a conversion through f16 takes. A code's fields are
// only shifted into an f32's, which is then 2^120 times too small. E4M3's subnormals thus become f32's, so this is for
// processors that multiply by those at full speed.
//
// A vector of words holds two columns of a panel, and each of its four bytes feeds a sum of its own.

constexpr int kShiftedRows = 2;
constexpr float kActivationBoost = 0x1p64F;  // keeps the products normal
constexpr float kResultBoost = 0x1p120F / kActivationBoost / kE4m3Shortfall;

struct ShiftedCodes {
  Floats bytes[4];

  SLUICE_INLINE explicit ShiftedCodes(const std::byte* codes) {
    using Shorts = int16_t __attribute__((vector_size(4 * kLanes)));
    constexpr uint32_t kFields = 0x87F00000U;
    const auto pairs = load<Shorts>(codes);
    const auto even = as<Words>(multiply_pairs(as<Native>(Shorts{} + 16), as<Native>(pairs)));
    const auto odd = as<Words>(pairs >> 4);
    bytes[0] = as<Floats>(even << 16 & kFields);
    bytes[1] = as<Floats>(odd << 16 & kFields);
    bytes[2] = as<Floats>(even & kFields);
    bytes[3] = as<Floats>(odd & kFields);
  }
};

template <int kRows>
void multiply_shifted(const Product& product) {
  constexpr int kPairs = kBlockCols / 2;
  constexpr int kPanels = kShiftedRows / kRows;  // eight sums hide the latency of adding to them
  const Group weights = product.weights;
  const bool scaled = weights.format == WeightFormat::fp8_block;
  const int64_t step = block_bytes(weights.format);
  const int64_t lead = product.ahead - weights.data;
  Floats totals[kGroupPanels][4 * kRows]{};
  const std::byte* first_block = weights.data;
  for (const float *x = product.x.data, *end = x + int64_t{kRows} * product.x.cols; x < end; first_block += step) {
    Floats inputs[kRows][kPairs];
    SLUICE_UNROLL for (int i = 0; i < kRows * kPairs; i += kLanes / 2, x += kLanes) {
      const Floats boosted = load(x) * kActivationBoost;
      SLUICE_UNROLL for (int j = 0; j < kLanes / 2; ++j) {
        inputs[i / kPairs][i % kPairs + j] = _mm256_permutevar8x32_ps(boosted, as<Native>(lane_indices() / 4 + 2 * j));
      }
    }
    for (int first = 0; first < weights.panels; first += kPanels) {
      const auto block = [&](int panel) SLUICE_LAMBDA { return first_block + (first + panel) * weights.panel_stride; };
      Floats sums[kPanels][4 * kRows]{};
      SLUICE_UNROLL for (int pair = 0; pair < kPairs; ++pair) {
        SLUICE_UNROLL for (int panel = 0; panel < kPanels; ++panel) {
          if (pair % 2 == 0) prefetch_lines(block(panel) + lead + pair * sizeof(Words), 1);
          const ShiftedCodes codes(block(panel) + pair * sizeof(Words));
          SLUICE_UNROLL for (int i = 0; i < 4 * kRows; ++i) accumulate(sums[panel][i], inputs[i / 4][pair], codes.bytes[i % 4]);
        }
      }
      SLUICE_UNROLL for (int panel = 0; panel < kPanels; ++panel) {
        const Floats scale = splat(scaled ? load<float>(block(panel) + block_code_bytes(WeightFormat::fp8)) : 1);
        Floats* total = totals[first + panel];
        SLUICE_UNROLL for (int i = 0; i < 4 * kRows; ++i) total[i] = fma(sums[panel][i], scale, total[i]);
      }
    }
  }
  for (int panel = 0; panel < weights.panels; ++panel) {
    float sums[kRows][kPanelRows];
    for (int r = 0; r < kRows; ++r) {
      for (int row = 0; row < kPanelRows; ++row) {
        const Floats& total = totals[panel][4 * r + row % 4];
        sums[r][row] = (total[row / 4] + total[row / 4 + kLanes / 2]) * kResultBoost;
      }
    }
    write_panel(product, panel, 0, kRows, sums[0]);
  }
}

void multiply_shifting_fp8(const Product& product) {
  static constexpr std::array kKernels{multiply_shifted<1>, multiply_shifted<kShiftedRows>};
  if (code_bits(product.weights.format) != 8 || product.x.rows > kShiftedRows) return multiply(product);
  kKernels[product.x.rows - 1](product);
}
