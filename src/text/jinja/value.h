#pragma once

#include <cstdint>
#include <span>
#include <string_view>
#include <unordered_map>
#include <vector>

namespace sluice::jinja {

struct Builtin;
struct Closure;
struct Dict;
struct Loop;
struct Value;

// Python's integers have no bound. This one holds all of JSON's, and arithmetic fails rather than overflow it.
using Integer = __int128;
using Items = std::span<const Value>;

enum class Kind : uint8_t {
  absent,     // an argument that the call left out
  undefined,  // `text` names what was missing
  none,
  boolean,  // in `integer`
  integer,
  real,
  string,
  list,
  tuple,
  range,      // in `items`
  dict_keys,  // in `items`, as are the next two
  dict_values,
  dict_items,
  generator,  // `remaining` shrinks as it is read
  dict,
  name_space,  // in `dict`
  loop,
  macro,
  function,
};

// A builtin, with the value it is a method of.
struct Function {
  const Builtin* builtin;
  const Value* self;
};

// A Python value. It owns nothing: it points into the template, the variables or the render's Heap.
struct Value {
  Value() : integer(0) {}
  Value(Kind kind, Integer integer) : kind(kind), integer(integer) {}
  Value(Kind kind, double real) : kind(kind), real(real) {}
  Value(Kind kind, std::string_view text) : kind(kind), text(text) {}
  Value(Kind kind, Items items) : kind(kind), items(items) {}
  Value(Kind kind, Items* remaining) : kind(kind), remaining(remaining) {}
  Value(Kind kind, Dict* dict) : kind(kind), dict(dict) {}
  Value(Kind kind, Loop* loop) : kind(kind), loop(loop) {}
  Value(Kind kind, const Closure* closure) : kind(kind), closure(closure) {}
  Value(Kind kind, Function function) : kind(kind), function(function) {}

  Kind kind = Kind::absent;
  bool markup = false;  // a string marked safe, which escapes whatever is added to it
  union {
    Integer integer;
    double real;
    std::string_view text;
    Items items;
    Items* remaining;
    Dict* dict;
    Loop* loop;
    const Closure* closure;
    Function function;
  };

  bool is(Kind other) const { return kind == other; }
  bool is_integral() const { return is(Kind::integer) || is(Kind::boolean); }
  bool is_number() const { return is_integral() || is(Kind::real); }
  bool is_indexed() const { return is(Kind::list) || is(Kind::tuple) || is(Kind::range); }
  bool has_items() const { return kind >= Kind::list && kind <= Kind::dict_items; }
  bool is_given() const { return !is(Kind::absent) && !is(Kind::none); }
  Value or_else(const Value& fallback) const { return is(Kind::absent) ? fallback : *this; }

  bool truthy() const;

  // These throw Error on a value of another type.
  std::string_view as_text() const;
  int64_t as_index() const;
  double as_real() const;

  std::string_view type_name() const;

  // Throws Error saying that this value is undefined, or else that it is not `wanted`.
  [[noreturn]] void is_not(std::string_view wanted) const;
};

inline Value undefined(std::string_view name) { return {Kind::undefined, name}; }
inline Value none() { return {Kind::none, Integer{0}}; }
inline Value boolean(bool value) { return {Kind::boolean, Integer{value ? 1 : 0}}; }
inline Value integer(Integer value) { return {Kind::integer, value}; }
inline Value real(double value) { return {Kind::real, value}; }
inline Value text(std::string_view value) { return {Kind::string, value}; }

inline Value markup(std::string_view value) {
  Value safe = text(value);
  safe.markup = true;
  return safe;
}

// Python's int(number).
Value truncate(double number);

struct Entry {
  Value key, value;
};

struct Dict {
  std::vector<Entry> entries;                          // in order of insertion
  std::unordered_map<std::string_view, size_t> index;  // of string keys, once a search would be slow
};

struct Loop {
  Items items;
  size_t index;
  Value last_changed;
};

}  // namespace sluice::jinja
