#include "backends/cpu/gemm.h"

#include <algorithm>
#include <utility>

namespace sluice::cpu {
namespace {

// A block of rows aims to fill half of a small second-level cache. Its bounds are multiples of every tile's height.
constexpr int kBlockFloats = 64 << 10;
constexpr int kFewestBlockRows = 48;
constexpr int kMostBlockRows = 192;

int most_block_rows(int cols) { return std::clamp(kBlockFloats / cols / 24 * 24, kFewestBlockRows, kMostBlockRows); }

}  // namespace

// Followed by the staged rows.
struct alignas(kCacheLineBytes) Gemm::Scratch {
  std::array<float, size_t{kMostBlockRows} * kGroupRows> first, second;
};

int64_t Gemm::scratch_bytes(int cols) { return int64_t{sizeof(Scratch)} + int64_t{most_block_rows(cols)} * cols * 4; }

int64_t Gemm::most_jobs(int64_t matrices, int rows) { return matrices * ceil_div(rows, kFewestBlockRows); }

Gemm::Gemm(const Kernels& kernels, Team& team, int64_t most_jobs)
    : kernels_(kernels), team_(team), staged_blocks_(team.pool().threads()) {
  jobs_.reserve(most_jobs);
}

int Gemm::block_height(int rows, int cols) const {
  return round_up(ceil_div(rows, ceil_div(rows, most_block_rows(cols))), kernels_.tile_rows);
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

void Gemm::run_task(const Job& job, const Staged& x, int group, Scratch& scratch) const {
  const Output& output = job.output;
  const int first_col = group * kGroupRows;
  const int width = std::min(kGroupRows, output.weight->rows() - first_col);
  const int64_t corner = job.first_row * output.stride + first_col;
  float* y = output.y + corner;
  const float* residual = output.residual != nullptr ? output.residual + corner : nullptr;

  // Few rows keep memory busy by themselves, and prefetching only gets in their way.
  const auto ahead = [&](const PackedMatrix* matrix, int index) {
    return x.rows > 2 ? matrix->group(index).data : nullptr;
  };
  const Group weights = output.weight->group(group);
  const std::byte* next = ahead(output.weight, group + 1);

  if (output.up != nullptr) {
    kernels_.multiply({x, weights, scratch.first.data(), kGroupRows, nullptr, ahead(output.up, group)});
    kernels_.multiply({x, output.up->group(group), scratch.second.data(), kGroupRows, nullptr, next});
    for (int64_t row = 0; row < x.rows; ++row) {
      kernels_.gate_with_silu(&scratch.second[row * kGroupRows], &scratch.first[row * kGroupRows], width,
                              y + row * output.stride);
    }
  } else if (width == kGroupRows) {
    kernels_.multiply({x, weights, y, output.stride, residual, next});
  } else {
    kernels_.multiply({x, weights, scratch.first.data(), kGroupRows});
    for (int64_t row = 0; row < x.rows; ++row) {
      for (int col = 0; col < width; ++col) {
        const int64_t at = row * output.stride + col;
        y[at] = scratch.first[row * kGroupRows + col] + (residual != nullptr ? residual[at] : 0);
      }
    }
  }
}

}  // namespace sluice::cpu
