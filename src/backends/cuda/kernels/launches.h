#pragma once

#include <variant>

#include "backends/cuda/kernels/gemm.h"
#include "backends/cuda/kernels/step_view.h"
#include "runtime/ops.h"

// The arguments of every kernel, as plain data that the planner fills without CUDA.
//
// Launches overlap (programmatic dependent launch). Before a kernel waits for its predecessor it writes nothing, and
// reads only weights, the step, and what earlier steps left. A kernel normally admits its successor after that wait,
// which then may also read whatever was written before this one. Short kernels admit theirs at once, so that the GEMM
// behind them is loading meanwhile.
namespace sluice::cuda {

// Copies the step to the device, starts each sequence's Run from its slot's Cursor, and zeroes the sums of squares.
struct BeginStep {
  std::byte* step = nullptr;
  int step_bytes = 0;  // the RunStarts follow these in the inbox
  int sequences = 0;
  int log_entries = 0;
  Cursor* cursors = nullptr;
  Run* runs = nullptr;
  double* squares = nullptr;
  int64_t square_count = 0;
};

struct Embed {
  StepView step;
  int rows = 0;
  PackedMatrix table;
  Bf16* output = nullptr;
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

// ---- Mixture of experts ----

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

// ---- Attention ----

constexpr int kDecodeHeads = 8;  // query heads that share one pass over the keys

SLUICE_PORTABLE constexpr int head_groups(const op::Attention::Shape& shape) {
  return ceil_div(shape.heads / shape.kv_heads, kDecodeHeads);
}

constexpr int query_tile_rows(bool wgmma) { return wgmma ? 128 : 64; }

struct AttentionLayer {
  StepView step;
  op::Attention::Shape shape;
  const Bf16* qkv = nullptr;
  Bf16* output = nullptr;

  const float* q_norm = nullptr;
  const float* k_norm = nullptr;
  float q_eps = 0, k_eps = 0;
  const float* frequencies = nullptr;
  int frequency_count = 0;
  float score_scale = 0;
  int first_key = 0, window = 0;
  bool causal = true;

  std::byte* cache = nullptr;  // [page][kv head][K, V][kPageTokens][head_dim]
  bool fp8_cache = false;
  float key_scale = 1, value_scale = 1;
  const int* page_tables = nullptr;
  int pages_per_slot = 0;
};

// Softmax-weighted sums over key ranges, not yet normalised.
struct AttentionPartials {
  float* sums = nullptr;        // [partial][head][head_dim]
  float* statistics = nullptr;  // [partial][head][largest score in base 2, sum of weights]
};

// Norms, rotation, the cache write and attention over key ranges.
struct AttentionDecode : AttentionLayer {
  int parallel_ranges = 0;
  int longest_run = 0;  // rows of one sequence
  int pages = 0;
  bool tensor_map = false;
  int shared_bytes = 0;  // that a block may use
  AttentionPartials partials;
};

// Joins the ranges and applies the gate.
struct AttentionMerge : AttentionLayer {
  int rows = 0;
  int usual_ranges = 0;  // of a row
  AttentionPartials partials;
};

// Norms, rotation and the cache write for prefill rows.
struct AttentionPrepare : AttentionLayer {
  Bf16* queries = nullptr;
};

// The norm, the rotation and the cache write of op::Store.
struct AttentionStore : AttentionLayer {
  int rows = 0;
  const Bf16* kv = nullptr;
};

struct AttentionPrefill : AttentionLayer {
  const Bf16* queries = nullptr;
  bool wgmma = false;
  int shared_bytes = 0;  // that a block may use
};

// ---- Gated delta net ----

constexpr int kGdnDim = 128;
constexpr int kGdnConvWidth = 4;
constexpr int kGdnLogFloats = 2 * kGdnDim + 4;  // an update: k, u, then its decay
constexpr int kGdnLongestLog = kMaxRunRows;

// Drafts fill a log faster, and mostly the checkpoint is what costs.
constexpr int gdn_log_entries(int drafts) { return drafts > 0 ? kGdnLongestLog : 8; }

// Whether decoding folds the log into the checkpoint before it appends its rows.
constexpr bool gdn_folds(int logged, int rows, int log_entries) { return logged + rows > log_entries; }

struct GdnLayer {
  StepView step;
  op::GatedDelta::Shape shape;
  const Bf16* qkv = nullptr;
  const Bf16* gates = nullptr;
  int gates_stride = 0;
  const std::byte* z = nullptr;
  bool wide = false;  // z and the recurrence's output are f32
  Bf16* output = nullptr;

  const float* conv = nullptr;
  const float* decay_rate = nullptr;
  const float* dt_bias = nullptr;
  const float* norm = nullptr;
  float eps = 0;

  int history_rows = 0;
  int log_entries = 0;
  Bf16* history = nullptr;  // [slot][position % history_rows][channel], before the convolution
  float* states = nullptr;  // [slot][head][value][key]
  float* logs = nullptr;    // [slot][head][log_entries][kGdnLogFloats]
};

constexpr int kGdnMostItems = 64;

// The rows of sequences that decode, from the convolution to the gated norm.
struct GdnDecode : GdnLayer {
  int sequences = 0;
  int streaming_blocks = 0;  // that share the sequences' heads, kGdnMostItems each; 0 gives each head its own
};

// See gdn_chunks.cuh.
constexpr int kGdnChunkKeyBytes = 2 * kChunkRows * kGdnDim * 2;
constexpr int kGdnChunkMixerBytes = 2 * kChunkRows * (kChunkRows * 2 + 4);

// The three passes of the chunked form.
struct GdnPrefill : GdnLayer {
  enum class Pass : uint8_t { solve, scan, normalise };

  Pass pass = Pass::solve;
  bool wgmma = false;
  int shared_bytes = 0;             // that a block may use
  std::byte* keys = nullptr;        // [chunk][key head]
  std::byte* mixers = nullptr;      // [chunk][head]
  std::byte* recurrence = nullptr;  // [row][head][value]
};

// ---- Sampling ----

constexpr int kLogitGroup = 256;

struct SlotSampling {
  SamplingParams params;
  int bias_count = 0;
  bool adjusts = false;  // has penalties or biases, and so a row of TokenRecords
  int stop_count = 0;
  Token stops[kMaxStops] = {};
};

// What a slot knows of one token, as three bit fields.
struct TokenRecord {
  static constexpr uint32_t kTimesOutput = (1U << 20) - 1;
  static constexpr uint32_t kInPrompt = 1U << 20;
  static constexpr int kBiasShift = 21;  // 1 + the index of its first bias
};

// Of kLogitGroup logits. "Raw" is before biases and penalties.
struct LogitSummary {
  float raw_max, raw_sum;
  float max, sum;  // the sum of exp((logit - max) / temperature)
  uint64_t best;   // the winner if nothing is truncated
};

// For the model it also accepts drafts and moves the slots on. For the drafter it fills in the next draft.
struct Sample {
  enum class Pass : uint8_t { summarise, choose };

  Pass pass = Pass::summarise;
  StepView step;
  int readouts = 0;
  bool drafting = false;
  int vocab_size = 0;             // logits
  int frequent = 0, omitted = 0;  // see Drafter
  const std::byte* logits = nullptr;
  int stride = 0;
  bool wide = false;

  const SlotSampling* slots = nullptr;
  const LogitBias* biases = nullptr;  // [slot][kMaxLogitBiases], by token
  uint32_t* records = nullptr;        // [slot][vocab_size]
  const uint32_t* masks = nullptr;    // [masked readout][mask_words]
  Cursor* cursors = nullptr;

  LogitSummary* summaries = nullptr;
  float* candidates = nullptr;  // [readout][vocab_size]
};

using Kernel = std::variant<BeginStep, Embed, Join, Stage, ReorderInputs, Gemm, RoundInputs, RoundWeights, Route,
                            Combine, AttentionDecode, AttentionMerge, AttentionPrepare, AttentionPrefill,
                            AttentionStore, GdnDecode, GdnPrefill, Sample>;

}  // namespace sluice::cuda
