#include "text/jinja/syntax.h"

#include <algorithm>
#include <utility>

#include "text/jinja/expression_parser.h"

namespace sluice::jinja {
namespace {

constexpr size_t kMaxSourceBytes = size_t{1} << 20;

class StatementParser : ExpressionParser {
 public:
  explicit StatementParser(Syntax& syntax) : ExpressionParser(syntax) {}

  // Statements up to the end, or else up to the name of one of the `enders`.
  Node* block(std::initializer_list<std::string_view> enders) {
    const Level level(*this);
    Node* node = make(Form::block);
    while (peek().type != Lexeme::end) {
      if (peek().type == Lexeme::data) {
        node->children.push_back(make(Form::print, {constant(text(expect(Lexeme::data, "text")))}));
      } else if (peek().type == Lexeme::print_open) {
        expect(Lexeme::print_open, "'{{'");
        node->children.push_back(make(Form::print, {expressions()}));
        expect(Lexeme::print_close, "'}}'");
      } else {
        expect(Lexeme::block_open, "'{%'");
        if (std::any_of(enders.begin(), enders.end(), [&](std::string_view ender) { return at(ender); })) return node;
        node->children.push_back(statement());
        expect(Lexeme::block_close, "'%}'");
      }
    }
    if (enders.size() != 0) unexpected(format("'{}'", *enders.begin()));
    return node;
  }

 private:
  Node* expressions() { return tuple_of(&ExpressionParser::expression); }
  Node* targets() { return tuple_of(&ExpressionParser::target); }

  Node* body(std::initializer_list<std::string_view> enders) {
    accept(":");
    expect(Lexeme::block_close, "'%}'");
    return block(enders);
  }

  Node* body_through(std::string_view ender) {
    Node* node = body({ender});
    expect(ender);
    return node;
  }

  // A body that is an expression's, out of which `break` cannot jump.
  Node* closed_body(std::string_view ender) {
    const int loops = std::exchange(open_loops_, 0);
    Node* node = body_through(ender);
    open_loops_ = loops;
    return node;
  }

  Node* statement() {
    if (accept("if")) return branch();
    if (accept("for")) return loop();
    if (accept("set")) return assignment();
    if (accept("macro")) return macro_definition();
    if (accept("call")) return call_block();
    if (accept("filter")) return make(Form::print, {capture(filter(nullptr), "endfilter")});
    if (accept("with")) return scope();
    if (accept("generation")) return make(Form::scope, {closed_body("endgeneration")});
    if (open_loops_ > 0 && accept("break")) return make(Form::leave_loop);
    if (open_loops_ > 0 && accept("continue")) return make(Form::next_turn);
    fail_at(peek().line, format("the tag '{}' is out of place or not supported", peek().text.substr(0, 40)));
  }

  Node* branch() {
    Node* node = make(Form::branch);
    do {
      node->children.push_back(tuple_of(&ExpressionParser::disjunction));
      node->children.push_back(body({"endif", "elif", "else"}));
    } while (accept("elif"));
    if (accept("else")) node->children.push_back(body({"endif"}));
    expect("endif");
    return node;
  }

  Node* loop() {
    Node* node = make(Form::loop, {targets()});
    expect("in");
    node->children.push_back(tuple_of(&ExpressionParser::disjunction));
    node->children.push_back(accept("if") ? expression() : nullptr);
    if (at("recursive")) fail_at(peek().line, "recursive loops are not supported; use a macro");
    ++open_loops_;
    node->children.push_back(body({"endfor", "else"}));
    --open_loops_;
    node->children.push_back(accept("else") ? body({"endfor"}) : nullptr);
    expect("endfor");
    return node;
  }

  Node* capture(const Node* filters, std::string_view ender) {
    while (accept("|")) filters = filter(filters);
    return make(Form::capture, {closed_body(ender), filters});
  }

  Node* assignment() {
    Node* node = make(Form::assign, {targets()});
    node->children.push_back(accept("=") ? expressions() : capture(nullptr, "endset"));
    return node;
  }

  Node* scope() {
    Node* node = make(Form::scope, {nullptr});
    while (peek().type != Lexeme::block_close) {
      if (node->children.size() > 1) expect(",");
      node->children.push_back(target());
      expect("=");
      node->children.push_back(expression());
    }
    node->children[0] = body_through("endwith");
    return node;
  }

  Node* signature(std::string_view name) {
    Node* macro = named(Form::macro, name, {nullptr});
    if (!accept("(")) return macro;
    list_until(")", [&] {
      const std::string_view parameter = expect(Lexeme::name, "a parameter");
      macro->children.push_back(named(Form::parameter, parameter, {accept("=") ? expression() : nullptr}));
    });
    return macro;
  }

  // A macro accepts extra arguments only if its body names them.
  Node* with_body(Node* macro, std::string_view ender) {
    const Lexeme& start = peek();
    macro->children[0] = closed_body(ender);
    for (const Lexeme& lexeme : parsed_since(start)) {
      macro->takes_varargs |= lexeme.type == Lexeme::name && lexeme.text == "varargs";
      macro->takes_kwargs |= lexeme.type == Lexeme::name && lexeme.text == "kwargs";
    }
    return macro;
  }

  Node* macro_definition() {
    const std::string_view name = expect(Lexeme::name, "a name");
    return make(Form::assign, {named(Form::variable, name), with_body(signature(name), "endmacro")});
  }

  Node* call_block() {
    Node* caller = signature("caller");
    Node* call = expression();
    if (call->form != Form::call) fail_at(call->line, "a call block needs a call");
    call->children.push_back(named(Form::keyword, "caller", {with_body(caller, "endcall")}));
    return make(Form::print, {call});
  }

  int open_loops_ = 0;
};

}  // namespace

Syntax::Syntax(std::string_view source) {
  if (source.size() > kMaxSourceBytes) fail("the template is larger than {}", human_bytes(kMaxSourceBytes));
  lexemes = lex(source);
  root = StatementParser(*this).block({});
}

}  // namespace sluice::jinja
