#pragma once

#include <cstdint>
#include <memory>
#include <span>
#include <string>
#include <string_view>
#include <vector>

#include "base/portable.h"

// XGrammar (Dong et al., arXiv 2411.15100) behind a plain interface. Its input is a format, as in formats.h.
namespace sluice::grammar {

// Compiled for one vocabulary. Safe to share between threads.
class Grammar;

// Follows one sequence of tokens through a grammar.
class Matcher {
 public:
  explicit Matcher(const Grammar& grammar);
  Matcher(const Matcher& other);
  ~Matcher();

  // These three throw Error once an ambiguous grammar has cost so much time that other sequences would suffer.
  void fill(std::span<uint32_t> mask);  // a bit for each token of the vocabulary
  bool accept(Token token);             // false, and no change, if it cannot come next
  bool accept(std::string_view text);

  // Takes back the last accept().
  void roll_back();

  // Whether the text may end here.
  bool complete() const;

 private:
  struct Impl;
  std::unique_ptr<Impl> impl_;
};

// Safe to share between threads.
class Compiler {
 public:
  // `vocabulary` has each token's bytes, and none for a token that no grammar may produce.
  explicit Compiler(const std::vector<std::string>& vocabulary);
  ~Compiler();

  // Takes from milliseconds to seconds. Throws Error. If `marked`, a text may end where kEndMark would complete the
  // format, and no token writes that character.
  std::shared_ptr<const Grammar> compile(const std::string& format, bool marked);

 private:
  struct Impl;
  std::unique_ptr<Impl> impl_;
};

int64_t memory_bytes(const Grammar& grammar);

// Throws Error if XGrammar cannot read a JSON Schema, or warns that it would leave out a part.
void check_schema(const std::string& schema);

// Throws Error if XGrammar cannot read a regex.
void check_regex_syntax(const std::string& pattern);

// A schema's grammar in EBNF, with a space after each comma and colon and no other whitespace.
std::string single_line_grammar(const std::string& schema);

}  // namespace sluice::grammar
