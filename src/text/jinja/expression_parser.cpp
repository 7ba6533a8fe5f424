#include "text/jinja/expression_parser.h"

#include <optional>

#include "text/jinja/strings.h"

namespace sluice::jinja {
namespace {

constexpr int kMaxNesting = 200;

struct Infix {
  std::string_view symbol;
  Operator op;
  int precedence;
};

constexpr int kComparing = 0, kTightest = 4;
constexpr Infix kInfixes[] = {
    {"==", Operator::equal, 0},        {"!=", Operator::not_equal, 0}, {"<", Operator::less, 0},
    {"<=", Operator::less_equal, 0},   {">", Operator::greater, 0},    {">=", Operator::greater_equal, 0},
    {"in", Operator::in, 0},           {"+", Operator::add, 1},        {"-", Operator::subtract, 1},
    {"~", Operator::concatenate, 2},   {"*", Operator::multiply, 3},   {"/", Operator::divide, 3},
    {"//", Operator::floor_divide, 3}, {"%", Operator::modulo, 3},     {"**", Operator::power, 4},
};

std::optional<Operator> accept_infix(ExpressionParser& parser, int precedence) {
  if (precedence == kComparing && parser.at("not") && parser.at("in", 1)) {
    parser.expect("not");
    parser.expect("in");
    return Operator::not_in;
  }
  for (const Infix& infix : kInfixes) {
    if (infix.precedence == precedence && parser.accept(infix.symbol)) return infix.op;
  }
  return std::nullopt;
}

}  // namespace

ExpressionParser::Level::Level(ExpressionParser& parser) : depth_(parser.depth_) {
  if (++depth_ > kMaxNesting) fail_at(parser.peek().line, format("nesting is more than {} deep", kMaxNesting));
}

bool ExpressionParser::at(std::string_view word, size_t ahead) const {
  const Lexeme& lexeme = next_[ahead];
  return (lexeme.type == Lexeme::name || lexeme.type == Lexeme::symbol) && lexeme.text == word;
}

bool ExpressionParser::accept(std::string_view word) {
  if (!at(word)) return false;
  ++next_;
  return true;
}

void ExpressionParser::expect(std::string_view word) {
  if (!accept(word)) unexpected(format("'{}'", word));
}

std::string_view ExpressionParser::expect(Lexeme::Type type, std::string_view description) {
  if (next_->type != type) unexpected(description);
  return next_++->text;
}

void ExpressionParser::unexpected(std::string_view wanted) const {
  fail_at(next_->line, format("expected {}, but found {}", wanted,
                              next_->type == Lexeme::end ? "the end" : "'" + next_->text.substr(0, 40) + "'"));
}

Node* ExpressionParser::make(Form form, std::initializer_list<const Node*> children) {
  return &syntax_.nodes.emplace_back(Node{.form = form, .line = next_->line, .children = children});
}

Node* ExpressionParser::constant(const Value& value) {
  Node* node = make(Form::constant);
  node->constant = value;
  return node;
}

Node* ExpressionParser::named(Form form, std::string_view name, std::initializer_list<const Node*> children) {
  Node* node = make(form, children);
  node->name = name;
  if (form == Form::variable || form == Form::parameter) {
    node->symbol = syntax_.symbols.try_emplace(name, syntax_.symbols.size()).first->second;
  }
  return node;
}

Node* ExpressionParser::tuple_of(Node* (ExpressionParser::*element)()) {
  Node* first = (this->*element)();
  if (!at(",")) return first;
  Node* tuple = make(Form::tuple, {first});
  while (accept(",") && !at(")") && next_->type != Lexeme::print_close && next_->type != Lexeme::block_close) {
    tuple->children.push_back((this->*element)());
  }
  return tuple;
}

Node* ExpressionParser::target() {
  const Level level(*this);
  if (accept("(")) {
    Node* inner = tuple_of(&ExpressionParser::target);
    expect(")");
    return inner;
  }
  Node* variable = named(Form::variable, expect(Lexeme::name, "a name"));
  return accept(".") ? named(Form::attribute, expect(Lexeme::name, "a name"), {variable}) : variable;
}

Node* ExpressionParser::expression() {
  const Level level(*this);
  Node* node = disjunction();
  while (accept("if")) node = make(Form::conditional, {disjunction(), node, accept("else") ? expression() : nullptr});
  return node;
}

Node* ExpressionParser::disjunction() {
  Node* node = conjunction();
  while (accept("or")) node = make(Form::logical_or, {node, conjunction()});
  return node;
}

Node* ExpressionParser::conjunction() {
  Node* node = negation();
  while (accept("and")) node = make(Form::logical_and, {node, negation()});
  return node;
}

Node* ExpressionParser::negation() {
  if (!accept("not")) return comparison();
  const Level level(*this);
  return make(Form::logical_not, {negation()});
}

Node* ExpressionParser::comparison() {
  Node* node = arithmetic(kComparing + 1);
  for (Form form = Form::binary; const auto op = accept_infix(*this, kComparing); form = Form::chain) {
    node = make(form, {node, arithmetic(kComparing + 1)});
    node->op = *op;
  }
  return node;
}

Node* ExpressionParser::arithmetic(int precedence) {
  if (precedence > kTightest) return with_filters(signed_operand());
  Node* node = arithmetic(precedence + 1);
  while (const auto op = accept_infix(*this, precedence)) {
    node = make(Form::binary, {node, arithmetic(precedence + 1)});
    node->op = *op;
  }
  return node;
}

Node* ExpressionParser::signed_operand() {
  const bool negative = accept("-");
  if (!negative && !accept("+")) return with_postfixes(primary());
  const Level level(*this);
  Node* negated = make(Form::negate, {signed_operand()});
  return negative ? negated : make(Form::negate, {negated});
}

Node* ExpressionParser::with_filters(Node* node) {
  while (true) {
    if (accept("|")) {
      node = filter(node);
    } else if (accept("is")) {
      node = accept("not") ? make(Form::logical_not, {test(node)}) : test(node);
    } else if (at("(")) {
      node = with_arguments(make(Form::call, {node}));
    } else {
      return node;
    }
  }
}

Node* ExpressionParser::with_postfixes(Node* node) {
  while (true) {
    if (accept(".")) {
      node = next_->type == Lexeme::integer ? make(Form::item, {node, number()})
                                            : named(Form::attribute, expect(Lexeme::name, "a name"), {node});
    } else if (accept("[")) {
      node = subscript(node);
      expect("]");
    } else if (at("(")) {
      node = with_arguments(make(Form::call, {node}));
    } else {
      return node;
    }
  }
}

Node* ExpressionParser::primary() {
  if (accept("true") || accept("True")) return constant(boolean(true));
  if (accept("false") || accept("False")) return constant(boolean(false));
  if (accept("none") || accept("None")) return constant(none());
  if (next_->type == Lexeme::name) return named(Form::variable, next_++->text);
  if (next_->type == Lexeme::integer || next_->type == Lexeme::real) return number();
  if (next_->type == Lexeme::string) {
    std::string& joined = syntax_.lexemes[next_ - syntax_.lexemes.data()].text;
    while ((++next_)->type == Lexeme::string) joined += next_->text;
    return constant(text(joined));
  }
  if (accept("(")) {
    Node* inner = at(")") ? make(Form::tuple) : tuple_of(&ExpressionParser::expression);
    expect(")");
    return inner;
  }
  if (accept("[")) {
    Node* list = make(Form::list);
    list_until("]", [&] { list->children.push_back(expression()); });
    return list;
  }
  if (!accept("{")) unexpected("an expression");
  Node* dict = make(Form::dict);
  list_until("}", [&] {
    dict->children.push_back(expression());
    expect(":");
    dict->children.push_back(expression());
  });
  return dict;
}

Node* ExpressionParser::number() {
  const Lexeme& lexeme = *next_++;
  if (lexeme.type == Lexeme::real) {
    if (const std::optional<double> value = parse_real(lexeme.text)) return constant(real(*value));
  } else {
    const int prefix = lexeme.text.size() > 1 ? lexeme.text[1] | 0x20 : 0;
    const int base = prefix == 'x' ? 16 : prefix == 'o' ? 8 : prefix == 'b' ? 2 : 10;
    if (const std::optional<Integer> value = parse_integer(lexeme.text, base)) return constant(integer(*value));
  }
  fail_at(lexeme.line, "a number is malformed or too large");
}

Node* ExpressionParser::subscript(const Node* object) {
  const auto bound = [&] { return at(":") || at("]") ? nullptr : expression(); };
  const Node* start = at(":") ? nullptr : expression();
  if (!accept(":")) return make(Form::item, {object, start});
  return make(Form::slice, {object, start, bound(), accept(":") ? bound() : nullptr});
}

Node* ExpressionParser::filter(const Node* subject) {
  Node* node = named(Form::builtin, expect(Lexeme::name, "a filter"), {subject});
  node->builtin = find_filter(node->name);
  return at("(") ? with_arguments(node) : node;
}

Node* ExpressionParser::test(const Node* subject) {
  Node* node = named(Form::builtin, expect(Lexeme::name, "a test"), {subject});
  node->builtin = find_test(node->name);
  if (at("(")) return with_arguments(node);
  const bool is_literal =
      next_->type == Lexeme::string || next_->type == Lexeme::integer || next_->type == Lexeme::real;
  const bool is_name = next_->type == Lexeme::name && !at("else") && !at("or") && !at("and");
  if (is_literal || is_name || at("[") || at("{")) node->children.push_back(with_postfixes(primary()));
  return node;
}

Node* ExpressionParser::with_arguments(Node* node) {
  expect("(");
  list_until(")", [&] {
    if (const bool has_keys = accept("**"); has_keys || accept("*")) {
      node->children.push_back(make(has_keys ? Form::spread_keys : Form::spread, {expression()}));
    } else if (next_->type == Lexeme::name && at("=", 1)) {
      const std::string_view name = next_->text;
      next_ += 2;
      node->children.push_back(named(Form::keyword, name, {expression()}));
    } else {
      node->children.push_back(expression());
    }
  });
  return node;
}

}  // namespace sluice::jinja
