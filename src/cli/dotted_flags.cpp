#include "cli/dotted_flags.h"

#include <algorithm>
#include <map>

#include "base/error.h"
#include "base/json.h"

namespace sluice::cli {
namespace {

Json read_value(const std::string& text) {
  try {
    return parse_json(text, "a value");
  } catch (const Error&) {
    return text;
  }
}

// a.b and 1 give {"a": {"b": 1}}.
Json nested(std::string_view keys, const Json& value) {
  const size_t dot = keys.find('.');
  Json object;
  object[std::string(keys.substr(0, dot))] =
      dot == std::string_view::npos ? value : nested(keys.substr(dot + 1), value);
  return object;
}

}  // namespace

std::vector<std::string> gather_dotted_flags(std::vector<std::string> arguments) {
  std::map<std::string, Json> objects;
  std::vector<std::string> kept;
  auto next = arguments.begin();
  while (next != arguments.end() && *next != "--") {
    const std::string& argument = *next++;
    const size_t dot = argument.find('.'), equals = argument.find('=');
    if (!argument.starts_with("--") || dot >= equals) {
      kept.push_back(argument);
      continue;
    }
    if (equals == std::string::npos && next == arguments.end()) fail("{} needs a value", argument);
    const Json value = read_value(equals == std::string::npos ? *next++ : argument.substr(equals + 1));
    objects[argument.substr(0, dot)].merge_patch(nested(argument.substr(0, equals).substr(dot + 1), value));
  }
  for (const auto& entry : objects) {
    const std::string& flag = entry.first;
    if (std::ranges::any_of(kept, [&](const std::string& other) { return other.substr(0, other.find('=')) == flag; })) {
      fail("give {} either as JSON or with dotted keys", flag);
    }
    kept.push_back(flag + "=" + to_text(entry.second));
  }
  kept.insert(kept.end(), next, arguments.end());
  return kept;
}

}  // namespace sluice::cli
