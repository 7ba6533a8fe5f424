#pragma once

#include <vector>

#include "runtime/sampling.h"

namespace sluice {

constexpr int kPageTokens = 64;

// Stands for the token last sampled in the sequence's slot, which the host may not have seen yet.
constexpr Token kLastSampled = -1;

// Asks a Readout for a sample instead of the score of a given token.
constexpr Token kSample = -1;

constexpr int kNoLogprobs = -1;

// One ragged batch, in which a sequence brings one row or a chunk of its prompt.
struct Step {
  struct Copy {
    int from = 0;
    int to = 0;
  };

  // Gives a slot to a sequence, and resets everything the slot remembers but its recurrent state.
  struct Admission {
    int slot = 0;
    SamplingParams sampling;
    std::vector<LogitBias> biases;  // at most kMaxLogitBiases; those of one token add up
    // What the penalties count at the start: filled only if sampling.penalises(). Later samples count by themselves.
    std::vector<Token> prompt, output;
    // Of its first row. Unless it is 0, the slot's state and the pages assigned to it hold the positions before.
    int position = 0;
  };

  // Positions [index * kPageTokens, (index + 1) * kPageTokens) of a slot live in `page` from this step on. Sequences
  // may share a page that none of them writes.
  struct PageAssignment {
    int slot = 0;
    int index = 0;
    int page = 0;
  };

  struct Sequence {
    int slot = 0;
    int position = 0;  // of its first row; it continues where the slot's last step ended
    int rows = 0;
  };

  // A row whose logits are wanted.
  struct Readout {
    int sequence = 0;  // index into `sequences`
    int row = 0;       // within that sequence; only its last row can be sampled
    Token token = kSample;
    int top_logprobs = kNoLogprobs;  // 0 gives the log probability of the token alone
  };

  // Copies come before all else, one after the other, so one may read or overwrite what an earlier one has touched.
  std::vector<Copy> state_copies;  // of a slot's recurrent state; a snapshot is a slot that is not running
  std::vector<Copy> page_copies;
  std::vector<Admission> admissions;
  std::vector<PageAssignment> pages;
  std::vector<Sequence> sequences;  // those of one row come first
  std::vector<Token> tokens;        // the rows of all sequences, in order
  std::vector<Readout> readouts;
};

}  // namespace sluice
