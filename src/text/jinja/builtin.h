#pragma once

#include <array>
#include <span>
#include <string_view>
#include <vector>

#include "base/error.h"
#include "text/jinja/heap.h"

namespace sluice::jinja {

// A template's own raise_exception, whose message is meant for the user as it is.
class Raised : public Error {
 public:
  using Error::Error;
};

struct Arguments {
  // Both give an absent value if there is no such argument.
  Value at(size_t position) const { return position < positional.size() ? positional[position] : Value{}; }
  Value find(std::string_view name) const;

  // Matches the arguments to parameters as Python does.
  template <typename... Names>
  std::array<Value, sizeof...(Names)> bind(Names... parameters) const {
    std::array<Value, sizeof...(Names)> values;
    match(std::array<std::string_view, sizeof...(Names)>{parameters...}, values);
    return values;
  }

  std::vector<Value> positional;
  std::vector<Entry> named;

 private:
  void match(std::span<const std::string_view> parameters, std::span<Value> values) const;
};

struct Call {
  Heap& heap;
  Value self;  // what is filtered or tested, or a method's object
  const Arguments& arguments;
};

struct Builtin {
  std::string_view name;
  Value (*run)(const Call&);  // null for a method that would change its object, which the sandbox hides
};

// All give null for an unknown name.
const Builtin* find_builtin(std::span<const Builtin> table, std::string_view name);
const Builtin* find_filter(std::string_view name);
const Builtin* find_sequence_filter(std::string_view name);
const Builtin* find_test(std::string_view name);
const Builtin* find_global(std::string_view name);
const Builtin* find_method(Kind kind, std::string_view name);

}  // namespace sluice::jinja
