#pragma once

#include <optional>
#include <vector>

#include "runtime/ops.h"
#include "runtime/step.h"
#include "tensor/precision.h"

namespace sluice {

struct ValueInfo {
  int width = 0;
  Role role = Role::activation;
  bool kept = false;  // never overwritten within a step, so that Executor::read can return it
};

// A small model that proposes tokens. Its keys and values lie in the model's pages and its state in the slot, so
// snapshots and prefix hits keep it working. Matrices of one name are the same, wherever they occur.
struct Drafter {
  // Runs before the model, once for each draft, on one row of each sequence that still wants a draft: its first row,
  // then the draft just chosen. It ends with a Head, which samples with the sequence's parameters and the noise that
  // the model will use at that position, but without biases, penalties or masks.
  std::vector<Op> pass;

  // Runs at the end of every step, on all its rows, and reads values of the model. It only fills the drafter's cache,
  // over what the passes wrote there. It is cheap, and lets any later step draft.
  std::vector<Op> upkeep;

  // The Head may lack a run of rare tokens: its rows from `frequent` on stand for the tokens `omitted` further.
  int frequent = 0;
  int omitted = 0;

  // Makes it a block drafter (DFlash, arXiv 2602.06036), which needs one pass for all drafts. That starts with an
  // Embed, and has 1 + drafted rows of a sequence: its first token, then this one. The Head reads each row but the
  // first, and samples the token of that row's own position.
  std::optional<Token> mask_token;
  int most_drafts = kMaxDrafts;

  Token token_of(int row) const { return row < frequent ? row : row + omitted; }
};

// A model, recorded once: a flat list of ops in which every value is written by exactly one. It starts with an Embed
// or with Features. It ends with a Head if it produces tokens, and a Pool if vectors.
struct Program {
  std::vector<ValueInfo> values;  // the drafter's too
  std::vector<Op> ops;
  std::optional<Drafter> drafter;
  int feature_width = 0;                         // of Step::Features; 0 if it takes none
  int condition_types = 0, condition_width = 0;  // of Step::conditions, which every step then has

  Value add_value(int width, Role role) {
    values.push_back({width, role});
    return {static_cast<int>(values.size()) - 1};
  }

  const ValueInfo& info(Value value) const { return values[value.id]; }

  int vocab_size() const;    // 1 without an Embed by token
  int pooled_width() const;  // 0 without a Pool
  int token_types() const;   // how many Step::types it tells apart; 0 if it ignores them
  int window() const;        // the widest of the ops with window pages, or 0

  // Otherwise a sequence must come whole in one step, and its pages are worth nothing afterwards.
  bool causal() const;
};

}  // namespace sluice
