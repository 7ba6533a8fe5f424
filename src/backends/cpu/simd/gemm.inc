// Products in f32. Lanes run over a panel's rows and activations are broadcast, so no sum ever crosses lanes, and one
// row, a few rows and a prompt differ only in how many rows share each decoded weight.

// Staged rows lie in tiles whose heights differ by at most one. Within a tile the rows take turns, kBlockCols columns
// at a time.
int tile_start(int rows, int tile) { return ceil_div(tile * rows, ceil_div(rows, kTileRows)); }

struct StagedRow {
  float* data;
  int64_t height;  // of its tile

  SLUICE_INLINE float* at(int col) const { return data + col / kBlockCols * kBlockCols * height + col % kBlockCols; }
};

StagedRow locate(const Staged& staged, int row) {
  const int tile = row * ceil_div(staged.rows, kTileRows) / staged.rows;
  const int64_t first = tile_start(staged.rows, tile);
  return {staged.data + first * staged.cols + (row - first) * kBlockCols, tile_start(staged.rows, tile + 1) - first};
}

void stage(const float* x, const op::RmsNorm* norm, const Staged& to, int row) {
  const StagedRow staged = locate(to, row);
  const int cols = to.cols;
  const InputRow input = read_input(x, norm, cols);
  for (int i = 0; i < cols; i += kLanes) store(staged.at(i), input.at(i));
}

// Walks along Product::ahead, so as to cover a panel in all the passes over one.
struct Prefetcher {
  const std::byte* next;
  int64_t step;
  int64_t two_steps;  // unequal ones hop between two streams
};

// Columns in one turn of the inner loop, which prefetches a line of each panel.
constexpr int turn_cols(WeightFormat format) { return code_bits(format) == 8 ? 4 : 2; }

// A tile takes as many panels at once as leave it a quarter of the registers. All heights that can share a product
// count as the tallest.
constexpr int tile_panels(int rows) {
  const int height = 2 * rows >= kTileRows ? kTileRows : rows;
  return static_cast<int>(
      std::bit_floor<unsigned>(std::min(kGroupPanels, kRegisters * 3 / 4 / kPanelVectors / height)));
}

template <WeightFormat kFormat, int kRows>
void multiply_tile(const Product& product, int64_t first_row, int64_t first_panel, Prefetcher& prefetcher) {
  constexpr int kTurnCols = turn_cols(kFormat);
  constexpr int kPanels = tile_panels(kRows);
  constexpr int kVectors = kPanels * kPanelVectors;
  // Either all of a column's weights stay in registers while the activations pass, or the other way round.
  constexpr int kHeld = (kRows + 1) * kVectors < kRegisters ? kVectors : 1;
  constexpr bool kCrowded = (kRows + 2) * kVectors + 2 > kRegisters;
  // Where registers allow, a block's scale multiplies its sums and not each weight.
  constexpr bool kScalesSums = kFormat == WeightFormat::fp8_block && (2 * kRows + 2) * kVectors < kRegisters;
  constexpr bool kNear = kNearPrefetch && kRows == 1 && kFormat != WeightFormat::f16;  // pages come a whole one ahead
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
  for (; x < end; x += int64_t{kRows - 1} * kBlockCols, block += block_bytes(kFormat)) {
    Floats unscaled[kRows][kVectors]{};
    for (const std::byte* codes = block; codes < block + block_code_bytes(kFormat);
         codes += unit_offset(kFormat, 0, kTurnCols), x += kTurnCols) {
      SLUICE_UNROLL for (int panel = 0; panel < kPanels; ++panel) prefetch_lines<kNear>(ahead.next + panel * panel_stride, 1);
      ahead.next += ahead.step;
      if constexpr (kFormat == WeightFormat::f16 && kPanels == 1) ahead.step = ahead.two_steps - ahead.step;
      SLUICE_UNROLL for (int col = 0; col < kTurnCols; ++col) {
        // Reading a unit again for each of its columns saves the registers that would hold it.
        if constexpr (kCrowded) asm volatile("" : "+r"(codes));
        SLUICE_UNROLL for (int first = 0; first < kVectors; first += kHeld) {
          Floats weights[kHeld];
          SLUICE_UNROLL for (int i = 0; i < kHeld; ++i) {
            const int64_t panel = (first + i) / kPanelVectors * panel_stride;
            weights[i] = decode<kScalesSums ? WeightFormat::fp8 : kFormat>(block + panel, codes + panel, (first + i) % kPanelVectors * kLanes, col);
          }
          SLUICE_UNROLL for (int64_t r = 0; r < kRows; ++r) {
            const Floats activation = splat(x[r * kBlockCols + col]);
            SLUICE_UNROLL for (int i = 0; i < kHeld; ++i) accumulate((kScalesSums ? unscaled : sums)[r][first + i], activation, weights[i]);
          }
        }
      }
    }
    SLUICE_UNROLL for (int v = 0; v < (kScalesSums ? kVectors : 0); ++v) {
      const Floats scale = splat(load<float>(block + v / kPanelVectors * panel_stride + block_code_bytes(kFormat)));
      SLUICE_UNROLL for (int r = 0; r < kRows; ++r) accumulate(sums[r][v], scale, unscaled[r][v]);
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

// Within multiply_tile, this makes GCC spill a sum in the inner loop.
[[gnu::noinline]] void add_biases(const Product& product, int64_t first_row, int64_t end_row, int first_panel, int panels) {
  for (int col = first_panel * kPanelRows; col < (first_panel + panels) * kPanelRows; col += kLanes) {
    const Floats biases = load(product.biases + col);
    float* y = product.y + col;
    const int64_t stride = product.stride;
    for (int64_t row = first_row; row < end_row; ++row) store(y + row * stride, load(y + row * stride) + biases);
  }
}

template <WeightFormat kFormat, int... kLowerRows>
void multiply_tiles(const Product& product, std::integer_sequence<int, kLowerRows...> /*heights*/) {
  static constexpr std::array kTiles{multiply_tile<kFormat, kLowerRows + 1>...};
  const int rows = product.x.rows;
  const int tiles = ceil_div(rows, kTileRows);
  constexpr int kTurnBytes = block_bytes(kFormat) * turn_cols(kFormat) / kBlockCols;
  const int64_t step = ceil_div(kTurnBytes, tiles);
  for (int panel = 0; panel < product.weights.panels; panel += tile_panels(rows)) {
    const int64_t offset = panel * product.weights.panel_stride;
    Prefetcher prefetcher{product.ahead + offset, step, 2 * step};
    if (product.second_stream != 0) prefetcher = {product.ahead + offset / 2, product.second_stream, step};
    for (int tile = 0, first = 0; tile < tiles; ++tile) {
      const int end = tile_start(rows, tile + 1);
      kTiles[end - first - 1](product, first, panel, prefetcher);
      if (product.biases != nullptr) add_biases(product, first, end, panel, tile_panels(rows));
      first = end;
    }
  }
}

void multiply(const Product& product) {
  with_float_format(product.weights.format, [&]<WeightFormat kFormat>() {
    multiply_tiles<kFormat>(product, std::make_integer_sequence<int, kTileRows>());
  });
}

constexpr Multiplier kFloats{.tile_rows = kTileRows,
                             .block_elements = 64 << 10,
                             .stage = stage,
                             .multiply = multiply,
                             .tile_panels = tile_panels};
