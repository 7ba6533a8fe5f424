#pragma once

#include <span>
#include <vector>

#include "backends/cpu/kernels.h"
#include "backends/cpu/team.h"
#include "backends/cpu/weights.h"

namespace sluice::cpu {

// Cuts any number of matrix products into tasks, and runs them as one parallel region. A task is a block of rows times
// as many panels as the kernel takes at once. Each thread stages the block that it works on for itself, which gathers
// and normalises the rows without a region of their own.
class Gemm {
 public:
  struct Input {
    const float* data = nullptr;
    int rows = 0;
    const op::RmsNorm* norm = nullptr;
    const int* gather = nullptr;  // which row of `data` each row is; absent, they are in order
  };

  // y = weight x + residual, or with `up`, y = silu(weight x) * (up x).
  struct Output {
    const PackedMatrix* weight = nullptr;
    const PackedMatrix* up = nullptr;
    float* y = nullptr;
    int64_t stride = 0;  // of y and residual
    const float* residual = nullptr;
  };

  static int64_t scratch_bytes(int cols);
  static int64_t most_jobs(int64_t matrices, int rows);

  Gemm(const Kernels& kernels, Team& team, int64_t most_jobs);

  // Queues the product of `input` with each of output(0) to output(outputs - 1).
  template <typename MakeOutput>
  void add(const Input& input, int outputs, const MakeOutput& output) {
    const int height = block_height(input.rows, output(0).weight->cols());
    for (int first = 0; first < input.rows; first += height) {
      ++blocks_;
      for (int i = 0; i < outputs; ++i) add_job(input, output(i), first, std::min(height, input.rows - first));
    }
  }

  void add(const Input& input, const Output& output) {
    add(input, 1, [&](int) { return output; });
  }

  void run();

 private:
  struct Job {
    Input input;
    Output output;
    int first_row = 0;
    int rows = 0;
    int panels = 0;     // of each task
    int64_t block = 0;  // unique to these rows of this input
    int first_task = 0;
  };

  struct alignas(kCacheLineBytes) StagedBlock {
    int64_t block = 0;
  };

  struct Scratch;

  int block_height(int rows, int cols) const;
  void add_job(const Input& input, const Output& output, int first_row, int rows);
  void stage(const Job& job, const Staged& x) const;
  void multiply(const PackedMatrix& matrix, int first_row, int panels, Product product) const;
  void run_task(const Job& job, const Staged& x, int task, Scratch& scratch) const;

  const Kernels& kernels_;
  Team& team_;
  std::vector<StagedBlock> staged_blocks_;  // what each thread's scratch holds
  std::vector<Job> jobs_;
  int tasks_ = 0;
  int64_t blocks_ = 0;
};

inline const op::RmsNorm* norm_of(const op::Operand& operand) { return operand.norm ? &*operand.norm : nullptr; }

}  // namespace sluice::cpu
