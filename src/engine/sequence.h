#pragma once

#include <memory>
#include <optional>
#include <set>
#include <span>
#include <utility>
#include <vector>

#include "engine/constrained.h"
#include "engine/image_rows.h"
#include "engine/ngram_index.h"
#include "engine/pool.h"
#include "engine/rate.h"
#include "engine/request.h"

namespace sluice {

// A request's progress. Scheduling runs ahead of results, so `position`, `samples` and `scores` count steps in flight,
// as if all their drafts were accepted.
struct Sequence {
  // For another sequence to have computed a head that the two share.
  struct Wait {
    RequestId leader = 0;
    int position = 0;
  };

  // In the step being built.
  struct Drafts {
    int room = 0;  // that max_tokens and the pages leave
    int count = 0;
    int drafted = 0;  // as in Step::Sequence
    Step::Guess guess;
  };

  RequestId id = 0;
  int prompt_size = 0;
  std::vector<Token> tokens;               // the prompt, then the output as collected
  Request request;                         // without its prompt
  std::vector<ScoredToken> prompt_scores;  // as collected, until the first update takes them
  std::optional<int> cached_tokens;        // the position of the first row that it ever ran
  std::optional<Wait> wait;
  ImageRows images;
  std::vector<Token> keyed_tokens;  // if it has images: `tokens`, with a negative key for each image's
  std::vector<float> vectors;       // as collected
  double arrived_at = 0, queue_seconds = 0, prefill_seconds = 0;

  int position = 0;  // of the next row to schedule
  int samples = 0;
  int scores = 0;
  int pooled = 0;     // rows
  int unsettled = 0;  // drafts in flight
  int chunk = 0;      // rows granted in the step being built, without drafts
  Drafts drafts;

  std::optional<NgramIndex> ngrams;
  Rate drafter_luck;  // its accepted drafts, for each that the rates of all sequences promised
  std::unique_ptr<Constrained> constraint;
  double rests_until = 0;

  int slot = kNoSlot;
  bool admitted = false;  // a step has told the executor about the slot
  std::vector<int> pages;
  int assigned_pages = 0;  // that the executor has been told of
  std::set<int> cuts;      // positions ahead at which a chunk must end, for a snapshot
  int last_snapshot = 0;   // the position of the latest that it has started from or left

  int window_begin = 0, window_end = 0;  // the indices of the pages whose window pages it holds
  std::vector<int> landmarks;            // positions at which other prompts are likely to resume

  // Lower goes first, and is preempted last.
  std::pair<int, RequestId> rank() const { return {request.priority, id}; }

  int output_size() const { return static_cast<int>(tokens.size()) - prompt_size; }
  int scores_wanted() const { return request.prompt_top_logprobs == kNoLogprobs ? 0 : prompt_size - 1; }
  bool generates() const { return request.max_tokens > 0; }
  std::span<const Token> identity() const { return keyed_tokens.empty() ? tokens : keyed_tokens; }

  int next_pooled() const { return (request.pooled == Pooled::last ? prompt_size - 1 : 0) + pooled; }
  int pooled_wanted() const {
    if (!request.pooled) return 0;
    return request.pooled == Pooled::first || request.pooled == Pooled::last ? 1 : prompt_size;
  }

  // The rows that must have run to give the next sample, or the last score or vector.
  int length() const { return generates() || request.pooled ? prompt_size + samples : scores_wanted(); }
  int rows_left() const { return length() - position; }
  int pages_needed() const { return ceil_div(length(), kPageTokens); }
  int chunk_limit() const { return cuts.empty() ? length() : *cuts.begin(); }

  bool decoding() const { return samples > 0 && rows_left() == 1; }
  bool sample_in_flight() const { return samples > output_size(); }
  bool fully_scheduled() const {
    return samples == request.max_tokens && scores == scores_wanted() && pooled == pooled_wanted();
  }

  Token token_at(int index) const { return index < std::ssize(tokens) ? tokens[index] : kLastSampled; }

  // The rows from here to length() all have a readout. Those before have none, so a recomputed row scores nothing.
  int first_readout() const { return scores < scores_wanted() ? scores : length() - (request.pooled ? 0 : 1); }

  // The rows from here on must run, whatever is cached.
  int first_needed() const { return request.pooled ? next_pooled() : first_readout(); }
};

}  // namespace sluice
