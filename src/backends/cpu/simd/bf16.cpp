#ifdef __x86_64__

#include "backends/cpu/simd/x86.h"

namespace sluice::cpu {
namespace {

SLUICE_BEGIN_TARGET("amx-tile,amx-bf16,avx512bf16,avx512f,avx512bw,avx2,fma,f16c")

// clang-format off
#include "backends/cpu/simd/avx512.inc"
#include "backends/cpu/simd/operands.inc"
#include "backends/cpu/simd/expand.inc"
// clang-format on

// An AMX tile is 16 lines: of activations, 32 columns of 16 rows; of weights, a panel's 32 columns.
constexpr int kTileRows = 16;
constexpr int kTileCols = 32;
constexpr int64_t kTileBytes = int64_t{kTileRows} * kLineBytes;

// Staged activations are tiles, those of the same rows together.
std::byte* staged_row(const Staged& x, int64_t row) {
  return reinterpret_cast<std::byte*>(x.data) + row / kTileRows * x.cols / kTileCols * kTileBytes +
         row % kTileRows * kLineBytes;
}

void stage(const float* x, const op::RmsNorm* norm, const Staged& to, int row) {
  const int cols = to.cols;
  const InputRow input = read_input(x, norm, cols);
  std::byte* line = staged_row(to, row);
  for (int i = 0; i < cols; i += kTileCols, line += kTileBytes) {
    store(line, _mm512_cvtne2ps_pbh(input.at(i + kLanes), input.at(i)));
  }
}

// One pass over some panels for some rows, which takes its turn at prefetching Product::ahead.
struct Pass {
  const std::byte* x;
  const std::byte* weights;
  int64_t panel_stride;
  int64_t bytes;  // of a panel, and of a tile's rows of x
  const std::byte* ahead;
  int ahead_bytes;  // for each tile of weights

  template <int kPanels>
  SLUICE_INLINE void prefetch(int64_t offset) const {
    const std::byte* from = ahead + offset / kTileBytes * ahead_bytes;
    for (int i = 0; i < ahead_bytes; i += kLineBytes) {
      SLUICE_UNROLL for (int panel = 0; panel < kPanels; ++panel) prefetch_lines(from + panel * panel_stride + i, 1);
    }
  }
};

// Runs kPass, which writes sums as [kPanels, kRows, kPanelRows], over all of a product.
template <int kRows, int kPanels, void (*kPass)(const Pass&, float*)>
void multiply_in_passes(const Product& product) {
  const int rows = product.x.rows;
  const int64_t panel_stride = product.weights.panel_stride;
  const int tiles = product.x.cols / kTileCols;
  const bool cached = product.ahead == product.weights.data;
  const int ahead_bytes = cached ? 0 : ceil_div(kTileRows, ceil_div(rows, kRows)) * kLineBytes;
  alignas(kLineBytes) float sums[kPanels][kRows * kPanelRows];
  for (int64_t panel = 0; panel < product.weights.panels; panel += kPanels) {
    for (int64_t first = 0; first < rows; first += kRows) {
      const int height = std::min<int>(kRows, rows - first);
      for (int64_t r = first; r < first + height; ++r) {
        SLUICE_UNROLL for (int64_t i = panel; i < panel + kPanels; ++i) {
          __builtin_prefetch(product.y + r * product.stride + i * kPanelRows, 1);
          if (product.addend != nullptr) __builtin_prefetch(product.addend + r * product.stride + i * kPanelRows);
        }
      }
      kPass({.x = staged_row(product.x, first),
             .weights = product.weights.data + panel * panel_stride,
             .panel_stride = panel_stride,
             .bytes = tiles * kTileBytes,
             .ahead = product.ahead + panel * panel_stride + first / kRows * tiles * ahead_bytes,
             .ahead_bytes = ahead_bytes},
            sums[0]);
      for (int i = 0; i < kPanels; ++i) write_panel(product, panel + i, first, height, sums[i]);
    }
  }
}

// AVX-512 BF16.

constexpr int kDotRows = 8;

void dot_pass(const Pass& pass, float* sums) {
  const Pass p = pass;
  Floats totals[2][kDotRows]{};
  for (int64_t tile = 0; tile < p.bytes; tile += kTileBytes) {
    p.prefetch<2>(tile);
    for (int64_t pair = 0; pair < kTileCols / 2; ++pair) {
      const std::byte* units = p.weights + tile + pair * kLineBytes;
      const __m512bh weights[2]{load<__m512bh>(units), load<__m512bh>(units + p.panel_stride)};
      SLUICE_UNROLL for (int64_t r = 0; r < kDotRows; ++r) {
        const auto x = as<__m512bh>(splat_quad(reinterpret_cast<const int8_t*>(p.x + tile + r * kLineBytes), pair));
        SLUICE_UNROLL for (int i = 0; i < 2; ++i) totals[i][r] = _mm512_dpbf16_ps(totals[i][r], weights[i], x);
      }
    }
  }
  SLUICE_UNROLL for (int64_t i = 0; i < 2 * kDotRows; ++i) store(sums + i * kLanes, totals[i / kDotRows][i % kDotRows]);
}

constexpr Bf16Kernels kDots{.multiplier = {.tile_rows = kTileRows,
                                           .block_elements = 256 << 10,
                                           .stage = stage,
                                           .multiply = multiply_in_passes<kDotRows, 2, dot_pass>,
                                           .tile_panels = [](int) { return 2; }},
                            .expand = expand<WeightFormat::bf16>,
                            .bf16_rows = 13,
                            .fp8_rows = 16,
                            .integer_rows = kMostBlockRows + 1};

// AMX. Tiles 0 to 3 hold sums. GCC's tile intrinsics do not tell it which memory they touch, hence the fences.

SLUICE_INLINE void fence() { asm volatile("" ::: "memory"); }

SLUICE_INLINE void zero_sums() {
  fence();
  _tile_zero(0);
  _tile_zero(1);
  _tile_zero(2);
  _tile_zero(3);
}

SLUICE_INLINE void store_sums(float* sums) {
  constexpr int64_t kFloats = kTileBytes / 4;
  _tile_stored(0, sums, kLineBytes);
  _tile_stored(1, sums + kFloats, kLineBytes);
  _tile_stored(2, sums + 2 * kFloats, kLineBytes);
  _tile_stored(3, sums + 3 * kFloats, kLineBytes);
  fence();
}

// One tile of rows and four panels.
void flat_pass(const Pass& pass, float* sums) {
  const Pass p = pass;
  zero_sums();
  for (int64_t tile = 0; tile < p.bytes; tile += kTileBytes) {
    p.prefetch<4>(tile);
    _tile_loadd(4, p.x + tile, kLineBytes);
    _tile_loadd(5, p.weights + tile, kLineBytes);
    _tile_dpbf16ps(0, 4, 5);
    _tile_loadd(6, p.weights + p.panel_stride + tile, kLineBytes);
    _tile_dpbf16ps(1, 4, 6);
    _tile_loadd(7, p.weights + 2 * p.panel_stride + tile, kLineBytes);
    _tile_dpbf16ps(2, 4, 7);
    _tile_loadd(5, p.weights + 3 * p.panel_stride + tile, kLineBytes);
    _tile_dpbf16ps(3, 4, 5);
  }
  store_sums(sums);
}

// Two tiles of rows and two panels. Activations are streamed, so that weights may stay in the first-level cache.
void square_pass(const Pass& pass, float* sums) {
  const Pass p = pass;
  zero_sums();
  for (int64_t tile = 0; tile < p.bytes; tile += kTileBytes) {
    p.prefetch<2>(tile);
    _tile_stream_loadd(4, p.x + tile, kLineBytes);
    _tile_loadd(6, p.weights + tile, kLineBytes);
    _tile_dpbf16ps(0, 4, 6);
    _tile_loadd(7, p.weights + p.panel_stride + tile, kLineBytes);
    _tile_dpbf16ps(2, 4, 7);
    _tile_stream_loadd(5, p.x + p.bytes + tile, kLineBytes);
    _tile_dpbf16ps(1, 5, 6);
    _tile_dpbf16ps(3, 5, 7);
  }
  store_sums(sums);
}

// The operand of LDTILECFG.
struct alignas(64) TileShapes {
  uint8_t palette = 1;
  uint8_t reserved[15]{};
  uint16_t line_bytes[16]{64, 64, 64, 64, 64, 64, 64, 64};
  uint8_t lines[16]{16, 16, 16, 16, 16, 16, 16, 16};
};

int tile_panels(int rows) { return rows <= kTileRows ? 4 : 2; }

void multiply_tiles(const Product& product) {
  static constexpr TileShapes kShapes;
  _tile_loadconfig(&kShapes);
  if (product.x.rows <= kTileRows) {
    multiply_in_passes<kTileRows, 4, flat_pass>(product);
  } else {
    multiply_in_passes<2 * kTileRows, 2, square_pass>(product);
  }
  _tile_release();
}

constexpr Bf16Kernels kTiles{.multiplier = {.tile_rows = 2 * kTileRows,
                                            .block_elements = 320 << 10,
                                            .stage = stage,
                                            .multiply = multiply_tiles,
                                            .tile_panels = tile_panels},
                             .expand = expand<WeightFormat::bf16>,
                             .bf16_rows = 4,
                             .fp8_rows = 8,
                             .integer_rows = 17};

SLUICE_END_TARGET

}  // namespace

const Bf16Kernels& avx512_bf16_kernels() { return kDots; }
const Bf16Kernels& amx_kernels() { return kTiles; }

}  // namespace sluice::cpu

#endif
