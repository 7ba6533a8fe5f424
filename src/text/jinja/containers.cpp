#include "text/jinja/containers.h"

#include <algorithm>
#include <optional>
#include <string>

#include "base/error.h"
#include "text/jinja/builtin.h"
#include "text/jinja/operators.h"
#include "text/jinja/strings.h"
#include "text/utf8.h"

namespace sluice::jinja {
namespace {

constexpr size_t kLongestUnindexed = 16;

std::optional<Value> loop_attribute(const Loop& loop, std::string_view name) {
  const size_t size = loop.items.size();
  const size_t index = loop.index;
  if (name == "index0") return integer(index);
  if (name == "index") return integer(index + 1);
  if (name == "first") return boolean(index == 0);
  if (name == "last") return boolean(index + 1 == size);
  if (name == "length") return integer(size);
  if (name == "revindex") return integer(size - index);
  if (name == "revindex0") return integer(size - index - 1);
  if (name == "previtem" && index > 0) return loop.items[index - 1];
  if (name == "nextitem" && index + 1 < size) return loop.items[index + 1];
  if (name == "depth" || name == "depth0") return integer(name == "depth" ? 1 : 0);
  return std::nullopt;
}

// What Python's getattr finds.
std::optional<Value> own_attribute(Heap& heap, const Value& object, std::string_view name) {
  if (object.is(Kind::undefined)) object.is_not("defined");
  if (const Builtin* method = find_method(object.kind, name)) {
    if (method->run == nullptr) return undefined(heap.concatenate(name, " (templates cannot change a list or dict)"));
    return Value{Kind::function, Function{method, heap.keep(object)}};
  }
  if (object.is(Kind::loop)) return loop_attribute(*object.loop, name);
  const Value* found = object.is(Kind::name_space) ? lookup(heap, *object.dict, text(name)) : nullptr;
  return found != nullptr ? std::optional(*found) : std::nullopt;
}

Value character_at(Heap& heap, std::string_view string, int64_t index) {
  const std::string_view rest = string.substr(offset_of(heap, string, index));
  const bool is_before_start =
      index < 0 && rest.size() == string.size() && -index > static_cast<int64_t>(utf8::count(string));
  return rest.empty() || is_before_start ? undefined("the character") : text(rest.substr(0, utf8::first(rest).size));
}

std::vector<Value> stride(Heap& heap, Items items, const Value& start, const Value& stop, int64_t step) {
  const int64_t size = std::ssize(items);
  const int64_t lowest = step > 0 ? 0 : -1;
  const auto bound = [&](const Value& value, bool defaults_to_lowest) {
    if (!value.is_given()) return defaults_to_lowest ? lowest : lowest + size;
    const int64_t index = value.as_index();
    return std::clamp(index < 0 ? index + size : index, lowest, lowest + size);
  };
  std::vector<Value> picked;
  const int64_t end = bound(stop, step < 0);
  for (int64_t i = bound(start, step > 0); step > 0 ? i < end : i > end; i += step) picked.push_back(items[i]);
  heap.spend(picked.size());
  return picked;
}

}  // namespace

bool is_iterable(const Value& value) {
  return value.has_items() || value.is(Kind::string) || value.is(Kind::dict) || value.is(Kind::generator) ||
         value.is(Kind::undefined);
}

Items iterate(Heap& heap, const Value& value) {
  if (value.has_items()) return value.items;
  if (value.is(Kind::generator)) return std::exchange(*value.remaining, {});
  if (!is_iterable(value)) value.is_not("iterable");
  heap.claim(length(heap, value) * sizeof(Value));
  std::vector<Value> items;
  if (value.is(Kind::dict)) {
    for (const Entry& entry : value.dict->entries) items.push_back(entry.key);
  } else if (value.is(Kind::string)) {
    for (std::string_view rest = value.text; !rest.empty(); utf8::take(rest)) {
      items.push_back(text(rest.substr(0, utf8::first(rest).size)));
    }
  }
  return heap.sequence(items).items;
}

size_t length(Heap& heap, const Value& value) {
  if (value.has_items()) return value.items.size();
  if (value.is(Kind::dict)) return value.dict->entries.size();
  if (value.is(Kind::loop)) return value.loop->items.size();
  if (value.is(Kind::undefined)) return 0;
  if (!value.is(Kind::string)) value.is_not("something with a length");
  heap.spend_on(value.text);
  return utf8::count(value.text);
}

Value attribute(Heap& heap, const Value& object, std::string_view name) {
  if (const std::optional<Value> own = own_attribute(heap, object, name)) return *own;
  const Value* found = object.is(Kind::dict) ? lookup(heap, *object.dict, text(name)) : nullptr;
  return found != nullptr ? *found : undefined(name);
}

Value item(Heap& heap, const Value& object, const Value& key) {
  if (object.is(Kind::undefined)) object.is_not("defined");
  if (object.is(Kind::dict)) {
    if (const Value* found = lookup(heap, *object.dict, key)) return *found;
  } else if (object.is_indexed() && key.is_integral()) {
    const int64_t index = key.as_index() + (key.integer < 0 ? std::ssize(object.items) : 0);
    if (index >= 0 && index < std::ssize(object.items)) return object.items[index];
  } else if (object.is(Kind::string) && key.is_integral()) {
    return character_at(heap, object.text, key.as_index());
  }
  if (!key.is(Kind::string)) return undefined("the element");
  return own_attribute(heap, object, key.text).value_or(undefined(key.text));
}

Value slice(Heap& heap, const Value& object, const Value& start, const Value& stop, const Value& step) {
  if (!object.is_indexed() && !object.is(Kind::string)) object.is_not("a sequence");
  if (const int64_t by = step.is_given() ? step.as_index() : 1; by != 1) {
    if (by == 0) fail("a slice's step cannot be zero");
    const std::vector<Value> picked = stride(heap, iterate(heap, object), start, stop, by);
    return object.is(Kind::string) ? join(heap, picked, "") : heap.sequence(picked, object.kind);
  }
  const size_t size = object.is(Kind::string) ? object.text.size() : object.items.size();
  const auto offset = [&](const Value& bound) -> size_t {
    const int64_t index = bound.as_index();
    if (object.is(Kind::string)) return offset_of(heap, object.text, index);
    return std::clamp<int64_t>(index < 0 ? index + std::ssize(object.items) : index, 0, std::ssize(object.items));
  };
  const size_t first = start.is_given() ? offset(start) : 0;
  const size_t count = std::max(first, stop.is_given() ? offset(stop) : size) - first;
  if (object.is(Kind::string)) return text(object.text.substr(first, count));
  return {object.kind, object.items.subspan(first, count)};
}

Value* lookup(Heap& heap, Dict& dict, const Value& key) {
  if (key.is(Kind::string)) {
    heap.spend_on(key.text);
    if (dict.entries.size() > kLongestUnindexed) {
      const auto found = dict.index.find(key.text);
      return found == dict.index.end() ? nullptr : &dict.entries[found->second].value;
    }
  }
  for (Entry& entry : dict.entries) {
    if (key.is(Kind::string) ? entry.key.is(Kind::string) && entry.key.text == key.text : equal(heap, entry.key, key)) {
      return &entry.value;
    }
  }
  return nullptr;
}

void store(Heap& heap, Dict& dict, const Value& key, const Value& value) {
  if (Value* found = lookup(heap, dict, key)) {
    *found = value;
    return;
  }
  heap.claim(2 * sizeof(Entry));
  dict.entries.push_back({key, value});
  const size_t size = dict.entries.size();
  if (size <= kLongestUnindexed) return;
  for (size_t i = size == kLongestUnindexed + 1 ? 0 : size - 1; i < size; ++i) {
    if (dict.entries[i].key.is(Kind::string)) dict.index[dict.entries[i].key.text] = i;
  }
}

Value pairs(Heap& heap, const Dict& dict, Kind kind) {
  std::vector<Value> items;
  items.reserve(dict.entries.size());
  for (const Entry& entry : dict.entries) items.push_back(heap.pair(entry.key, entry.value));
  return heap.sequence(items, kind);
}

}  // namespace sluice::jinja
