#include "text/grammar/schema.h"

#include <algorithm>
#include <deque>
#include <initializer_list>
#include <set>
#include <string>
#include <utility>

#include "base/error.h"
#include "base/json.h"
#include "text/grammar/formats.h"
#include "text/grammar/grammar.h"

namespace sluice::grammar {
namespace {

using Pointer = Json::json_pointer;
using Types = std::set<std::string>;

constexpr int kMaxDepth = 32;
constexpr size_t kMaxSchemas = 2000;
constexpr size_t kMaxProperties = 500;
constexpr size_t kMaxCountedProperties = 24;  // XGrammar makes a rule for each property and count
constexpr size_t kMaxEnumValues = 5000;

bool among(std::string_view word, std::initializer_list<std::string_view> words) {
  return std::ranges::count(words, word) > 0;
}

// Of these XGrammar follows one, and then reads nothing else.
bool is_exclusive(std::string_view keyword) {
  return among(keyword, {"$ref", "const", "enum", "anyOf", "oneOf", "allOf"});
}

// The type of value that a keyword restricts, or null for an annotation.
const char* subject_of(std::string_view keyword) {
  if (among(keyword, {"minLength", "maxLength", "pattern"})) return "string";
  if (among(keyword, {"minimum", "maximum", "exclusiveMinimum", "exclusiveMaximum", "multipleOf"})) return "number";
  if (among(keyword, {"items", "prefixItems", "unevaluatedItems", "minItems", "maxItems"})) return "array";
  const bool of_objects = among(keyword, {"properties", "required", "additionalProperties", "unevaluatedProperties",
                                          "patternProperties", "propertyNames", "minProperties", "maxProperties"});
  return of_objects ? "object" : nullptr;
}

void refuse_unknown_to_xgrammar(const Json& node) {
  for (const char* keyword : {"not", "if", "contains", "minContains", "dependencies", "dependentRequired",
                              "dependentSchemas", "$dynamicRef", "$recursiveRef"}) {
    if (node.contains(keyword)) fail("`{}` cannot be enforced", keyword);
  }
  if (node.value("uniqueItems", false)) fail("`uniqueItems` cannot be enforced");
  if (node.contains("allOf") && node["allOf"].size() != 1) fail("`allOf` can be enforced only with one member");
}

void refuse_together(const Json& node, const char* keyword, std::initializer_list<const char*> others) {
  for (const char* other : others) {
    if (node.contains(keyword) && node.contains(other)) fail("`{}` cannot be enforced beside `{}`", other, keyword);
  }
}

// Those that `type` lists, in which a number includes an integer.
Types types_of(const Json& node) {
  if (!node.contains("type")) return {"null", "boolean", "integer", "number", "string", "array", "object"};
  Types types;
  for (const Json& name : node["type"]) types.insert(name.get<std::string>());
  if (types.contains("number")) types.insert("integer");
  return types;
}

void narrow_type(Json& node, const Types& allowed) {
  if (node == true) node = Json::object();
  Types types = types_of(node);
  std::erase_if(types, [&](const std::string& type) { return !allowed.contains(type); });
  if (types.contains("number")) types.erase("integer");
  if (types.empty()) fail("no value has both this `type` and that of a member");
  node["type"] = types.size() == 1 ? Json(*types.begin()) : Json(types);
}

// Those that `const` or `enum` lists; none if there is neither.
Json values_of(const Json& node) {
  if (node.contains("const")) return Json::array({node["const"]});
  return node.contains("enum") ? node["enum"] : Json::array();
}

void keep_values_of_type(Json& node) {
  const Types types = types_of(node);
  Json kept = Json::array();
  for (const Json& value : values_of(node)) {
    const bool whole = value.is_number() && value == static_cast<int64_t>(value.get<double>());
    if (types.contains(whole || value.is_number_integer() ? "integer" : value.type_name())) kept.push_back(value);
  }
  if (kept.empty() || kept.size() > kMaxEnumValues) fail("`enum` must have 1 to {} values of `type`", kMaxEnumValues);
  if (node.contains("enum")) node["enum"] = std::move(kept);
}

void rewrite_string(Json& node) {
  refuse_together(node, "format", {"pattern"});
  if (node.contains("pattern")) check_regex(node["pattern"].get_ref<const std::string&>());
  const std::string format = node.value("format", "uri");
  if (!among(format, {"date", "time", "date-time", "duration", "email", "hostname", "ipv4", "ipv6", "uuid", "uri",
                      "uri-reference", "uri-template", "json-pointer", "relative-json-pointer"})) {
    fail("the `format` '{:.64}' cannot be enforced", format);
  }
}

void rewrite_object(Json& node) {
  refuse_together(node, "patternProperties", {"properties", "required", "propertyNames"});
  refuse_together(node, "propertyNames", {"properties", "required"});
  const Json others = node.value("additionalProperties", node.value("unevaluatedProperties", Json(true)));
  for (const Json& key : node.value("required", Json::array())) {
    Json& properties = node["properties"];
    if (properties.contains(key.get<std::string>())) continue;
    if (others == false) fail("`required` lists '{:.64}', which `properties` lacks", key.get<std::string>());
    properties[key.get<std::string>()] = others;
    if (properties.size() > kMaxProperties) break;
  }
  const bool counted = node.contains("minProperties") || node.contains("maxProperties");
  const size_t most = counted ? kMaxCountedProperties : kMaxProperties;
  if (node.contains("properties") && node["properties"].size() > most) {
    fail("`properties` may have {} members{}", most, counted ? " beside `minProperties` or `maxProperties`" : "");
  }
  if (counted && node.contains("properties") && node.value("minProperties", 0.) > kMaxCountedProperties) {
    fail("`minProperties` may be {} beside `properties`", kMaxCountedProperties);
  }
  if (node.contains("patternProperties")) {
    for (const auto& entry : node["patternProperties"].items()) check_regex(entry.key());
  }
}

Pointer target_of(const Json& reference) {
  const auto& uri = reference.get_ref<const std::string&>();
  if (uri != "#" && !uri.starts_with("#/")) fail("`$ref` must be '#' or start with '#/'");
  return Pointer(uri.substr(1));
}

Pointer resolved_place(Pointer place, const Json& root) {
  for (int steps = 0; root.at(place).contains("$ref"); ++steps) {
    if (steps == kMaxDepth) fail("`$ref` leads through more than {} others", kMaxDepth);
    place = target_of(root.at(place)["$ref"]);
  }
  return place;
}

// Visits each schema that the root reaches, once. It holds places and not references, since objects move as they grow.
class Rewriter {
 public:
  explicit Rewriter(Json& root) : root_(root) {}

  void run() {
    add(Pointer(), 0);
    for (; !queue_.empty(); queue_.pop_front()) {
      const auto& [place, depth] = queue_.front();
      try {
        visit(place, depth);
      } catch (const std::exception& error) {
        fail("at #{:.200}, {}", place.to_string(), error.what());
      }
    }
  }

 private:
  void add(Pointer place, int depth) {
    if (!seen_.insert(place.to_string()).second) return;
    if (depth > kMaxDepth) fail("schemas may nest {} deep", kMaxDepth);
    if (seen_.size() > kMaxSchemas) fail("a schema may have {} parts", kMaxSchemas);
    queue_.emplace_back(std::move(place), depth);
  }

  void visit(const Pointer& place, int depth) {
    Json& node = root_.at(place);
    if (node.is_boolean()) return;
    if (!node.is_object()) fail("a schema must be an object");
    refuse_unknown_to_xgrammar(node);
    std::string exclusive;
    for (const auto& entry : node.items()) {
      if (is_exclusive(entry.key())) exclusive = entry.key();
    }
    exclusive.empty() ? rewrite_typed(node) : rewrite_exclusive(node, exclusive);

    if (node.contains("$ref")) add(target_of(node["$ref"]), depth + 1);
    for (const char* key :
         {"items", "unevaluatedItems", "additionalProperties", "unevaluatedProperties", "propertyNames"}) {
      if (node.contains(key)) add(place / key, depth + 1);
    }
    for (const char* key : {"properties", "patternProperties", "prefixItems", "anyOf", "oneOf", "allOf"}) {
      if (!node.contains(key)) continue;
      for (const auto& entry : node[key].items()) add(place / key / entry.key(), depth + 1);
    }
    if (exclusive == "oneOf" && tell_apart(place / "oneOf")) {
      const Json branches = root_.at(place / "oneOf");
      for (size_t i = 0; i < branches.size(); ++i) {
        root_.at(place)["anyOf"].push_back({{"$ref", "#" + (place / "oneOf" / i).to_string()}});
      }
    }
  }

  // Without a `type` XGrammar would allow any value.
  static void rewrite_typed(Json& node) {
    if (!node.contains("type")) {
      const char* subject = node.contains("format") ? "string" : nullptr;
      for (const auto& entry : node.items()) subject = subject ? subject : subject_of(entry.key());
      if (!subject) return;
      node["type"] = subject;
    }
    const Types types = types_of(node);
    if (types.contains("string")) rewrite_string(node);
    if (types.contains("object")) rewrite_object(node);
    if (types.contains("array") && !node.contains("prefixItems") && !node.contains("unevaluatedItems")) {
      node.emplace("items", true);
    }
    // Trying a leaf alone gives XGrammar's complaint a place.
    const bool leaf = !types.contains("object") && !types.contains("array");
    if (leaf && (node.contains("pattern") || node.contains("format") || node.contains("multipleOf"))) {
      check_schema(to_text(node));
    }
  }

  void rewrite_exclusive(Json& node, const std::string& keyword) const {
    for (const auto& entry : node.items()) {
      const std::string& other = entry.key();
      const bool both_list_values = among(keyword, {"const", "enum"}) && among(other, {"const", "enum"});
      if (other != keyword && !both_list_values && (is_exclusive(other) || subject_of(other))) {
        fail("`{}` cannot be enforced beside `{}`", other, keyword);
      }
    }
    if (among(keyword, {"const", "enum"})) return keep_values_of_type(node);
    if (!node.contains("type")) return;
    const Types types = types_of(node);
    if (keyword != "$ref") {
      for (Json& branch : node[keyword]) narrow_type(branch, types);
    } else if (!std::ranges::includes(types, types_of(resolve(node, root_)))) {
      fail("`type` cannot be enforced beside `$ref`");
    }
  }

  // A oneOf is an anyOf if a property has other values in each branch, which then gets to require it. XGrammar proves
  // this too, but not through $ref, which is how Pydantic writes a tagged union.
  bool tell_apart(const Pointer& list) {
    std::vector<Pointer> branches;
    for (size_t i = 0; i < root_.at(list).size(); ++i) branches.push_back(resolved_place(list / i, root_));
    if (branches.empty() || !root_.contains(branches.front() / "properties")) return false;
    const Json candidates = root_.at(branches.front() / "properties");
    for (const auto& candidate : candidates.items()) {
      if (!differ_in(branches, candidate.key())) continue;
      for (const Pointer& branch : branches) root_.at(branch)["required"].push_back(candidate.key());
      return true;
    }
    return false;
  }

  bool differ_in(const std::vector<Pointer>& branches, const std::string& key) const {
    std::set<Json> seen;
    return std::ranges::all_of(branches, [&](const Pointer& branch) {
      const Pointer property = branch / "properties" / key;
      if (!root_.contains(property) || types_of(root_.at(branch)) != Types{"object"}) return false;
      const Json values = values_of(resolve(root_.at(property), root_));
      const auto is_new = [&](const Json& value) { return value.is_primitive() && seen.insert(value).second; };
      return !values.empty() && std::all_of(values.begin(), values.end(), is_new);
    });
  }

  Json& root_;
  std::deque<std::pair<Pointer, int>> queue_;
  std::set<std::string> seen_;
};

}  // namespace

Json enforceable_schema(Json schema) {
  Rewriter(schema).run();
  check_schema(to_text(schema));
  return schema;
}

const Json& resolve(const Json& schema, const Json& root) {
  return schema.contains("$ref") ? root.at(resolved_place(target_of(schema["$ref"]), root)) : schema;
}

}  // namespace sluice::grammar
