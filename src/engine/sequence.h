#pragma once

#include <utility>
#include <vector>

#include "engine/request.h"

namespace sluice {

constexpr int kNoSlot = -1;

// A request's progress. Scheduling runs ahead of results, so `position`, `samples` and `scores` count steps in flight.
struct Sequence {
  RequestId id = 0;
  Request request;
  std::vector<Token> output;               // as collected
  std::vector<ScoredToken> prompt_scores;  // as collected, until the first update takes them

  int position = 0;  // of the next row to schedule; 0 again after a preemption
  int samples = 0;
  int scores = 0;
  int chunk = 0;  // rows granted in the step being built

  int slot = kNoSlot;
  std::vector<int> pages;

  // Lower goes first, and is preempted last.
  std::pair<int, RequestId> rank() const { return {request.priority, id}; }

  int prompt_size() const { return static_cast<int>(request.prompt.size()); }
  int scores_wanted() const { return request.prompt_top_logprobs == kNoLogprobs ? 0 : prompt_size() - 1; }
  bool generates() const { return request.max_tokens > 0; }

  // The rows that must have run to give the next sample, or the last score.
  int length() const { return generates() ? prompt_size() + samples : scores_wanted(); }
  int rows_left() const { return length() - position; }
  int pages_needed() const { return ceil_div(length(), kPageTokens); }

  bool decoding() const { return samples > 0 && rows_left() == 1; }
  bool sample_in_flight() const { return samples > std::ssize(output); }
  bool fully_scheduled() const { return samples == request.max_tokens && scores == scores_wanted(); }

  Token token_at(int index) const {
    if (index < prompt_size()) return request.prompt[index];
    return index - prompt_size() < std::ssize(output) ? output[index - prompt_size()] : kLastSampled;
  }

  // The rows from here to length() all have a readout. Those before have none, so a recomputed row scores nothing.
  int first_readout() const { return scores < scores_wanted() ? scores : length() - 1; }
};

}  // namespace sluice
