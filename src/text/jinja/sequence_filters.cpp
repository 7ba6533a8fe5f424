#include <algorithm>

#include "text/jinja/builtin.h"
#include "text/jinja/containers.h"
#include "text/jinja/operators.h"
#include "text/jinja/printing.h"
#include "text/jinja/strings.h"

namespace sluice::jinja {
namespace {

std::vector<Value> elements(const Call& call) {
  const Items items = iterate(call.heap, call.self);
  call.heap.spend(items.size());
  return {items.begin(), items.end()};
}

// Follows an `attribute` argument such as "function.name" or "choices.0".
Value follow(Heap& heap, Value value, const Value& path, const Value& fallback = {}) {
  if (!path.is_given()) return value;
  if (!path.is(Kind::string)) return item(heap, value, path);
  heap.spend_on(path.text);
  for (size_t start = 0; start <= path.text.size();) {
    const std::string_view part = path.text.substr(start, path.text.find('.', start) - start);
    const std::optional<Integer> index = parse_integer(part, 10);
    value = item(heap, value, index ? integer(*index) : text(part));
    if (value.is(Kind::undefined) && fallback.is_given()) value = fallback;
    start += part.size() + 1;
  }
  return value;
}

// Each of `values` under the key by which it is compared.
std::vector<Entry> keyed(Heap& heap, Items values, const Value& path, const Value& case_sensitive) {
  heap.spend(values.size());
  std::vector<Entry> entries;
  for (const Value& value : values) {
    const Value key = follow(heap, value, path);
    const bool folds = key.is(Kind::string) && !case_sensitive.truthy();
    entries.push_back({folds ? change_case(heap, key.text, Case::lower) : key, value});
  }
  return entries;
}

auto by_key(Heap& heap, bool descending) {
  return [&heap, descending](const Entry& a, const Entry& b) {
    return std::is_lt(descending ? compare(heap, b.key, a.key) : compare(heap, a.key, b.key));
  };
}

Value sorted(Heap& heap, std::vector<Entry> entries, const Value& reverse) {
  std::stable_sort(entries.begin(), entries.end(), by_key(heap, reverse.truthy()));
  std::vector<Value> values(entries.size());
  std::transform(entries.begin(), entries.end(), values.begin(), [](const Entry& entry) { return entry.value; });
  return heap.sequence(values);
}

Value sort(const Call& call) {
  const auto [reverse, case_sensitive, path] = call.arguments.bind("reverse", "case_sensitive", "attribute");
  if (path.is(Kind::string) && search(call.heap, path.text, ",") != std::string_view::npos) {
    fail("sorting by several attributes is not supported");
  }
  return sorted(call.heap, keyed(call.heap, elements(call), path, case_sensitive), reverse);
}

Value dictsort(const Call& call) {
  const auto [case_sensitive, by, reverse] = call.arguments.bind("case_sensitive", "by", "reverse");
  if (!call.self.is(Kind::dict)) call.self.is_not("a mapping");
  const Value position = integer(by.or_else(text("key")).as_text() == "value" ? 1 : 0);
  const Items items = pairs(call.heap, *call.self.dict, Kind::list).items;
  return sorted(call.heap, keyed(call.heap, items, position, case_sensitive), reverse);
}

std::vector<Entry> keyed_by_arguments(const Call& call) {
  const auto [case_sensitive, path] = call.arguments.bind("case_sensitive", "attribute");
  return keyed(call.heap, elements(call), path, case_sensitive);
}

template <bool largest>
Value extreme(const Call& call) {
  const std::vector<Entry> entries = keyed_by_arguments(call);
  if (entries.empty()) return undefined("the extreme of an empty sequence");
  return std::min_element(entries.begin(), entries.end(), by_key(call.heap, largest))->value;
}

Value unique(const Call& call) {
  Dict& seen = *call.heap.dict().dict;
  std::vector<Value> kept;
  for (const Entry& entry : keyed_by_arguments(call)) {
    store(call.heap, seen, entry.key, none());
    if (seen.entries.size() > kept.size()) kept.push_back(entry.value);
  }
  return call.heap.sequence(kept, Kind::generator);
}

// The filter or test that the argument at `position` names, with the arguments that follow it.
class Delegate {
 public:
  Delegate(const Call& call, size_t position, const Builtin* (*find)(std::string_view))
      : heap_(call.heap), builtin_(find(call.arguments.at(position).as_text())), rest_(call.arguments) {
    if (builtin_ == nullptr) fail("no filter or test is named '{}'", call.arguments.at(position).text);
    rest_.positional.erase(rest_.positional.begin(), rest_.positional.begin() + static_cast<ptrdiff_t>(position) + 1);
  }

  Value operator()(const Value& value) const {
    const Heap::Level level(heap_);
    return builtin_->run({heap_, value, rest_});
  }

 private:
  Heap& heap_;
  const Builtin* builtin_;
  Arguments rest_;
};

Value map(const Call& call) {
  std::vector<Value> values = call.self.truthy() ? elements(call) : std::vector<Value>();
  if (call.arguments.positional.empty()) {
    const auto [path, fallback] = call.arguments.bind("attribute", "default");
    for (Value& value : values) value = follow(call.heap, value, path, fallback);
  } else if (!values.empty()) {
    std::transform(values.begin(), values.end(), values.begin(), Delegate(call, 0, find_filter));
  }
  return call.heap.sequence(values, Kind::generator);
}

template <bool wanted, bool by_attribute>
Value select(const Call& call) {
  if (!call.self.truthy()) return call.heap.sequence({}, Kind::generator);
  const size_t position = by_attribute ? 1 : 0;
  std::optional<Delegate> test;
  if (call.arguments.positional.size() > position) test.emplace(call, position, find_test);
  std::vector<Value> values = elements(call);
  std::erase_if(values, [&](const Value& value) {
    const Value tested = by_attribute ? follow(call.heap, value, call.arguments.at(0)) : value;
    return (test ? (*test)(tested) : tested).truthy() != wanted;
  });
  return call.heap.sequence(values, Kind::generator);
}

Value join_filter(const Call& call) {
  const auto [separator, path] = call.arguments.bind("d", "attribute");
  std::vector<Value> values = elements(call);
  for (Value& value : values) value = follow(call.heap, value, path);
  return join(call.heap, values, to_string(call.heap, separator.or_else(text(""))));
}

Value sum(const Call& call) {
  const auto [path, start] = call.arguments.bind("attribute", "start");
  Value total = start.or_else(integer(0));
  for (const Value& value : elements(call))
    total = apply(call.heap, Operator::add, total, follow(call.heap, value, path));
  return total;
}

Value first(const Call& call) {
  if (call.self.is(Kind::string)) return item(call.heap, call.self, integer(0));
  const Items items = iterate(call.heap, call.self);
  if (items.empty()) return undefined("the first item");
  if (call.self.is(Kind::generator)) *call.self.remaining = items.subspan(1);
  return items.front();
}

Value last(const Call& call) {
  if (call.self.is(Kind::string)) return item(call.heap, call.self, integer(-1));
  const Items items = iterate(call.heap, call.self);
  return items.empty() ? undefined("the last item") : items.back();
}

Value reverse(const Call& call) {
  std::vector<Value> values = elements(call);
  std::reverse(values.begin(), values.end());
  if (call.self.is(Kind::string)) return join(call.heap, values, "");
  return call.heap.sequence(values, call.self.is(Kind::generator) ? Kind::list : Kind::generator);
}

Value batch(const Call& call) {
  const auto [count, filler] = call.arguments.bind("linecount", "fill_with");
  if (count.as_index() <= 0) fail("a batch's size must be positive");
  const size_t size = count.as_index();
  std::vector<Value> values = elements(call);
  while (filler.is_given() && values.size() % size != 0) {
    call.heap.claim(sizeof(Value));
    values.push_back(filler);
  }
  std::vector<Value> batches;
  for (size_t start = 0; start < values.size(); start += size) {
    batches.push_back(call.heap.sequence(Items(values).subspan(start, std::min(size, values.size() - start))));
  }
  return call.heap.sequence(batches, Kind::generator);
}

Value items_filter(const Call& call) {
  if (call.self.is(Kind::undefined)) return call.heap.sequence({}, Kind::generator);
  if (!call.self.is(Kind::dict)) call.self.is_not("a mapping");
  return pairs(call.heap, *call.self.dict, Kind::generator);
}

Value count(const Call& call) { return integer(length(call.heap, call.self)); }

constexpr Builtin kFilters[] = {
    {"batch", batch},
    {"count", count},
    {"dictsort", dictsort},
    {"first", first},
    {"items", items_filter},
    {"join", join_filter},
    {"last", last},
    {"length", count},
    {"list",
     [](const Call& call) {
       return Value{Kind::list, iterate(call.heap, call.self)};
     }},
    {"map", map},
    {"max", extreme<true>},
    {"min", extreme<false>},
    {"reject", select<false, false>},
    {"rejectattr", select<false, true>},
    {"reverse", reverse},
    {"select", select<true, false>},
    {"selectattr", select<true, true>},
    {"sort", sort},
    {"sum", sum},
    {"unique", unique},
};

}  // namespace

const Builtin* find_sequence_filter(std::string_view name) { return find_builtin(kFilters, name); }

}  // namespace sluice::jinja
