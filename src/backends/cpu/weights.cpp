#include "backends/cpu/weights.h"

#include <sys/mman.h>
#include <unistd.h>

#include <algorithm>
#include <vector>

#include "base/error.h"
#include "base/progress.h"

namespace sluice::cpu {
namespace {

constexpr int64_t kTaskBytes = 4 << 20;

int64_t row_bytes(const MatrixView& matrix) { return int64_t{matrix.cols} * code_bits(matrix.format) / 8; }

template <WeightFormat kFormat>
void synthesise_row(MatrixView matrix, int row, std::byte* codes) {
  // Known at compile time, these leave one hash for every eight codes.
  matrix.format = kFormat;
  matrix.codes = nullptr;
  matrix.cols = matrix.cols / 8 * 8;
  constexpr int kBits = code_bits(kFormat);
  for (int first = 0; first < matrix.cols; first += 8) {
    std::array<uint32_t, kBits / 4> words{};
#pragma GCC unroll 8
    for (int i = 0; i < 8; ++i) words[i * kBits / 32] |= matrix.code(row, first + i) << (i * kBits % 32);
    memcpy(codes + int64_t{first} / 8 * kBits, words.data(), sizeof words);
  }
}

// `codes` are `rows` rows as a checkpoint stores them.
template <WeightFormat kFormat>
void interleave(const std::byte* codes, int rows, int cols, std::byte* panel) {
  constexpr int64_t kUnit = unit_bytes(kFormat);
  constexpr int64_t kUnits = block_code_bytes(kFormat) / kPanelRows / kUnit;  // of one row in one block
  const int blocks = cols / kBlockCols;
  for (int64_t block = 0; block < blocks; ++block) {
    for (int64_t row = 0; row < rows; ++row) {
      const std::byte* from = codes + (row * blocks + block) * kUnits * kUnit;
      std::byte* to = panel + block * block_bytes(kFormat) + row * kUnit;
#pragma GCC unroll 16
      for (int unit = 0; unit < kUnits; ++unit) memcpy(to + unit * kPanelRows * kUnit, from + unit * kUnit, kUnit);
    }
  }
}

template <WeightFormat kFormat>
void pack_panel(const PackedMatrix& packed, int first_row, std::vector<std::byte>& scratch) {
  const MatrixView& matrix = *packed.source;
  const int rows = std::min(kPanelRows, matrix.rows - first_row);
  std::byte* panel = packed.panel_of(first_row);
  if (matrix.synthetic()) {
    scratch.resize(rows * row_bytes(matrix));
    for (int row = 0; row < rows; ++row)
      synthesise_row<kFormat>(matrix, first_row + row, &scratch[row * row_bytes(matrix)]);
  }
  interleave<kFormat>(matrix.synthetic() ? scratch.data() : matrix.codes + first_row * row_bytes(matrix), rows,
                      matrix.cols, panel);

  for (int col = 0; col < matrix.cols; col += kBlockCols) {
    std::byte* scales = panel + panel_bytes(kFormat, col) + block_code_bytes(kFormat);
    if constexpr (kFormat == WeightFormat::nvfp4) {
      for (int row = 0; row < rows; ++row) scales[row] = std::byte{matrix.nvfp4_scale(first_row + row, col)};
    } else if constexpr (kFormat == WeightFormat::fp8_block) {
      const float scale = matrix.group_scale(first_row, col);
      memcpy(scales, &scale, sizeof scale);
    }
  }
  const float shortfall = code_bits(kFormat) <= 8 ? kE4m3Shortfall : 1;
  for (int row = first_row; row < first_row + rows; ++row) packed.row_scales()[row] = matrix.row_scale(row) * shortfall;
}

// Unmaps the pages from this process. They stay in the page cache, and a later read maps them again.
void drop_pages(const std::byte* start, int64_t bytes) {
  const uintptr_t lead = reinterpret_cast<uintptr_t>(start) % sysconf(_SC_PAGESIZE);
  madvise(const_cast<std::byte*>(start - lead), lead + bytes, MADV_DONTNEED);
}

struct PackTask {
  const PackedMatrix* packed = nullptr;
  int first_row = 0;
  int rows = 0;
};

void pack(const PackTask& task) {
  const Matrix& matrix = *task.packed->source;
  std::vector<std::byte> scratch;
  with_format(matrix.format, [&]<WeightFormat kFormat>() {
    for (int row = 0; row < task.rows; row += kPanelRows)
      pack_panel<kFormat>(*task.packed, task.first_row + row, scratch);
  });
  if (!matrix.file_backed) return;
  drop_pages(matrix.codes + task.first_row * row_bytes(matrix), task.rows * row_bytes(matrix));
  if (matrix.format == WeightFormat::nvfp4) {
    const int64_t row_scales = matrix.cols / kNvfp4Group;
    drop_pages(matrix.scales + task.first_row * row_scales, task.rows * row_scales);
  }
}

}  // namespace

const PackedMatrix* Weights::add(const Matrix& matrix) {
  if (matrix.cols % kBlockCols != 0) {
    fail("{} has {} columns; the CPU kernels need a multiple of {}", matrix.name, matrix.cols, kBlockCols);
  }
  bytes_ += matrices_.emplace_back(PackedMatrix{&matrix}).bytes();
  return &matrices_.back();
}

void Weights::load(ThreadPool& pool) {
  std::byte* next = memory_.emplace(bytes_).data();
  std::vector<PackTask> tasks;
  int64_t code_bytes = 0;
  for (PackedMatrix& packed : matrices_) {
    packed.data = next;
    next += packed.bytes();
    code_bytes += packed.source->code_bytes();
    const int rows = static_cast<int>(ceil_div(kTaskBytes, kGroupPanels * packed.panel_bytes())) * kGroupRows;
    for (int row = 0; row < packed.rows(); row += rows)
      tasks.push_back({&packed, row, std::min(rows, packed.rows() - row)});
  }
  ProgressBar progress("Loading weights", code_bytes);
  pool.run(static_cast<int>(tasks.size()), [&](int task, int /*thread*/) {
    pack(tasks[task]);
    progress.advance(tasks[task].rows * row_bytes(*tasks[task].packed->source));
  });
}

}  // namespace sluice::cpu
