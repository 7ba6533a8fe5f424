#pragma once

#include <compare>

#include "text/jinja/heap.h"

// Python's operators. Each throws Error where Python raises.
namespace sluice::jinja {

enum class Operator : uint8_t {
  add,
  subtract,
  multiply,
  divide,
  floor_divide,
  modulo,
  power,
  concatenate,
  equal,
  not_equal,
  less,
  less_equal,
  greater,
  greater_equal,
  in,
  not_in,
};

Value apply(Heap& heap, Operator op, const Value& left, const Value& right);
bool equal(Heap& heap, const Value& left, const Value& right);
std::partial_ordering compare(Heap& heap, const Value& left, const Value& right);

}  // namespace sluice::jinja
