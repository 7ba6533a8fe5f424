#include "backends/cpu/gemm.h"

#include <algorithm>
#include <utility>

namespace sluice::cpu {
namespace {

// A block of rows aims to fill half of a small second-level cache. Its bounds are multiples of every tile's height.
constexpr int kBlockFloats = 64 << 10;
constexpr int kFewestBlockRows = 48;
constexpr int kMostBlockRows = 192;

// From this many rows on, decoding 4- and 8-bit codes once for all tiles beats decoding them in each.
constexpr int kExpandingRows = 16;

// How far a single pass over the weights prefetches.
constexpr int64_t kOneRowLead = 512;
constexpr int64_t kFewRowsLead = 1536;

int most_block_rows(int cols) { return std::clamp(kBlockFloats / cols / 24 * 24, kFewestBlockRows, kMostBlockRows); }

}  // namespace

// Followed by the staged rows, then by an expanded group.
struct alignas(kCacheLineBytes) Gemm::Scratch {
  std::array<float, size_t{kMostBlockRows} * kGroupRows> first, second;
};

int64_t Gemm::scratch_bytes(int cols) {
  return int64_t{sizeof(Scratch)} + int64_t{most_block_rows(cols) + kGroupRows} * cols * 4;
}

int64_t Gemm::most_jobs(int64_t matrices, int rows) { return matrices * ceil_div(rows, kFewestBlockRows); }

Gemm::Gemm(const Kernels& kernels, Team& team, int64_t most_jobs)
    : kernels_(kernels), team_(team), staged_blocks_(team.pool().threads()) {
  jobs_.reserve(most_jobs);
}

int Gemm::block_height(int rows, int cols) const {
  return round_up(ceil_div(rows, ceil_div(rows, most_block_rows(cols))), kernels_.tile_rows);
}

void Gemm::add_job(const Input& input, const Output& output, int first_row, int rows) {
  jobs_.push_back({input, output, first_row, rows, kernels_.tile_panels(rows), blocks_, tasks_});
  tasks_ += output.weight->groups() * kGroupPanels / jobs_.back().panels;
}

void Gemm::run() {
  team_.pool().run(tasks_, [this](int task, int thread) {
    const Job& job = *(std::ranges::upper_bound(jobs_, task, {}, &Job::first_task) - 1);
    auto* scratch = reinterpret_cast<Scratch*>(team_.scratch(thread));
    const Staged x{reinterpret_cast<float*>(scratch + 1), job.rows, job.output.weight->cols()};
    if (std::exchange(staged_blocks_[thread].block, job.block) != job.block) stage(job, x);
    run_task(job, x, task - job.first_task, *scratch);
  });
  jobs_.clear();
  tasks_ = 0;
}

void Gemm::stage(const Job& job, const Staged& x) const {
  for (int row = 0; row < job.rows; ++row) {
    const int64_t source = job.input.gather != nullptr ? job.input.gather[job.first_row + row] : job.first_row + row;
    kernels_.stage(job.input.data + source * x.cols, job.input.norm, x, row);
  }
}

void Gemm::multiply(const PackedMatrix& matrix, int first_row, int panels, Product product) const {
  Group& group = product.weights = matrix.group_of(first_row, panels);
  const int rows = product.x.rows;
  product.ahead = group.data + (rows == 1                    ? kOneRowLead
                                : rows <= kernels_.tile_rows ? kFewRowsLead
                                                             : matrix.panel_bytes());
  if (code_bits(group.format) <= 8 && rows >= kExpandingRows) {
    const int64_t cols = matrix.cols();
    float* expanded = product.x.data + rows * cols;
    for (int panel = 0; panel < panels; ++panel) {
      kernels_.expand(group.format, group.data + panel * group.panel_stride, matrix.cols(),
                      expanded + cols * kPanelRows * panel);
    }
    product.ahead = reinterpret_cast<const std::byte*>(expanded);
    group = {WeightFormat::f32, product.ahead, panel_bytes(WeightFormat::f32, matrix.cols()), panels, group.row_scales};
  }
  kernels_.multiply(product);
}

void Gemm::run_task(const Job& job, const Staged& x, int task, Scratch& scratch) const {
  const Output& output = job.output;
  // Neighbouring tasks continue the same streams.
  const int groups = output.weight->groups();
  const int task_cols = job.panels * kPanelRows;
  const int first_col = task % groups * kGroupRows + task / groups * task_cols;
  const int width = std::min(task_cols, output.weight->rows() - first_col);
  if (width <= 0) return;
  const int64_t corner = job.first_row * output.stride + first_col;
  float* y = output.y + corner;
  const float* residual = output.residual != nullptr ? output.residual + corner : nullptr;

  if (output.up != nullptr) {
    multiply(*output.weight, first_col, job.panels, {.x = x, .y = scratch.first.data(), .stride = task_cols});
    multiply(*output.up, first_col, job.panels, {.x = x, .y = scratch.second.data(), .stride = task_cols});
    for (int64_t row = 0; row < x.rows; ++row) {
      kernels_.gate_with_silu(&scratch.second[row * task_cols], &scratch.first[row * task_cols], width,
                              y + row * output.stride);
    }
  } else if (width == task_cols) {
    multiply(*output.weight, first_col, job.panels, {.x = x, .y = y, .stride = output.stride, .addend = residual});
  } else {
    multiply(*output.weight, first_col, job.panels, {.x = x, .y = scratch.first.data(), .stride = task_cols});
    for (int64_t row = 0; row < x.rows; ++row) {
      for (int col = 0; col < width; ++col) {
        const int64_t at = row * output.stride + col;
        y[at] = scratch.first[row * task_cols + col] + (residual != nullptr ? residual[at] : 0);
      }
    }
  }
}

}  // namespace sluice::cpu
