#include "server/block_writer.h"

#include <utility>

namespace sluice::server {

using Kind = chat::Piece::Kind;

JsonText BlockWriter::whole(const chat::Generation& generation, const std::vector<chat::Event>& choices) {
  std::string unsent;
  stream(generation, choices.front(), unsent);
  return result(generation.usage());
}

void BlockWriter::stream(const chat::Generation& generation, const chat::Event& event, std::string& out) {
  if (!std::exchange(begun_, true)) begin(generation.usage(), out);
  for (const chat::Piece& piece : event.pieces) {
    const bool is_call = piece.kind == Kind::call;
    if (is_call || (piece.kind != Kind::arguments && (blocks_.empty() || blocks_.back().kind != piece.kind))) {
      close_last(true, out);
      const auto index = static_cast<int>(blocks_.size());
      blocks_.push_back({.kind = piece.kind, .index = index, .id = random_id(""), .name = is_call ? piece.text : ""});
      open(blocks_.back(), out);
    }
    if (is_call) continue;
    blocks_.back().text += piece.text;
    extend(blocks_.back(), piece.text, out);
  }
  if (!event.finish) return;
  finish_ = *event.finish;
  using Reason = chat::Finish::Reason;
  const bool in_call = !blocks_.empty() && blocks_.back().kind == Kind::call;
  close_last(in_call ? finish_.reason == Reason::tool_calls : finish_.reason != Reason::length, out);
}

void BlockWriter::close_last(bool complete, std::string& out) {
  if (blocks_.empty()) return;
  blocks_.back().complete = complete;
  close(blocks_.back(), out);
}

}  // namespace sluice::server
