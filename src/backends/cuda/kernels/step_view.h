#pragma once

#include <cstdint>

#include "backends/cuda/kernels/step_counts.h"
#include "runtime/step.h"

// A step as kernels see it. The host writes it to pinned memory, and the step's first kernel copies it to the device.
namespace sluice::cuda {

struct Row {
  Token token;
  int slot;
  int position;
  int folded;  // the recurrent checkpoint covers positions below this; the log holds the rest
};

// A share of one decode row's cached keys.
struct KeyRange {
  int row;
  int slot;
  int begin, end;
};

// The key ranges of a decode row.
struct RangeList {
  int first, count;
};

// Consecutive rows of one sequence.
struct RowSpan {
  int first_row;
  int rows;
  int slot;
  int position;
  int before, after;  // the sequence's other rows in this step
};

struct ReadoutTask {
  int slot;
  int position;  // that a sample would take
  Token token;
  int top_logprobs;
};

constexpr int kChunkRows = 64;  // of the chunked delta rule

struct StepView {
  StepCounts* counts;
  Row* rows;
  KeyRange* key_ranges;
  RangeList* range_lists;
  RowSpan* prefills;     // whole sequences
  int* first_chunks;     // of each prefill
  RowSpan* chunks;       // of kChunkRows
  RowSpan* query_tiles;  // longest context first
  ReadoutTask* readouts;
  int* readout_rows;
};

// A change to what the device remembers between steps, such as an entry of a page table.
struct alignas(16) Patch {
  uint32_t* address;
  uint32_t value;
};

struct ReadoutResult {
  Token token;
  float logprob;
  int rank;
  TokenLogprob top[kMaxTopLogprobs];
};

}  // namespace sluice::cuda
