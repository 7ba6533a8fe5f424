#pragma once

#include <memory>
#include <optional>
#include <string>
#include <string_view>

#include "base/json_fwd.h"

// The JSON that the call parsers read and write.
namespace sluice::chat {

// `text` as it stands between the quotes of a JSON string.
std::string escape_json(std::string_view text);

// The text of a JSON string, or nullopt if `json` is anything else.
std::optional<std::string> unquote_json(std::string_view json);

// The types that a schema allows for a value. They decide what a value written as bare text means.
class ValueTypes {
 public:
  // Follows $ref, anyOf, oneOf, allOf, enum and const. Allows any type where `schema` does not say.
  static ValueTypes of_parameter(const Json& schema, std::string_view name);

  static ValueTypes any();

  // Whether a value that starts like this is a string whatever follows.
  bool is_string(std::string_view start) const;

  // The JSON for a whole value.
  std::string to_json(std::string_view text) const;

 private:
  explicit ValueTypes(unsigned bits) : bits_(bits) {}

  unsigned bits_;
};

// A part of the schema `root` as a schema of its own. A $ref counts from the root, so that comes along.
Json standing_alone(Json part, const Json& root);

// A tool's parameters, parsed.
std::shared_ptr<const Json> parse_schema(std::string_view text);

}  // namespace sluice::chat
