#include "chat/event.h"

#include <algorithm>
#include <iterator>

namespace sluice::chat {

void append(Pieces& pieces, Piece::Kind kind, std::string_view text) {
  if (text.empty()) return;
  if (pieces.empty() || pieces.back().kind != kind || kind == Piece::Kind::call) pieces.push_back({.kind = kind});
  pieces.back().text += text;
}

Event& Event::operator+=(Event later) {
  choice = later.choice;
  for (const Piece& piece : later.pieces) append(pieces, piece.kind, piece.text);
  std::ranges::move(later.tokens, std::back_inserter(tokens));
  std::ranges::move(later.prompt_scores, std::back_inserter(prompt_scores));
  reasoning_tokens += later.reasoning_tokens;
  finish = std::move(later.finish);
  return *this;
}

std::string Event::joined(Piece::Kind kind) const {
  std::string text;
  for (const Piece& piece : pieces) {
    if (piece.kind == kind) text += piece.text;
  }
  return text;
}

}  // namespace sluice::chat
