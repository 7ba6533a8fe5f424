#pragma once

#include "backends/cuda/kernels/gemm.h"
#include "backends/cuda/kernels/step_view.h"

// What a mixture of experts needs beside its GEMMs.
namespace sluice::cuda {

struct Queue;

constexpr int kMaxExperts = 512;
constexpr int kMaxChoices = 16;  // of a row, with the shared expert

constexpr int kCounterStride = 8;  // between the experts' counters, to spread them over L2

// A row's choice of one expert. Its row in the experts' activations is starts[expert] + rank.
struct Choice {
  int expert;
  int rank;
  float weight;
};

// Chooses experts and lists each expert's rows. The shared expert, if any, is every row's last choice.
struct Route {
  StepView step;
  int rows = 0;
  const float* logits = nullptr;  // the shared expert's gate follows the experts'
  int stride = 0;
  int experts = 0;
  int top_k = 0;
  bool renormalise = false;
  bool shared = false;
  bool shared_gated = false;
  bool shared_grouped = false;  // it runs with the others, as expert number `experts`
  int group_tokens = 1;

  Choice* choices = nullptr;  // [rows, top_k + shared]
  int* gather = nullptr;      // [experts + 1, rows]
  int* starts = nullptr;      // [experts + 1]; the shared expert's rows come first
  TokenGroup* groups = nullptr;
  int* group_count = nullptr;
  unsigned* counters = nullptr;  // zero between launches
};

// output = residual + the weighted sum of each row's experts.
struct Combine {
  StepView step;
  int rows = 0;
  int width = 0;
  int choices_per_row = 0;
  const Choice* choices = nullptr;
  const int* starts = nullptr;
  const Bf16* expert_outputs = nullptr;
  const Bf16* residual = nullptr;
  Bf16* output = nullptr;
  Staging norm;
};

void launch(const Route& arguments, const Queue& queue);
void launch(const Combine& arguments, const Queue& queue);

}  // namespace sluice::cuda
