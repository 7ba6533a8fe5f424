#include "backends/cpu/weights.h"

#include <algorithm>
#include <span>
#include <vector>

#include "backends/cpu/pace.h"
#include "base/progress.h"
#include "runtime/support.h"
#include "tensor/rows.h"

namespace sluice::cpu {
namespace {

constexpr int64_t kTaskBytes = 4 << 20;

// A page fault maps up to 2 MiB around itself, and so brings back what earlier tasks have released. They are released
// again this many tasks later, and at the end.
constexpr int kReleaseLag = 32;

// A task's buffers.
struct Scratch {
  RowBuffer rows, synthetic;
  std::vector<Chunk> chunks;
};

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

template <WeightFormat kFormat>
const std::byte* stored_codes(const MatrixView& rows, RowBuffer& buffer) {
  if (!rows.synthetic()) return rows.codes;
  buffer.resize(rows.code_bytes());
  for (int row = 0; row < rows.rows; ++row) synthesise_row<kFormat>(rows, row, &buffer[row * rows.row_bytes()]);
  return buffer.data();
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
void pack_floats(const MatrixView& rows, std::byte* panel, Scratch& scratch) {
  interleave<kFormat>(stored_codes<kFormat>(rows, scratch.synthetic), rows.rows, rows.cols, panel);
  for (int col = 0; kFormat == WeightFormat::fp8_block && col < rows.cols; col += kBlockCols) {
    const float scale = rows.group_scale(0, col);
    memcpy(panel + panel_bytes(kFormat, col) + block_code_bytes(kFormat), &scale, sizeof scale);
  }
}

// The group scales of these chunks are E4M3.
void unpack_nvfp4(const MatrixView& rows, const std::byte* codes, int row, std::vector<Chunk>& chunks) {
  codes += row * rows.row_bytes();
  int col = 0;
  for (Chunk& chunk : chunks) {
    const auto pairs = load_unaligned<std::array<uint8_t, kChunkCols / 2>>(codes + col / 2);
    for (size_t i = 0; i < pairs.size(); ++i) {
      chunk.codes[2 * i] = pairs[i] & 15;
      chunk.codes[2 * i + 1] = pairs[i] >> 4;
    }
    for (int8_t& scale : chunk.group_scales) {
      scale = static_cast<int8_t>(rows.nvfp4_scale(row, std::exchange(col, col + kNvfp4Group)));
    }
  }
}

void pack_levels(const MatrixView& rows, const CodedLayout& layout, std::byte* panel, Scratch& scratch) {
  const int count = rows.cols / kChunkCols;
  scratch.chunks.resize(count);
  const std::byte* nvfp4 = is_coded(rows.format) ? nullptr : stored_codes<WeightFormat::nvfp4>(rows, scratch.synthetic);
  for (int row = 0; row < rows.rows; ++row) {
    if (nvfp4 != nullptr) {
      unpack_nvfp4(rows, nvfp4, row, scratch.chunks);
    } else {
      unpack_chunks(rows, row, 0, count, scratch.chunks.data());
    }
    layout.pack_row(scratch.chunks.data(), count, row, panel);
  }
}

// What the row scales make up for: kernels read E4M3 too small, and E2M1 doubled.
float shortfall(WeightFormat format) {
  using enum WeightFormat;
  return format == nvfp4 ? kE4m3Shortfall / 2 : format == fp8 || format == fp8_block ? kE4m3Shortfall : 1;
}

void pack_panel(const PackedMatrix& packed, int first_row, Scratch& scratch) {
  const MatrixView rows =
      read_rows(*packed.source, first_row, std::min(kPanelRows, packed.rows - first_row), scratch.rows);
  std::byte* panel = packed.panel_of(first_row);
  if (packed.coded) {
    pack_levels(rows, *packed.coded, panel, scratch);
  } else {
    with_float_format(rows.format, [&]<WeightFormat kFormat>() { pack_floats<kFormat>(rows, panel, scratch); });
  }
  for (int row = 0; row < rows.rows; ++row) {
    packed.row_scales[first_row + row] = rows.row_scale(row) * shortfall(rows.format);
  }
}

struct PackTask {
  const PackedMatrix* packed = nullptr;
  int first_row = 0;
  int rows = 0;
};

void pack(const PackTask& task) {
  Scratch scratch;
  for (int row = 0; row < task.rows; row += kPanelRows) pack_panel(*task.packed, task.first_row + row, scratch);
}

void release(const PackTask& task) { release_rows(*task.packed->source, task.first_row, task.rows); }

// Of matrices that share their streams. Returns their end.
std::byte* lay_out(std::span<PackedMatrix* const> matrices, std::byte* start) {
  int64_t group_stride = 0;
  for (PackedMatrix* packed : matrices)
    packed->data = start + std::exchange(group_stride, group_stride + packed->group_bytes());
  const int64_t groups = matrices.front()->groups(), stream_bytes = round_up(groups * group_stride, kCacheLineBytes);
  auto* scales = reinterpret_cast<float*>(start + matrices.front()->streams * stream_bytes);
  for (PackedMatrix* packed : matrices) {
    packed->group_stride = group_stride;
    packed->stream_bytes = stream_bytes;
    packed->row_scales = std::exchange(scales, scales + groups * kGroupRows);
  }
  return reinterpret_cast<std::byte*>(scales);
}

}  // namespace

PackedMatrix::PackedMatrix(const Matrix& matrix)
    : source(&matrix),
      input_order(matrix.input_order.get()),
      format(matrix.format),
      rows(matrix.rows),
      cols(matrix.cols),
      streams(streams_for(format)) {
  if (has_integer_levels(format)) coded.emplace(matrix);
  panel_bytes = coded ? coded->panel_bytes(cols) : cpu::panel_bytes(format, cols);
}

const PackedMatrix* Weights::add(const Matrix& matrix, const PackedMatrix* gate) {
  if (const int multiple = has_integer_levels(matrix.format) ? kChunkCols : kBlockCols; matrix.cols % multiple != 0) {
    throw Unsupported(
        format("{} has {} columns; the CPU kernels need a multiple of {}", matrix.name, matrix.cols, multiple));
  }
  const bool follows = gate != nullptr && gate == &matrices_.back();
  PackedMatrix& packed = matrices_.emplace_back(matrix);
  packed.shares_streams = follows && gate->rows == packed.rows && gate->streams == packed.streams;
  bytes_ += packed.bytes();
  return &packed;
}

void Weights::load(ThreadPool& pool) {
  std::byte* next = memory_.emplace(bytes_).data();
  for (auto packed = matrices_.begin(); packed != matrices_.end();) {
    std::vector sharing{&*packed};
    while (++packed != matrices_.end() && packed->shares_streams) sharing.push_back(&*packed);
    next = lay_out(sharing, next);
  }
  std::vector<PackTask> tasks;
  int64_t code_bytes = 0;
  for (const PackedMatrix& packed : matrices_) {
    code_bytes += packed.source->code_bytes();
    const int rows = static_cast<int>(ceil_div(kTaskBytes, kGroupPanels * packed.panel_bytes)) * kGroupRows;
    for (int row = 0; row < packed.rows; row += rows)
      tasks.push_back({&packed, row, std::min(rows, packed.rows - row)});
  }
  ProgressBar progress("Loading weights", code_bytes);
  pool.run(static_cast<int>(tasks.size()), [&](int task, int /*thread*/) {
    pack(tasks[task]);
    release(tasks[task]);
    if (task >= kReleaseLag) release(tasks[task - kReleaseLag]);
    progress.advance(tasks[task].rows * tasks[task].packed->source->row_bytes());
  });
  std::ranges::for_each(tasks, release);
}

}  // namespace sluice::cpu
