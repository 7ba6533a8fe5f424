#pragma once

#include <cstdint>
#include <optional>
#include <vector>

#include "engine/sequence.h"
#include "runtime/backend.h"

namespace sluice {

// Bounds the prefill of a step that somebody is waiting for, and so the time between a stream's tokens.
struct StallLimit {
  int rows = 0;            // counted at position 0
  int attention_span = 0;  // the position at which attention has doubled the cost of a row
  double seconds = 0;      // unless this is 0, `rows` is only a start, and moves until such steps take this long
};

// Shares the rows of a step among prompts. A row at position p takes attention_span + p of the step's work.
class ChunkPlanner {
 public:
  explicit ChunkPlanner(const std::optional<StallLimit>& limit);

  // Sets the `chunk` of each prompt, given by rank, and returns their work. The step already has `decode_rows`.
  int64_t plan(std::vector<Sequence*> prompts, int decode_rows, const Capacity& capacity) const;

  void observe_step(int64_t work, double seconds);

  // Whether a step of this much work takes far longer than a stream would be kept waiting.
  bool is_long(int64_t work) const { return limit_ && work > 2 * stall_work_; }

 private:
  struct Budget;

  int64_t row_work(int position) const { return limit_ ? int64_t{limit_->attention_span} + position : 1; }
  int64_t work_left(const Sequence& sequence) const { return sequence.rows_left() * row_work(sequence.position); }
  bool short_behind_long(const std::vector<Sequence*>& prompts) const;
  void grant(Sequence& sequence, Budget& budget) const;

  std::optional<StallLimit> limit_;
  int64_t stall_work_ = 0;
};

}  // namespace sluice
