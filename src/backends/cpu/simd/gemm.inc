// The one GEMM skeleton. Lanes run over a panel's rows and activations are broadcast, so no sum ever crosses lanes, and
// one row, a few rows and a prompt differ only in how many rows share each decoded weight.

constexpr int kPanelVectors = kPanelRows / kLanes;

// The weights of rows [row, row + kLanes) in column `col` of a block.
template <WeightFormat kFormat>
SLUICE_INLINE Floats decode(const std::byte* block, int64_t row, int64_t col) {
  using enum WeightFormat;
  constexpr int kUnitCols = 8 * unit_bytes(kFormat) / code_bits(kFormat);
  const std::byte* units = block + (col / kUnitCols * kPanelRows + row) * unit_bytes(kFormat);
  const std::byte* scales = block + block_code_bytes(kFormat);
  if constexpr (kFormat == f32) return load(units);
  if constexpr (kFormat == f16) return load_f16(units);
  if constexpr (kFormat == bf16)
    return as<Floats>(col % 2 == 0 ? load<Words>(units) << 16 : load<Words>(units) & 0xFFFF0000U);
  if constexpr (kFormat == fp8) return load_e4m3(units);
  if constexpr (kFormat == fp8_block) return load_e4m3(units) * load<float>(scales);
  if constexpr (kFormat == nvfp4) return decode_e2m1(load<Words>(units) >> (col % 8 * 4)) * load_e4m3(scales + row);
}

template <WeightFormat kFormat>
void expand_panel(const std::byte* block, int cols, float* to) {
  for (int first = 0; first < cols; first += kBlockCols, block += block_bytes(kFormat)) {
    Floats weights[kBlockCols];
    for (int row = 0; row < kPanelRows; row += kLanes) {
      SLUICE_UNROLL for (int col = 0; col < kBlockCols; ++col) weights[col] = decode<kFormat>(block, row, col);
      SLUICE_UNROLL for (int64_t col = 0; col < kBlockCols; ++col)
          store(to + (first + col) * kPanelRows + row, weights[col]);
    }
  }
}

void expand(WeightFormat format, const std::byte* panel, int cols, float* to) {
  with_format(format, [&]<WeightFormat kFormat>() { expand_panel<kFormat>(panel, cols, to); });
}

// Staged rows lie in tiles of nearly equal height. Within a tile the rows take turns, kBlockCols columns at a time.
int tile_height(int rows) { return ceil_div(rows, ceil_div(rows, kTileRows)); }

struct StagedRow {
  float* data;
  int64_t height;  // of its tile

  SLUICE_INLINE float* at(int col) const { return data + col / kBlockCols * kBlockCols * height + col % kBlockCols; }
};

StagedRow locate(const Staged& staged, int row) {
  const int64_t height = tile_height(staged.rows);
  const int64_t first = row / height * height;
  return {staged.data + first * staged.cols + (row - first) * kBlockCols, std::min(height, staged.rows - first)};
}

void stage(const float* x, const op::RmsNorm* norm, const Staged& to, int row) {
  const StagedRow staged = locate(to, row);
  const int cols = to.cols;
  const float* scales = norm != nullptr ? norm->scale.data() : nullptr;
  const float factor = norm != nullptr ? inverse_rms(x, cols, norm->eps) : 1;
  for (int i = 0; i < cols; i += kLanes) {
    store(staged.at(i), scales != nullptr ? load(x + i) * factor * load(scales + i) : load(x + i));
  }
}

// Walks over the next group at a pace that ends with the product.
struct Prefetcher {
  const std::byte* next;
  int64_t step;
};

// Columns in one turn of the inner loop.
constexpr int turn_cols(WeightFormat format) { return format == WeightFormat::nvfp4 ? 8 : 2; }

// A tile takes the whole group at once if its sums fit in registers.
constexpr int tile_panels(int rows) {
  return rows * kGroupPanels * kPanelVectors <= kRegisters * 3 / 4 ? kGroupPanels : 1;
}

template <WeightFormat kFormat, int kRows>
void multiply_tile(const Product& product, int64_t first_row, int64_t first_panel, Prefetcher& prefetcher) {
  constexpr int kTurnCols = turn_cols(kFormat);
  constexpr int kVectors = tile_panels(kRows) * kPanelVectors;
  // Either all of a column's weights stay in registers while the activations pass, or the other way round.
  constexpr int kHeld = (kRows + 1) * kVectors < kRegisters ? kVectors : 1;
  const int64_t panel_stride = product.weights.panel_stride;
  const std::byte* block = product.weights.data + first_panel * panel_stride;
  const float* x = product.x.data + first_row * product.x.cols;
  const float* const end = x + int64_t{kRows} * product.x.cols;
  const int64_t stride = product.stride;
  const int64_t corner = first_row * stride + first_panel * kPanelRows;
  float* y = product.y + corner;
  const float* addend = product.addend != nullptr ? product.addend + corner : nullptr;
  Prefetcher ahead = prefetcher;

  Floats sums[kRows][kVectors];
  SLUICE_UNROLL for (int r = 0; r < kRows; ++r) {
    __builtin_prefetch(y + r * stride, 1);
    if (addend != nullptr) __builtin_prefetch(addend + r * stride);
    SLUICE_UNROLL for (int v = 0; v < kVectors; ++v) sums[r][v] = Floats{};
  }
  for (; x < end; x += int64_t{kRows} * kBlockCols, block += block_bytes(kFormat)) {
    SLUICE_PRAGMA(GCC unroll 2) for (int64_t turn = 0; turn < kBlockCols / kTurnCols; ++turn) {
      __builtin_prefetch(ahead.next, 0, 2);
      ahead.next += ahead.step;
      SLUICE_UNROLL for (int i = 0; i < kTurnCols; ++i) {
        const int64_t col = turn * kTurnCols + i;
        SLUICE_UNROLL for (int first = 0; first < kVectors; first += kHeld) {
          Floats weights[kHeld];
          SLUICE_UNROLL for (int held = 0; held < kHeld; ++held) {
            const int v = first + held;
            weights[held] = decode<kFormat>(block + v / kPanelVectors * panel_stride, v % kPanelVectors * kLanes, col);
          }
          SLUICE_UNROLL for (int64_t r = 0; r < kRows; ++r) {
            SLUICE_UNROLL for (int held = 0; held < kHeld; ++held) {
              const int v = first + held;
              sums[r][v] = fma(splat(x[r * kBlockCols + col]), weights[held], sums[r][v]);
            }
          }
        }
      }
    }
  }
  prefetcher = ahead;

  const float* scales = product.weights.row_scales;
  SLUICE_UNROLL for (int64_t v = 0; v < kVectors; ++v) {
    const Floats factors = scales != nullptr ? load(scales + first_panel * kPanelRows + v * kLanes) : splat(1);
    SLUICE_UNROLL for (int r = 0; r < kRows; ++r) {
      const int64_t at = r * stride + v * kLanes;
      store(y + at, fma(sums[r][v], factors, addend != nullptr ? load(addend + at) : Floats{}));
    }
  }
}

template <WeightFormat kFormat, int... kLowerRows>
void multiply_tiles(const Product& product, std::integer_sequence<int, kLowerRows...> /*heights*/) {
  static constexpr std::array kTiles{multiply_tile<kFormat, kLowerRows + 1>...};
  const int rows = product.x.rows;
  const int height = tile_height(rows);
  const int panels = tile_panels(height);
  Prefetcher prefetcher{product.weights.data, 0};
  if (product.next != nullptr) {
    constexpr int kTurnBytes = block_bytes(kFormat) * turn_cols(kFormat) / kBlockCols;
    prefetcher = {product.next, ceil_div(panels * kTurnBytes, ceil_div(rows, height))};
  }
  for (int panel = 0; panel < kGroupPanels; ++panel) {
    for (int row = 0; row < rows; row += height) {
      const int count = std::min(height, rows - row);
      if (panel % tile_panels(count) == 0) kTiles[count - 1](product, row, panel, prefetcher);
    }
  }
}

void multiply(const Product& product) {
  with_format(product.weights.format, [&]<WeightFormat kFormat>() {
    multiply_tiles<kFormat>(product, std::make_integer_sequence<int, kTileRows>());
  });
}
