// The input is a line with the names of a call parser and a reasoning parser, and a model's reply.
#include "chat/reply_parser.h"
#include "target.h"
#include "text/utf8.h"

namespace sluice::fuzz {
namespace {

chat::Pieces parse(const chat::ReplyFormat& format, std::string_view reply, bool by_character) {
  const chat::GenerationOptions options{.stop = {"STOP"}};
  chat::ReplyParser parser(format, options);
  chat::Pieces pieces;
  while (!reply.empty() && !parser.stopped()) {
    const size_t size = by_character ? utf8::first(reply).size : reply.size();
    parser.push(reply.substr(0, size), true, pieces);
    reply.remove_prefix(size);
  }
  parser.finish(false, pieces);
  return pieces;
}

}  // namespace

void run(std::string_view input) {
  const std::string_view names = input.substr(0, input.find('\n'));
  const chat::ReplyFormat format{
      .reasoning = chat::choose_reasoning_syntax(names.substr(names.find(' ') + 1), ""),
      .calls = chat::choose_call_syntax(names.substr(0, names.find(' ')), ""),
      .tools = {{.name = "ls", .parameters = R"({"properties": {"a": {"type": ["string", "null"]}, "b": {}}})"}}};
  std::string reply;
  utf8::append_repaired(reply, input.substr(input.find('\n') + 1));
  const chat::Pieces whole = parse(format, reply, false);
  check(whole == parse(format, reply, true), "pieces do not depend on how the text arrives");
  for (const chat::Piece& piece : whole) check(utf8::valid_prefix(piece.text) == piece.text.size(), "pieces are UTF-8");
}

}  // namespace sluice::fuzz
