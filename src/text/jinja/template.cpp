#include "text/jinja/template.h"

#include "base/json.h"
#include "text/jinja/containers.h"
#include "text/jinja/interpreter.h"

namespace sluice::jinja {
namespace {

// Strings are not copied.
Value from_json(Heap& heap, const Json& json) {
  heap.allow_for(sizeof(Entry));
  const Heap::Level level(heap);
  if (json.is_string()) {
    const auto& string = json.get_ref<const std::string&>();
    heap.allow_for(string.size());
    return text(string);
  }
  if (json.is_object()) {
    const Value result = heap.dict();
    for (const auto& [key, member] : json.get_ref<const Json::object_t&>()) {
      store(heap, *result.dict, text(key), from_json(heap, member));
    }
    return result;
  }
  if (json.is_array()) {
    std::vector<Value> items;
    items.reserve(json.size());
    for (const Json& element : json) items.push_back(from_json(heap, element));
    return heap.sequence(items);
  }
  if (json.is_number_unsigned()) return integer(json.get<uint64_t>());
  if (json.is_number_integer()) return integer(json.get<int64_t>());
  if (json.is_number()) return real(json.get<double>());
  return json.is_boolean() ? boolean(json.get<bool>()) : none();
}

}  // namespace

struct Template::Impl : Syntax {
  using Syntax::Syntax;
};

Template::Template(std::string_view source) : impl_(std::make_unique<Impl>(source)) {}
Template::Template(Template&&) noexcept = default;
Template::~Template() = default;

std::string Template::render(const Json& variables) const {
  Heap heap;
  const Value root = from_json(heap, variables);
  if (!root.is(Kind::dict)) root.is_not("an object of variables");
  return interpret(*impl_, heap, *root.dict);
}

}  // namespace sluice::jinja
