// What may follow `is`: Jinja calls these tests.
#include "text/jinja/builtin.h"
#include "text/jinja/containers.h"
#include "text/jinja/operators.h"
#include "text/jinja/printing.h"

namespace sluice::jinja {
namespace {

template <Kind... kinds>
Value is_kind(const Call& call) {
  return boolean((call.self.is(kinds) || ...));
}

template <bool wanted>
Value is_boolean(const Call& call) {
  return boolean(call.self.is(Kind::boolean) && call.self.truthy() == wanted);
}

template <Operator op>
Value relation(const Call& call) {
  return apply(call.heap, op, call.self, call.arguments.bind("other")[0]);
}

Value leaves(const Call& call, const Value& divisor, int remainder) {
  return boolean(equal(call.heap, apply(call.heap, Operator::modulo, call.self, divisor), integer(remainder)));
}

Value ask_string(const Call& call, std::string_view method) {
  return find_method(Kind::string, method)->run({call.heap, text(to_string(call.heap, call.self)), call.arguments});
}

Value same_as(const Call& call) {
  const Value other = call.arguments.bind("other")[0];
  if (!other.is(call.self.kind)) return boolean(false);
  if (other.is(Kind::dict)) return boolean(other.dict == call.self.dict);
  if (other.has_items())
    return boolean(other.items.data() == call.self.items.data() && other.items.size() == call.self.items.size());
  return boolean(equal(call.heap, call.self, other));
}

constexpr Builtin kTests[] = {
    {"!=", relation<Operator::not_equal>},
    {"<", relation<Operator::less>},
    {"<=", relation<Operator::less_equal>},
    {"==", relation<Operator::equal>},
    {">", relation<Operator::greater>},
    {">=", relation<Operator::greater_equal>},
    {"boolean", is_kind<Kind::boolean>},
    {"callable", is_kind<Kind::macro, Kind::function, Kind::loop, Kind::undefined>},
    {"defined", [](const Call& call) { return boolean(!call.self.is(Kind::undefined)); }},
    {"divisibleby", [](const Call& call) { return leaves(call, call.arguments.bind("num")[0], 0); }},
    {"eq", relation<Operator::equal>},
    {"equalto", relation<Operator::equal>},
    {"escaped", [](const Call& call) { return boolean(call.self.markup); }},
    {"even", [](const Call& call) { return leaves(call, integer(2), 0); }},
    {"false", is_boolean<false>},
    {"filter", [](const Call& call) { return boolean(find_filter(call.self.as_text()) != nullptr); }},
    {"float", is_kind<Kind::real>},
    {"ge", relation<Operator::greater_equal>},
    {"greaterthan", relation<Operator::greater>},
    {"gt", relation<Operator::greater>},
    {"in", relation<Operator::in>},
    {"integer", is_kind<Kind::integer>},
    {"iterable", [](const Call& call) { return boolean(is_iterable(call.self)); }},
    {"le", relation<Operator::less_equal>},
    {"lessthan", relation<Operator::less>},
    {"lower", [](const Call& call) { return ask_string(call, "islower"); }},
    {"lt", relation<Operator::less>},
    {"mapping", is_kind<Kind::dict>},
    {"ne", relation<Operator::not_equal>},
    {"none", is_kind<Kind::none>},
    {"number", is_kind<Kind::boolean, Kind::integer, Kind::real>},
    {"odd", [](const Call& call) { return leaves(call, integer(2), 1); }},
    {"sameas", same_as},
    {"sequence", is_kind<Kind::string, Kind::list, Kind::tuple, Kind::range, Kind::dict, Kind::undefined>},
    {"string", is_kind<Kind::string>},
    {"test", [](const Call& call) { return boolean(find_test(call.self.as_text()) != nullptr); }},
    {"true", is_boolean<true>},
    {"undefined", is_kind<Kind::undefined>},
    {"upper", [](const Call& call) { return ask_string(call, "isupper"); }},
};

}  // namespace

const Builtin* find_test(std::string_view name) { return find_builtin(kTests, name); }

}  // namespace sluice::jinja
