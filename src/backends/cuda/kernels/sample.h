#pragma once

#include "backends/cuda/kernels/gemm.h"
#include "backends/cuda/kernels/step_view.h"

// Sampling.
namespace sluice::cuda {

struct Queue;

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

void launch(const Sample& arguments, const Queue& queue);

}  // namespace sluice::cuda
