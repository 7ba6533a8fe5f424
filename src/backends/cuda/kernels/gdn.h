#pragma once

#include "backends/cuda/kernels/gemm.h"
#include "backends/cuda/kernels/step_view.h"

// The gated delta net, and Kimi delta attention (arXiv 2510.26692) as its form with a decay for each key channel.
namespace sluice::cuda {

struct Queue;

constexpr int kGdnDim = 128;
constexpr int kGdnConvWidth = 4;
constexpr int kGdnLongestLog = kMaxRunRows;

// An update: k, u, then its decay, or that of each key channel.
constexpr int gdn_log_floats(bool per_channel) { return 2 * kGdnDim + (per_channel ? kGdnDim : 4); }

// Drafts fill a log faster, and mostly the checkpoint is what costs.
constexpr int gdn_log_entries(int drafts) { return drafts > 0 ? kGdnLongestLog : 8; }

// See op::GatedDelta::Shape.
struct GdnShape {
  int key_heads = 0;
  int value_heads = 0;

  constexpr int channels() const { return (2 * key_heads + value_heads) * kGdnDim; }
};

struct GdnLayer {
  StepView step;
  GdnShape shape;
  Divisor heads, heads_per_key;  // as the shape has them
  const Bf16* qkv = nullptr;
  const Bf16* gates = nullptr;
  int gates_stride = 0;
  const Bf16* channel_gates = nullptr;  // [row][head][key], if each key channel has its own decay
  const std::byte* z = nullptr;
  bool wide = false;  // z and the recurrence's output are f32
  Bf16* output = nullptr;

  const float* conv = nullptr;
  const float* decay_rate = nullptr;
  const float* dt_bias = nullptr;
  const float* norm = nullptr;
  float eps = 0;

  Divisor history_rows;
  int log_entries = 0;
  Bf16* history = nullptr;  // [slot][position % history_rows][channel], before the convolution
  float* states = nullptr;  // [slot][head][value][key]
  float* logs = nullptr;    // [slot][head][log_entries][gdn_log_floats]
};

// The rows of sequences that decode, from the convolution to the gated norm.
struct GdnDecode : GdnLayer {
  int sequences = 0;
  int streaming_blocks = 0;  // that draw the sequences' heads by ticket; 0 gives each head its own
  unsigned* tickets = nullptr;
  const unsigned* turn = nullptr;  // as in Gemm
  Prefetch next;                   // what such a block fetches in place of one more head
};

// See gdn_chunks.cuh.
constexpr int gdn_chunk_key_bytes(bool per_channel) { return (per_channel ? 3 : 2) * kChunkRows * kGdnDim * 2; }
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

  // If the next launch is an FP8 GEMM, the last pass also rounds all rows for it, and need not write `output`.
  RoundInputs rounded;
  bool has_other_readers = false;
};

void launch(const GdnDecode& arguments, const Queue& queue);
void launch(const GdnPrefill& arguments, const Queue& queue);

}  // namespace sluice::cuda
