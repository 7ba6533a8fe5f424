#include "chat/python_arguments_format.h"

#include <algorithm>
#include <optional>
#include <utility>

#include "base/error.h"
#include "chat/call_arguments.h"
#include "text/grammar/formats.h"
#include "text/grammar/schema.h"

namespace sluice::chat {

using grammar::literal;
using grammar::sequence;

Json any_python_arguments() {
  const Json argument = sequence({grammar::regex("[A-Za-z_]\\w*="), grammar::json_value(true)});
  return grammar::optional(sequence({argument, grammar::repeated(sequence({literal(", "), argument}))}));
}

Json python_arguments_format(const Json& schema) {
  const Json& object = grammar::resolve(schema, schema);
  for (const char* key : {"minProperties", "maxProperties"}) {
    if (object.contains(key)) fail("`{}` cannot be enforced in this model's calls", key);
  }
  const Json required = object.value("required", Json::array()),
             properties = object.value("properties", Json::object());
  std::optional<Json> some;  // one or more of the arguments so far
  bool any_needed = false;
  for (const auto& entry : properties.items()) {
    const Json argument =
        sequence({literal(entry.key() + "="), grammar::json_value(standing_alone(entry.value(), schema))});
    const Json further = sequence({literal(", "), argument});
    const bool needed = std::find(required.begin(), required.end(), entry.key()) != required.end();
    std::vector<Json> ways;
    if (some) ways.push_back(sequence({std::move(*some), needed ? further : grammar::optional(further)}));
    if (!any_needed) ways.push_back(argument);
    some = grammar::either(std::move(ways));
    any_needed |= needed;
  }
  if (!some) return literal("");
  return any_needed ? std::move(*some) : grammar::optional(std::move(*some));
}

}  // namespace sluice::chat
