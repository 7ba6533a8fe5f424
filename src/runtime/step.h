#pragma once

#include <array>
#include <memory>
#include <vector>

#include "runtime/sampling.h"

namespace sluice {

constexpr int kPageTokens = 64;

// Stands for the token last sampled in the sequence's slot, which the host may not have seen yet.
constexpr Token kLastSampled = -1;

// Asks a Readout for a sample instead of the score of a given token.
constexpr Token kSample = -1;

constexpr int kNoLogprobs = -1;

constexpr int kMaxDrafts = 15;
constexpr int kMaxGuess = 2 * (kMaxDrafts + 1);  // spans the step in flight and the next
constexpr int kMaxStops = 8;

// Stands for a draft in Step::tokens. The executor chooses it, as Step::Sequence describes.
constexpr Token kDraft = -2;

// The result of a readout whose row is a draft that was not accepted.
constexpr Token kRejected = -3;

// A mask allows token t if bit t % 32 of its word t / 32 is set.
constexpr int mask_words(int vocab_size) { return ceil_div(vocab_size, 32); }

// One ragged batch, in which a sequence brings a chunk of its prompt, or one token and perhaps drafts of the next.
//
// A step runs in this order: copies; admissions and pages; the drafter's passes; the model; the wait for masks;
// sampling and acceptance; the drafter's upkeep.
//
// Each row of a sequence with drafts is sampled as if the drafts up to it had been: with the noise of its position,
// and with those drafts counted by the penalties. A draft is accepted if it equals the sample of the row before, and
// that row was kept. So the tokens do not depend on the drafts. The slot then stands as if only the kept rows had run.
struct Step {
  // An index from Capacity::slots or Capacity::pages on lies in host memory. One end at most may.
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
    // At most kMaxStops. A draft that is one of these, or follows one, is rejected. So a stop token ends its run, the
    // step queued behind keeps that row alone, and the slot is left as a snapshot of exactly the whole reply.
    std::vector<Token> stops;
  };

  // What the host expects at positions [position, position + tokens.size()), having seen none of the step in flight.
  struct Guess {
    int position = 0;
    std::vector<Token> tokens;  // at most kMaxGuess

    // kDraft where it says nothing.
    Token at(int where) const {
      return where >= position && where - position < std::ssize(tokens) ? tokens[where - position] : kDraft;
    }
  };

  // Positions [index * kPageTokens, (index + 1) * kPageTokens) of a slot live in `page` from this step on. Sequences
  // may share a page that none of them writes.
  struct PageAssignment {
    int slot = 0;
    int index = 0;
    int page = 0;
  };

  // Its first row continues where the slot's last step ended. Only the executor knows that position while a step with
  // drafts is in flight, so for a sequence that decodes, `position` is an upper bound, at most kMaxDrafts too high.
  // Pages must be assigned up to position + rows.
  //
  // A draft is the first of these that exists: the guess at its position, if the guess has the first row's token at
  // that row's true position; the drafter's, for the first `drafted`; the token of the row before.
  struct Sequence {
    int slot = 0;
    int position = 0;
    int rows = 0;     // with the drafts
    int drafts = 0;   // 0 or rows - 1. Every row then has a sampled readout, and these are adjacent and in order.
    int drafted = 0;  // at most `drafts`, and 0 at position 0
    Guess guess;

    bool decodes() const { return rows == 1 + drafts; }
  };

  // A row whose logits are wanted.
  struct Readout {
    int sequence = 0;  // index into `sequences`
    int row = 0;       // within that sequence; without drafts, only its last row can be sampled
    Token token = kSample;
    int top_logprobs = kNoLogprobs;  // 0 gives the log probability of the token alone
    bool masked = false;             // its sample waits for Executor::supply_masks
  };

  // Vectors from the host for neighbouring rows of one sequence without drafts, such as an image's. Those rows still
  // have tokens, which a drafter reads.
  struct Features {
    int first_row = 0;  // index into `tokens`
    int rows = 0;
    std::shared_ptr<const float> values;  // [rows, Program::feature_width]; unchanged until the step is collected
  };

  // Time, height and width: how far a row's rotary position on each lies from its true position in the cache.
  using Shift = std::array<int, 3>;

  // Asks op::Pool for the mean of the vectors of some rows, or for each of them. No row is in two pools.
  struct Pool {
    int sequence = 0;
    int row = 0;  // the first, within that sequence
    int rows = 0;
    bool each = false;
  };

  // Copies come before all else, one after the other, so one may read or overwrite what an earlier one has touched.
  std::vector<Copy> state_copies;  // of a slot's recurrent state; a snapshot is a slot that is not running
  std::vector<Copy> page_copies;
  std::vector<Admission> admissions;
  std::vector<PageAssignment> pages;
  std::vector<Sequence> sequences;  // those that decode come first
  std::vector<Token> tokens;        // the rows of all sequences, in order
  std::vector<Readout> readouts;

  // Layers with op::Attention::window_pages have a second pool of pages, and each slot a second table, with the same
  // indices. A step uses no entry whose positions all lie Program::window() or more before its sequence's true first
  // position. Those need never be assigned, and their pages may be given to others without notice.
  std::vector<Copy> window_page_copies;
  std::vector<PageAssignment> window_pages;

  std::vector<Features> features;  // in order of their rows
  std::vector<Shift> shifts;       // for each row, or none if all are 0. A drafter ignores them.
  std::vector<uint8_t> types;      // for each row, or none if all are 0
  std::vector<Pool> pools;

  // In place of shifts: each row's rotary position on the three axes, which need not be whole. Such a step has no
  // drafts.
  std::vector<std::array<float, 3>> coordinates;
  // [Program::condition_types, Program::condition_width]. A row reads those of its type; see op::Norm::Modulation.
  std::vector<float> conditions;
};

}  // namespace sluice
