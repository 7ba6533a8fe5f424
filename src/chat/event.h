#pragma once

#include <optional>
#include <string>
#include <string_view>
#include <variant>
#include <vector>

#include "runtime/sampling.h"

namespace sluice::chat {

// A stretch of a reply, in valid UTF-8.
struct Piece {
  enum class Kind {
    text,
    reasoning,
    call,       // starts a tool call; `text` is the function's name
    arguments,  // of the latest call; they join to a JSON object unless the reply is cut short
  };

  Kind kind = Kind::text;
  std::string text;

  bool operator==(const Piece&) const = default;
};

using Pieces = std::vector<Piece>;

// Extends the last piece where it can, so a reply's pieces do not depend on how its text arrived.
void append(Pieces& pieces, Piece::Kind kind, std::string_view text);

struct Finish {
  enum class Reason { stop, length, tool_calls, repetition };

  Reason reason = Reason::stop;
  std::variant<std::monostate, std::string, Token> matched;  // the request's stop string or stop token
};

// What one choice has gained. A whole reply is the sum of its events.
struct Event {
  int choice = 0;
  Pieces pieces;
  std::vector<ScoredToken> tokens;
  std::vector<ScoredToken> prompt_scores;  // of prompt[1..], in the first event
  int reasoning_tokens = 0;                // among `tokens`
  std::optional<Finish> finish;            // in the last event

  Event& operator+=(Event later);

  // All pieces of one kind, joined.
  std::string joined(Piece::Kind kind) const;
};

}  // namespace sluice::chat
