#pragma once

#include <deque>
#include <string_view>
#include <unordered_map>
#include <vector>

#include "text/jinja/builtin.h"
#include "text/jinja/lexer.h"
#include "text/jinja/operators.h"

namespace sluice::jinja {

// A variable's name, numbered.
using Symbol = uint32_t;

// Each form lists its children. [x] may be null.
enum class Form : uint8_t {
  constant,
  variable,
  list,         // elements...
  tuple,        // elements...
  dict,         // key, value, key, value...
  attribute,    // object
  item,         // object, key
  slice,        // object, [start], [stop], [step]
  call,         // callee, arguments...
  builtin,      // [subject], arguments...: a filter or a test. The subject is null where a block supplies it
  keyword,      // value: a named argument
  spread,       // value: *arguments
  spread_keys,  // value: **arguments
  negate,       // operand
  logical_not,  // operand
  logical_and,  // left, right
  logical_or,   // left, right
  binary,       // left, right
  chain,        // comparison, right: the later link of a < b < c
  conditional,  // condition, then, [otherwise]

  block,      // statements...
  print,      // value
  branch,     // condition, block, condition, block..., and perhaps a last block
  loop,       // target, iterable, [condition], block, [block for no turns]
  assign,     // target, value
  capture,    // block, [filters]: an expression, the block's text
  scope,      // block, target, value, target, value...
  macro,      // block, parameters...: an expression
  parameter,  // [default]
  leave_loop,
  next_turn,
};

struct Node {
  Form form;
  int line;
  std::vector<const Node*> children;
  std::string_view name;  // of a variable, attribute, builtin, keyword, parameter or macro
  Symbol symbol;
  Operator op;
  Value constant;
  const Builtin* builtin;  // null if unknown, which as in Jinja is no fault in a branch not taken
  bool takes_varargs, takes_kwargs;
};

// Nodes point into the lexemes and at each other.
struct Syntax {
  static constexpr Symbol kLoop = 0, kCaller = 1, kVarargs = 2, kKwargs = 3;

  // Throws Error, with the line, on bad syntax.
  explicit Syntax(std::string_view source);
  Syntax(const Syntax&) = delete;
  Syntax& operator=(const Syntax&) = delete;

  std::vector<Lexeme> lexemes;
  std::deque<Node> nodes;
  std::unordered_map<std::string_view, Symbol> symbols{
      {"loop", kLoop}, {"caller", kCaller}, {"varargs", kVarargs}, {"kwargs", kKwargs}};
  const Node* root;
};

}  // namespace sluice::jinja
