#include "chat/call_arguments.h"

#include <algorithm>
#include <array>
#include <utility>

#include "base/error.h"
#include "base/json.h"
#include "chat/markers.h"

namespace sluice::chat {
namespace {

enum : unsigned { kNull = 1, kBoolean = 2, kInteger = 4, kFraction = 8, kString = 16, kArray = 32, kObject = 64 };
constexpr unsigned kAny = 127;

unsigned type_named(const Json& name) {
  constexpr std::array<std::pair<const char*, unsigned>, 7> kTypes{{{"null", kNull},
                                                                    {"boolean", kBoolean},
                                                                    {"integer", kInteger},
                                                                    {"number", kInteger | kFraction},
                                                                    {"string", kString},
                                                                    {"array", kArray},
                                                                    {"object", kObject}}};
  const auto* type = std::ranges::find_if(kTypes, [&](const auto& entry) { return name == entry.first; });
  return type == kTypes.end() ? kAny : type->second;
}

unsigned type_of(const Json& value) {
  if (value.is_number()) return value.is_number_integer() ? kInteger : kFraction;
  return type_named(value.type_name());
}

const Json* member(const Json& object, std::string_view key) {
  const auto found = object.find(std::string(key));
  return found == object.end() ? nullptr : &*found;
}

std::optional<Json> try_parse(std::string_view text) {
  try {
    return parse_json(text, "a value");
  } catch (const Error&) {
    return std::nullopt;
  }
}

// Walks a schema that may refer to itself, so it gives up after a number of steps.
class SchemaWalk {
 public:
  explicit SchemaWalk(const Json& root) : root_(root) {}

  const Json* property(const Json& schema, std::string_view name) {
    if (--steps_left_ < 0) return nullptr;
    const Json* properties = member(schema, "properties");
    const Json* found = properties ? member(*properties, name) : nullptr;
    if (const Json* target = referent(schema); target && !found) found = property(*target, name);
    for (const char* key : {"allOf", "anyOf", "oneOf"}) {
      for (const Json& branch : list(schema, key)) found = found ? found : property(branch, name);
    }
    if (const Json* others = member(schema, "additionalProperties"); others && others->is_object() && !found) {
      found = others;
    }
    return found;
  }

  unsigned types(const Json& schema) {
    if (--steps_left_ < 0) return kAny;
    unsigned allowed = kAny;
    const auto narrow_to_union = [&](const char* key, const auto& types_of_item) {
      unsigned either = 0;
      for (const Json& item : list(schema, key)) either |= types_of_item(item);
      if (either != 0) allowed &= either;
    };
    narrow_to_union("type", type_named);
    narrow_to_union("enum", type_of);
    for (const char* key : {"anyOf", "oneOf"}) narrow_to_union(key, [&](const Json& branch) { return types(branch); });
    for (const Json& branch : list(schema, "allOf")) allowed &= types(branch);
    if (const Json* value = member(schema, "const")) allowed &= type_of(*value);
    if (const Json* target = referent(schema)) allowed &= types(*target);
    if (const Json* nullable = member(schema, "nullable"); nullable && *nullable == true) allowed |= kNull;
    return allowed;
  }

 private:
  // Iterating a string visits the string itself, and iterating null visits nothing.
  static const Json& list(const Json& schema, const char* key) {
    static const Json none;
    const Json* items = member(schema, key);
    return items ? *items : none;
  }

  const Json* referent(const Json& schema) const {
    const Json* reference = member(schema, "$ref");
    if (!reference || !reference->is_string()) return nullptr;
    const auto& uri = reference->get_ref<const std::string&>();
    try {
      return uri.starts_with('#') ? &root_.at(Json::json_pointer(uri.substr(1))) : nullptr;
    } catch (const Json::exception&) {
      return nullptr;
    }
  }

  const Json& root_;
  int steps_left_ = 256;
};

// Templates print earlier values as Python does, and models imitate them.
std::string_view from_python(std::string_view text) {
  return text == "None" ? "null" : text == "True" ? "true" : text == "False" ? "false" : text;
}

bool redirect_references(Json& node) {
  if (!node.is_structured()) return false;
  bool found = node.contains("$ref") && node["$ref"].is_string() && node["$ref"].get<std::string>().starts_with('#');
  if (found) node["$ref"] = "#/$tool" + node["$ref"].get<std::string>().substr(1);
  for (Json& part : node) found = redirect_references(part) || found;
  return found;
}

}  // namespace

std::string escape_json(std::string_view text) {
  const std::string quoted = to_text(std::string(text));
  return quoted.substr(1, quoted.size() - 2);
}

std::optional<std::string> unquote_json(std::string_view json) {
  const std::optional<Json> value = try_parse(json);
  if (!value || !value->is_string()) return std::nullopt;
  return value->get<std::string>();
}

ValueTypes ValueTypes::of_parameter(const Json& schema, std::string_view name) {
  const Json* property = SchemaWalk(schema).property(schema, name);
  return ValueTypes(property ? SchemaWalk(schema).types(*property) : kAny);
}

ValueTypes ValueTypes::any() { return ValueTypes(kAny); }

bool ValueTypes::is_string(std::string_view start) const {
  if (bits_ != (kString | kNull)) return bits_ == kString;
  return trim_end(trim_start(start)).size() > std::string_view("null").size();
}

std::string ValueTypes::to_json(std::string_view text) const {
  // The model's own spelling is passed on, so a number keeps all its digits.
  const std::string_view literal = from_python(trim_end(trim_start(text)));
  const std::optional<Json> value = try_parse(literal);
  const bool may_be_string = (bits_ & kString) != 0;
  if (value && (!may_be_string || (type_of(*value) & bits_ & ~kString) != 0)) return std::string(literal);
  return to_text(std::string(text));
}

Json standing_alone(Json part, const Json& root) {
  if (!redirect_references(part)) return part;
  Json redirected = root;
  redirect_references(redirected);
  part["$tool"] = std::move(redirected);
  return part;
}

std::shared_ptr<const Json> parse_schema(std::string_view text) {
  return std::make_shared<const Json>(try_parse(text).value_or(nullptr));
}

}  // namespace sluice::chat
