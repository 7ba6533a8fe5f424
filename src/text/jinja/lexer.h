#pragma once

#include <string>
#include <string_view>
#include <vector>

namespace sluice::jinja {

struct Lexeme {
  enum Type { data, print_open, print_close, block_open, block_close, name, string, integer, real, symbol, end };

  Type type;
  std::string text;  // a string's has its escapes resolved
  int line;
};

// Applies white-space control as with trim_blocks and lstrip_blocks, and drops comments. The last lexeme is `end`.
std::vector<Lexeme> lex(std::string_view source);

[[noreturn]] void fail_at(int line, std::string_view message);

}  // namespace sluice::jinja
