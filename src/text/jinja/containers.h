#pragma once

#include <string_view>

#include "text/jinja/heap.h"

// Python's container protocols, with the fallbacks of Jinja's sandbox. Each throws Error where Python raises.
namespace sluice::jinja {

bool is_iterable(const Value& value);
Items iterate(Heap& heap, const Value& value);
size_t length(Heap& heap, const Value& value);

// `object.name` prefers a method to a key, and `object[key]` a key to a method.
Value attribute(Heap& heap, const Value& object, std::string_view name);
Value item(Heap& heap, const Value& object, const Value& key);
Value slice(Heap& heap, const Value& object, const Value& start, const Value& stop, const Value& step);

// Null if the key is missing.
Value* lookup(Heap& heap, Dict& dict, const Value& key);
void store(Heap& heap, Dict& dict, const Value& key, const Value& value);
Value pairs(Heap& heap, const Dict& dict, Kind kind);

}  // namespace sluice::jinja
