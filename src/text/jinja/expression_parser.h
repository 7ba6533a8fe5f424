#pragma once

#include <initializer_list>
#include <span>
#include <string_view>

#include "text/jinja/syntax.h"

namespace sluice::jinja {

// Recursive descent over Jinja's expressions, from the loosest binding to the tightest.
class ExpressionParser {
 public:
  // One level of recursion.
  class Level {
   public:
    explicit Level(ExpressionParser& parser);
    Level(const Level&) = delete;
    Level& operator=(const Level&) = delete;
    ~Level() { --depth_; }

   private:
    int& depth_;
  };

  explicit ExpressionParser(Syntax& syntax) : syntax_(syntax), next_(syntax.lexemes.data()) {}

  const Lexeme& peek() const { return *next_; }
  bool at(std::string_view word, size_t ahead = 0) const;  // a name or a symbol
  bool accept(std::string_view word);
  void expect(std::string_view word);
  std::string_view expect(Lexeme::Type type, std::string_view description);
  [[noreturn]] void unexpected(std::string_view wanted) const;

  Node* make(Form form, std::initializer_list<const Node*> children = {});
  Node* constant(const Value& value);
  Node* named(Form form, std::string_view name, std::initializer_list<const Node*> children = {});
  std::span<const Lexeme> parsed_since(const Lexeme& start) const { return {&start, next_}; }

  // Elements joined by commas are a tuple; one alone is itself.
  Node* tuple_of(Node* (ExpressionParser::*element)());

  // Calls `element` for each of a comma-separated list, through its `closer`.
  template <typename Element>
  void list_until(std::string_view closer, Element element) {
    while (!accept(closer)) {
      element();
      if (!at(closer)) expect(",");
    }
  }

  Node* expression();
  Node* disjunction();
  Node* target();
  Node* filter(const Node* subject);

 private:
  Node* conjunction();
  Node* negation();
  Node* comparison();
  Node* arithmetic(int precedence);
  Node* signed_operand();
  Node* with_filters(Node* node);
  Node* with_postfixes(Node* node);
  Node* primary();
  Node* number();
  Node* subscript(const Node* object);
  Node* test(const Node* subject);
  Node* with_arguments(Node* node);

  Syntax& syntax_;
  const Lexeme* next_;
  int depth_ = 0;
};

}  // namespace sluice::jinja
