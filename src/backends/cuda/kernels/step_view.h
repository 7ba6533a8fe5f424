#pragma once

#include <cstdint>

#include "backends/cuda/kernels/step_counts.h"
#include "runtime/step.h"

// A step as kernels see it. The host writes it to pinned memory, and the step's first kernel copies it to the device.
//
// The host cannot know how many drafts the step in flight will accept. So it gives each row an offset, and that kernel
// looks up where the row's sequence stands.
namespace sluice::cuda {

constexpr int kMaxRunRows = kMaxDrafts + 1;

// Where a slot's last step left it. It is copied with the recurrent state.
struct alignas(16) Cursor {
  int position;
  int folded;  // the recurrent checkpoint covers positions below this; the log holds the rest
  Token last_sampled;
};

// Whether decoding folds the log into the checkpoint before it appends its rows.
constexpr bool gdn_folds(int logged, int rows, int log_entries) { return logged + rows > log_entries; }

// A slot's sequence in the step that is running.
struct Run {
  int position;               // of its first row
  int folded;                 // when the step began
  int kept;                   // rows; all, until sampling rejects some
  unsigned sampled;           // rows
  Token tokens[kMaxRunRows];  // of its first row and its drafts; kDraft repeats the one before
  Token samples[kMaxRunRows];
};

// What the host knows of a Run.
struct alignas(16) RunStart {
  int slot;
  int rows;  // 0 marks an unused entry
  int decodes;
  Token token;
  int guess_position;
  Token guess[kMaxGuess];  // padded with kDraft
};

struct Row {
  Token token;  // if negative, the Run has it
  int slot;
  int offset;  // from the Run's position
};

// What few programs want to know of a row.
struct RowExtras {
  const float* features;  // in pinned memory, if it has any
  float shifts[3];        // of its rotary position
  int shifts_from_zero;   // and not from its position in the cache
  int type;
};

// The rows of a sequence that decodes.
struct DecodeSpan {
  int first_row;
  int rows;
  int slot;
};

constexpr int kSliceKeys = 16;  // that decode attention takes at once
constexpr int kRangeRows = 4;   // that share one pass over the keys

// A share of a sequence's keys, for some of its rows.
struct KeyRange {
  static constexpr int kAll = INT32_MAX, kLeads = -1;

  DecodeSpan sequence;
  int offset;           // of the sequence's first row
  int first_row, rows;  // within the sequence; no rows mark an unused entry
  int begin, end;       // an end of kAll takes the rest of the cache, and then the sequence's own rows
  int first_partial;
  int next;       // the range that the same blocks take afterwards, or 0
  int leader;     // the share that has the rows' first range, unless this is that
  int followers;  // of that range. Each begins one of the next shares, so it is done no later than the first.
};

// Where a decode row's partial results lie.
struct RangeList {
  int first, count, stride;
};

// Consecutive rows of a sequence that does not decode.
struct RowSpan {
  int first_row;
  int rows;
  int slot;
  int position;
  int before, after;  // the sequence's other rows in this step
};

constexpr int kNoMask = -1;

struct ReadoutTask {
  int slot;
  int offset;  // of its row
  Token token;
  int top_logprobs;
  int drafts;  // of its sequence
  int mask;
};

// The mean of some rows.
struct PoolTask {
  int first_row, rows;
  float* vector;  // in pinned memory
};

constexpr int kChunkRows = 64;  // of the chunked delta rule

// The rows of the model, or those of one pass of the drafter.
struct StepView {
  Run* runs;  // by slot
  StepCounts* counts;
  Row* rows;
  DecodeSpan* decodes;
  KeyRange* key_ranges;
  RangeList* range_lists;
  KeyRange* window_key_ranges;  // these two share out only the keys within a window
  RangeList* window_range_lists;
  RowSpan* prefills;     // whole sequences
  int* first_chunks;     // of each prefill
  RowSpan* chunks;       // of kChunkRows
  RowSpan* query_tiles;  // longest context first
  ReadoutTask* readouts;
  int* readout_rows;
  RowExtras* extras;  // null unless the program reads them
  PoolTask* pools;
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
