// The input is a tokenizer.json, a zero byte, and a text.
#include "text/tokenizer.h"

#include "target.h"
#include "text/utf8.h"

void sluice::fuzz::run(std::string_view input) {
  const size_t end = input.find('\0');
  const Tokenizer tokenizer(input.substr(0, end), "the input");
  const std::string_view text = input.substr(end + 1);
  const std::string decoded = tokenizer.decode(tokenizer.encode(text, true), false);
  check(utf8::valid_prefix(decoded) == decoded.size(), "decoded text is UTF-8");
  const Encoding pair = tokenizer.encode(text, text, {.max_tokens = 9});
  check(pair.tokens.size() <= 9 && pair.types.size() == pair.tokens.size(), "a pair is truncated, and has its types");
}
