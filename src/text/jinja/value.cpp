#include "text/jinja/value.h"

#include <algorithm>
#include <cmath>

#include "base/error.h"

namespace sluice::jinja {

bool Value::truthy() const {
  if (is_integral()) return integer != 0;
  if (has_items()) return !items.empty();
  if (is(Kind::real)) return real != 0;
  if (is(Kind::string)) return !text.empty();
  if (is(Kind::dict)) return !dict->entries.empty();
  return is_given() && !is(Kind::undefined);
}

std::string_view Value::as_text() const {
  if (!is(Kind::string)) is_not("a string");
  return text;
}

int64_t Value::as_index() const {
  constexpr Integer kBeyondAnySize = Integer{1} << 60;
  if (!is_integral()) is_not("an integer");
  return static_cast<int64_t>(std::clamp(integer, -kBeyondAnySize, kBeyondAnySize));
}

double Value::as_real() const {
  if (!is_number()) is_not("a number");
  return is(Kind::real) ? real : static_cast<double>(integer);
}

std::string_view Value::type_name() const {
  switch (kind) {
    case Kind::absent:
    case Kind::undefined: return "Undefined";
    case Kind::none: return "NoneType";
    case Kind::boolean: return "bool";
    case Kind::integer: return "int";
    case Kind::real: return "float";
    case Kind::string: return "str";
    case Kind::list: return "list";
    case Kind::tuple: return "tuple";
    case Kind::range: return "range";
    case Kind::dict_keys: return "dict_keys";
    case Kind::dict_values: return "dict_values";
    case Kind::dict_items: return "dict_items";
    case Kind::generator: return "generator";
    case Kind::dict: return "dict";
    case Kind::name_space: return "Namespace";
    case Kind::loop: return "LoopContext";
    case Kind::macro: return "Macro";
    case Kind::function: break;
  }
  return "function";
}

void Value::is_not(std::string_view wanted) const {
  if (is(Kind::absent)) fail("an argument is missing");
  if (is(Kind::undefined)) fail("'{}' is undefined", text.substr(0, 100));
  fail("a value of type {} is not {}", type_name(), wanted);
}

Value truncate(double number) {
  if (!(std::abs(number) < 0x1p127)) fail("{} does not fit in an integer", number);
  return integer(static_cast<Integer>(number));
}

}  // namespace sluice::jinja
