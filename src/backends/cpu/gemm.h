#pragma once

#include <span>
#include <vector>

#include "backends/cpu/kernels.h"
#include "backends/cpu/team.h"
#include "backends/cpu/weights.h"
#include "tensor/precision.h"

namespace sluice::cpu {

// Cuts any number of matrix products into tasks, and runs them as one parallel region. A task is a block of rows times
// as many panels as the kernel takes at once. Each thread stages the block that it works on for itself, which gathers,
// normalises and rounds the rows without a region of their own.
class Gemm {
 public:
  struct Input {
    const float* data = nullptr;
    int rows = 0;
    const op::RmsNorm* norm = nullptr;
    const int* gather = nullptr;  // which row of `data` each row is; absent, they are in order
    int64_t stride = 0;           // of `data`; 0 if its rows are adjacent
  };

  // y = activation(weight x + bias) * (up x + up_bias), or with neither `up` nor activation, weight x + bias +
  // residual.
  struct Output {
    const PackedMatrix* weight = nullptr;
    const PackedMatrix* up = nullptr;
    float* y = nullptr;
    int64_t stride = 0;  // of y and residual
    const float* residual = nullptr;
    Activation activation = Activation::none;
    const float *bias = nullptr, *up_bias = nullptr;
  };

  static int64_t scratch_bytes(int cols);
  static int64_t most_jobs(int64_t matrices, int rows);

  Gemm(const Kernels& kernels, const Precision& precision, Team& team, int64_t most_jobs);

  // Queues the product of `input` with each of output(0) to output(outputs - 1).
  template <typename MakeOutput>
  void add(const Input& input, int outputs, const MakeOutput& output) {
    const int height = block_height(input.rows, *output(0).weight);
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
  struct Method {
    const Multiplier* multiplier = nullptr;
    Expander expand = nullptr;  // if the multiplier cannot read the weights as they are, or is faster this way
  };

  struct Job {
    Input input;
    Output output;
    int first_row = 0;
    int rows = 0;
    std::array<Method, 2> methods;  // for `weight` and `up`
    int panels = 0;                 // of each task
    int64_t block = 0;              // unique to these rows of this input
    int first_task = 0;
  };

  // What lies in a staging area.
  struct Staging {
    int64_t block = 0;
    decltype(Multiplier::stage) stage = nullptr;
    const std::vector<int32_t>* order = nullptr;

    bool operator==(const Staging&) const = default;
  };

  // The second area is for an `up` that cannot share the first.
  struct alignas(kCacheLineBytes) Stagings {
    std::array<Staging, 2> areas;
  };

  class Task;

  Method method_for(const PackedMatrix& matrix, int rows) const;
  int block_height(int rows, const PackedMatrix& matrix) const;
  void add_job(const Input& input, const Output& output, int first_row, int rows);

  const Kernels& kernels_;
  const Bf16Kernels* bf16_;  // if the processor has them and the precision allows them
  bool int8_;
  Team& team_;
  std::vector<Stagings> stagings_;  // of each thread
  std::vector<Job> jobs_;
  int tasks_ = 0;
  int64_t blocks_ = 0;
};

inline const float* data_or_none(const std::vector<float>& values, int64_t first = 0) {
  return values.empty() ? nullptr : values.data() + first;
}

inline const op::RmsNorm* norm_of(const op::Operand& operand) { return operand.norm ? &*operand.norm : nullptr; }

}  // namespace sluice::cpu
