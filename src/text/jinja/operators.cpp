#include "text/jinja/operators.h"

#include <algorithm>
#include <cmath>

#include "base/error.h"
#include "text/jinja/containers.h"
#include "text/jinja/formatting.h"
#include "text/jinja/printing.h"
#include "text/jinja/strings.h"

namespace sluice::jinja {
namespace {

[[noreturn]] void mismatch(std::string_view action, const Value& left, const Value& right) {
  for (const Value& operand : {left, right}) {
    if (operand.is(Kind::undefined)) operand.is_not("defined");
  }
  fail("cannot {} {} and {}", action, left.type_name(), right.type_name());
}

Integer checked(Operator op, Integer left, Integer right) {
  Integer result = 0;
  const bool overflows = op == Operator::add        ? __builtin_add_overflow(left, right, &result)
                         : op == Operator::subtract ? __builtin_sub_overflow(left, right, &result)
                                                    : __builtin_mul_overflow(left, right, &result);
  if (overflows || result == Integer{1} << 127) fail("an integer does not fit in 128 bits");
  return result;
}

Integer integer_arithmetic(Operator op, Integer left, Integer right) {
  if (op == Operator::power) {
    if (right == 0) return 1;
    const Integer half = integer_arithmetic(op, left, right / 2);
    return checked(Operator::multiply, checked(Operator::multiply, half, half), right % 2 == 0 ? 1 : left);
  }
  if (op != Operator::floor_divide && op != Operator::modulo) return checked(op, left, right);
  const bool rounded_up = left % right != 0 && (left < 0) != (right < 0);
  return op == Operator::modulo ? left % right + (rounded_up ? right : 0) : left / right - (rounded_up ? 1 : 0);
}

double real_arithmetic(Operator op, double left, double right) {
  switch (op) {
    case Operator::add: return left + right;
    case Operator::subtract: return left - right;
    case Operator::multiply: return left * right;
    case Operator::divide: return left / right;
    case Operator::power: return std::pow(left, right);
    default: break;
  }
  double remainder = std::fmod(left, right);
  if (remainder != 0 && (remainder < 0) != (right < 0)) remainder += right;
  return op == Operator::modulo ? std::copysign(remainder, right) : std::round((left - remainder) / right);
}

Value repeat(Heap& heap, const Value& sequence, int64_t times) {
  Value result = sequence.is(Kind::string) ? text("") : heap.sequence({}, sequence.kind);
  for (Value doubled = sequence; times > 0; times /= 2) {
    if (times % 2 == 1) result = apply(heap, Operator::add, result, doubled);
    if (times > 1) doubled = apply(heap, Operator::add, doubled, doubled);
  }
  return result;
}

Value arithmetic(Heap& heap, Operator op, const Value& left, const Value& right) {
  if (left.is_number() && right.is_number()) {
    const bool divides = op == Operator::divide || op == Operator::floor_divide || op == Operator::modulo;
    if (divides && !right.truthy()) fail("division by zero");
    const bool exact = left.is_integral() && right.is_integral() && op != Operator::divide &&
                       (op != Operator::power || right.integer >= 0);
    return exact ? integer(integer_arithmetic(op, left.integer, right.integer))
                 : real(real_arithmetic(op, left.as_real(), right.as_real()));
  }
  if (op == Operator::add && left.is(Kind::string) && right.is(Kind::string)) {
    if (!left.markup && !right.markup) return text(heap.concatenate(left.text, right.text));
    const std::string_view joined = heap.concatenate(escape_html(heap, left).text, escape_html(heap, right).text);
    return markup(joined);
  }
  if (op == Operator::add && left.is_indexed() && right.is(left.kind)) {
    return {left.kind, heap.concatenate(left.items, right.items)};
  }
  if (op == Operator::multiply) {
    if (right.is_integral() && (left.is(Kind::string) || left.is_indexed()))
      return repeat(heap, left, right.as_index());
    if (left.is_integral() && (right.is(Kind::string) || right.is_indexed()))
      return repeat(heap, right, left.as_index());
  }
  if (op == Operator::modulo && left.is(Kind::string)) return format_percent(heap, left.text, right);
  mismatch(op == Operator::add ? "add" : "do arithmetic on", left, right);
}

bool contains(Heap& heap, const Value& container, const Value& element) {
  if (container.is(Kind::string)) return search(heap, container.text, element.as_text()) != std::string_view::npos;
  if (container.is(Kind::dict)) return lookup(heap, *container.dict, element) != nullptr;
  const Items items = iterate(heap, container);
  return std::any_of(items.begin(), items.end(), [&](const Value& other) { return equal(heap, other, element); });
}

}  // namespace

Value apply(Heap& heap, Operator op, const Value& left, const Value& right) {
  switch (op) {
    case Operator::concatenate: return text(heap.concatenate(to_string(heap, left), to_string(heap, right)));
    case Operator::equal: return boolean(equal(heap, left, right));
    case Operator::not_equal: return boolean(!equal(heap, left, right));
    case Operator::less: return boolean(std::is_lt(compare(heap, left, right)));
    case Operator::less_equal: return boolean(std::is_lteq(compare(heap, left, right)));
    case Operator::greater: return boolean(std::is_gt(compare(heap, left, right)));
    case Operator::greater_equal: return boolean(std::is_gteq(compare(heap, left, right)));
    case Operator::in: return boolean(contains(heap, right, left));
    case Operator::not_in: return boolean(!contains(heap, right, left));
    default: return arithmetic(heap, op, left, right);
  }
}

bool equal(Heap& heap, const Value& left, const Value& right) {
  const Heap::Level level(heap);
  if (left.is_number() && right.is_number()) return std::is_eq(compare(heap, left, right));
  if (!right.is(left.kind)) return false;
  if (left.has_items()) {
    return std::equal(left.items.begin(), left.items.end(), right.items.begin(), right.items.end(),
                      [&](const Value& a, const Value& b) { return equal(heap, a, b); });
  }
  switch (left.kind) {
    case Kind::string: return left.text.size() == right.text.size() && std::is_eq(compare(heap, left, right));
    case Kind::dict: {
      const auto is_shared = [&](const Entry& entry) {
        const Value* other = lookup(heap, *right.dict, entry.key);
        return other != nullptr && equal(heap, entry.value, *other);
      };
      const std::vector<Entry>& entries = left.dict->entries;
      return left.dict == right.dict ||
             (entries.size() == right.dict->entries.size() && std::all_of(entries.begin(), entries.end(), is_shared));
    }
    case Kind::generator: return left.remaining == right.remaining;
    case Kind::name_space: return left.dict == right.dict;
    case Kind::loop: return left.loop == right.loop;
    case Kind::macro: return left.closure == right.closure;
    case Kind::function: return left.function.builtin == right.function.builtin;
    default: return true;
  }
}

std::partial_ordering compare(Heap& heap, const Value& left, const Value& right) {
  const Heap::Level level(heap);
  if (left.is_integral() && right.is_integral()) return left.integer <=> right.integer;
  if (left.is_number() && right.is_number()) return left.as_real() <=> right.as_real();
  if (left.is(Kind::string) && right.is(Kind::string)) {
    heap.spend(std::min(left.text.size(), right.text.size()) / 64);
    return left.text <=> right.text;
  }
  if (!left.is_indexed() || !right.is(left.kind)) mismatch("compare", left, right);
  for (size_t i = 0; i < std::min(left.items.size(), right.items.size()); ++i) {
    if (!equal(heap, left.items[i], right.items[i])) return compare(heap, left.items[i], right.items[i]);
  }
  return left.items.size() <=> right.items.size();
}

}  // namespace sluice::jinja
