#pragma once

#include "backends/cuda/kernels/gemm.h"
#include "backends/cuda/kernels/step_view.h"

// Kernels that make rows without a GEMM.
namespace sluice::cuda {

struct Queue;

// A row of some width for each of the step's.
struct RowArray {
  std::byte* data = nullptr;
  int stride = 0;     // a multiple of 4
  bool wide = false;  // f32 instead of bf16

  RowArray from(int64_t column) const { return {data + column * (wide ? 4 : 2), stride, wide}; }
};

// op::Embed and op::Features.
struct Embed {
  enum class By : uint8_t { token, position, type, nothing };

  StepView step;
  int rows = 0;
  int width = 0;
  By by = By::token;
  PackedMatrix table;
  int first_feature = -1;  // unless it is negative, a row with features takes those from this one on instead
  const Bf16* residual = nullptr;
  RowArray output;
  Staging norm;
};

constexpr int kMaxJoinWidth = 8192;

// See op::Join.
struct Join {
  struct Norm {
    const float* scale = nullptr;  // none without it
    float eps = 0;
  };

  StepView step;
  int rows = 0;
  bool upkeep = false;
  PackedMatrix table;
  const Bf16* hidden = nullptr;
  int hidden_width = 0;
  Norm token_norm, operand_norm, hidden_norm;
  Bf16* carried = nullptr;  // by slot, after the operand's norm
  Bf16* output = nullptr;
};

// Stages a value for a norm that its producer did not.
struct Stage {
  StepView step;
  int rows = 0;
  int width = 0;
  const Bf16* input = nullptr;
  Staging norm;
};

// Gathers each row's columns for a matrix in act-order: output[c] = input[order[c]].
struct ReorderInputs {
  const Bf16* input = nullptr;
  int rows = 0;
  int width = 0;
  const int32_t* order = nullptr;
  Bf16* output = nullptr;
};

// One source of op::Pool.
struct Pool {
  StepView step;
  int rows = 0;
  int width = 0;
  int first = 0;  // of its columns in a vector
  RowArray source;
};

void launch(const Pool& arguments, const Queue& queue);
void launch(const Embed& arguments, const Queue& queue);
void launch(const Join& arguments, const Queue& queue);
void launch(const Stage& arguments, const Queue& queue);
void launch(const ReorderInputs& arguments, const Queue& queue);

}  // namespace sluice::cuda
