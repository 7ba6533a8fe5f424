#include "chat/reply_parser.h"

#include "chat/harmony_splitter.h"

namespace sluice::chat {
namespace {

void append_all(Pieces& out, const Pieces& pieces) {
  for (const Piece& piece : pieces) append(out, piece.kind, piece.text);
}

std::unique_ptr<ReplySplitter> make_splitter(const ReplyFormat& format) {
  if (format.reasoning && format.reasoning->harmony) return std::make_unique<HarmonySplitter>(format);
  return std::make_unique<ReasoningSplitter>(format);
}

}  // namespace

ReplyParser::ReplyParser(const ReplyFormat& format, const GenerationOptions& options)
    : include_reasoning_(options.include_reasoning),
      splitter_(make_splitter(format)),
      stops_(options.stop, options.include_stop),
      calls_(format.calls ? CallParser::create(format) : nullptr) {}

void ReplyParser::push(std::string_view text, bool may_stop, Pieces& out) {
  route(splitter_->push(text), may_stop, out);
}

Finish ReplyParser::finish(bool out_of_tokens, Pieces& out) {
  route(splitter_->finish(out_of_tokens), true, out);
  read_answer(stops_.finish(), out);
  if (calls_) append_all(out, calls_->finish(out_of_tokens || stopped()));

  Finish finish;
  if (const auto stop = stops_.matched()) finish.matched = std::string(*stop);
  if (out_of_tokens && !stopped()) {
    finish.reason = Finish::Reason::length;
  } else if (calls_ && calls_->called()) {
    finish.reason = Finish::Reason::tool_calls;
  }
  return finish;
}

void ReplyParser::route(const Pieces& pieces, bool may_stop, Pieces& out) {
  for (const Piece& piece : pieces) {
    if (piece.kind == Piece::Kind::text) {
      read_answer(stops_.push(piece.text, may_stop), out);
    } else if (include_reasoning_) {
      append(out, piece.kind, piece.text);
    }
  }
}

void ReplyParser::read_answer(std::string_view text, Pieces& out) {
  if (calls_) {
    append_all(out, calls_->push(text));
  } else {
    append(out, Piece::Kind::text, text);
  }
}

}  // namespace sluice::chat
