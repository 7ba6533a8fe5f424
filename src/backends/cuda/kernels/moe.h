#pragma once

#include "backends/cuda/kernels/gemm.h"
#include "backends/cuda/kernels/step_view.h"
#include "runtime/activation.h"

// A mixture of experts runs in one of three ways, from the fewest rows to the most: the router and ExpertStrips twice;
// Experts and Combine; or the router, Route, two grouped GEMMs and Combine.
namespace sluice::cuda {

struct Queue;

constexpr int kMaxExperts = 512;
constexpr int kMaxChoices = 16;  // of a row, with the shared expert
constexpr int kMaxExpertGroups = 32;

constexpr int kCounterStride = 8;  // between the experts' counters, to spread them over L2

constexpr int kAbsent = -1;  // an expert of another rank

// How a row chooses; see op::Moe. The shared expert, if any, is its last choice.
struct Routing {
  float* logits = nullptr;  // the shared expert's gate follows the experts'
  int stride = 0;
  int experts = 0;
  int first_held = 0, held = 0;  // a Choice counts among these, and gives the shared expert the number `held`
  int top_k = 0;
  bool renormalise = false;
  bool shared = false;
  bool shared_gated = false;
  bool sigmoid = false;
  const float* bias = nullptr;
  int groups = 1, top_groups = 1, group_best = 1;

  SLUICE_PORTABLE int choices() const { return top_k + shared; }
};

// A row's choice of one expert. Its row in the experts' activations is starts[expert] + rank.
struct Choice {
  int expert;
  int rank;
  float weight;
};

// Chooses experts and lists each expert's rows.
struct Route : Routing {
  StepView step;
  int rows = 0;
  bool shared_grouped = false;  // it runs with the others
  int group_tokens = 1;

  Choice* chosen = nullptr;  // [rows, choices()]
  int* gather = nullptr;     // [held + 1, rows]
  int* starts = nullptr;     // [held + 1]; the shared expert's rows come first
  TokenGroup* token_groups = nullptr;
  int* group_count = nullptr;
  unsigned* counters = nullptr;  // zero between launches
};

// Between the grouped GEMMs, for experts that the first one's epilogue cannot finish.
struct ActivateExperts {
  StepView step;
  int rows = 0;
  const Choice* chosen = nullptr;  // without it, there is one expert for all rows
  const int* starts = nullptr;
  int choices_per_row = 1;
  int served = 1;  // of a row's choices
  int width = 0;
  bool gated = false;  // gate and up alternate in `input`
  Activation activation = Activation::none;
  const Bf16* input = nullptr;
  const float* biases = nullptr;
  Bf16* output = nullptr;
};

// One of the matrices that Experts multiplies by. An item is a run of its strips, by a group of up to eight rows.
struct alignas(16) ExpertsPhase {
  enum Kind : uint8_t { kRouter, kSharedUp, kUp, kSharedDown, kDown, kCount };

  int runs = 0;  // 0 if there is no such phase
  int item_strips = 0;
  int stage_tiles = 0;
  int box_bytes = 0;
  PackedMatrix weights;
  const float* biases = nullptr;  // laid out as the row scales are
};

// Everything from the router to each choice's weighted output, in one launch.
struct Experts : Routing {
  static constexpr int kMostRows = 256, kOverlappedRows = 64, kGroupRows = 8, kWarps = 8, kMostStages = 6;
  static constexpr int kBriefBytes = 1408;  // with the padding of the input rows
  static constexpr int kFinishedStride = 2;

  static constexpr int table_bytes(int rows) { return 2944 + 136 * rows; }

  // A warp takes one tile of a stage of the router, and a strip of an expert's.
  static constexpr int stage_tiles_of(Packing packing) { return std::clamp(2400 / tile_bytes(packing), 1, 4); }

  ExpertsPhase phases[ExpertsPhase::kCount];
  bool gated = true;
  Activation activation = Activation::silu;

  const int* rows = nullptr;
  const Bf16* input = nullptr;
  Staging input_norm;
  Bf16* hidden = nullptr;  // [group][kGroupRows]; the shared expert's groups come first
  int hidden_stride = 0;
  Bf16* outputs = nullptr;  // [row][choice]

  // Before the launch `published` holds kNoSum, as do the logits if there is a router phase, and `finished` holds
  // zeros. Combine restores them.
  uint32_t* published = nullptr;  // [row][kMaxChoices]
  unsigned* finished = nullptr;   // of each group, the runs of its hidden rows that are stored
  unsigned* tickets = nullptr;    // zeroed when the step begins
  unsigned* next_turn = nullptr;
  Prefetch next;

  int table_rows = 0;  // kOverlappedRows or kMostRows
  int blocks = 0;
  int stages = 0, stage_bytes = 0, window = 0;  // as in GemmTiling
  int shared_bytes = 0;
  int forecast_stages = 0, stage_cycles = 0;  // see `forecast`
};

// One of the two launches behind the router in which a block has a single strip of an expert.
struct ExpertStrips : Routing {
  static constexpr int kUpWarps = 4;

  struct Bank {
    PackedMatrix weights;
    const float* biases = nullptr;

    // Of a strip and a row of inputs.
    SLUICE_PORTABLE int bytes() const { return weights.k_tiles * (tile_bytes(weights.packing) + 2 * kTileCols); }
  };

  bool down = false;
  Bank routed_bank, shared_bank;
  bool gated = true;
  Activation activation = Activation::silu;

  int most_rows = 0;
  const int* rows = nullptr;
  const Bf16* input = nullptr;
  Bf16* hidden = nullptr;  // [row][choice]
  int hidden_stride = 0;
  const Bf16* residual = nullptr;
  Bf16* output = nullptr;
  Staging norm;  // of the input, or of the output
  unsigned* next_turn = nullptr;
  int reserved_bytes = 0;

  int shared_bytes() const {
    return down ? top_k * routed_bank.bytes() + shared_bank.bytes()
                : std::max(routed_bank.bytes(), shared_bank.bytes());
  }
};

// output = residual + the weighted sum of each row's experts.
struct Combine {
  StepView step;
  int rows = 0;
  int width = 0;
  int choices_per_row = 0;
  const Bf16* expert_outputs = nullptr;
  const Bf16* residual = nullptr;
  Bf16* output = nullptr;
  Staging norm;

  // After Route.
  const Choice* chosen = nullptr;
  const int* starts = nullptr;
  const float* biases = nullptr;  // [held + 1][width]

  // After Experts, whose outputs are in order and weighted: what it has left to be tidied.
  uint32_t* published = nullptr;
  unsigned* finished = nullptr;
  float* logits = nullptr;
  int logit_stride = 0;
};

void launch(const Route& arguments, const Queue& queue);
void launch(const ActivateExperts& arguments, const Queue& queue);
void launch(const ExpertStrips& arguments, const Queue& queue);
void launch(const Experts& arguments, const Queue& queue);
void launch(const Combine& arguments, const Queue& queue);

}  // namespace sluice::cuda
