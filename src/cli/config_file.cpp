#include "cli/config_file.h"

#include <yaml-cpp/yaml.h>

#include <algorithm>
#include <string_view>

#include "base/error.h"
#include "base/file.h"
#include "server/json_text.h"

namespace sluice::cli {
namespace {

using server::JsonText;

// The same for --max_model_len=1, --max-model-len and --no-max-model-len.
std::string flag_of(const std::string& argument) {
  std::string flag = argument.substr(0, argument.find('='));
  std::ranges::replace(flag, '_', '-');
  return flag.starts_with("--no-") ? flag.erase(2, 3) : flag;
}

// A quoted scalar is text, whatever it looks like.
template <typename Value>
bool holds(const YAML::Node& node, Value& value) {
  return node.IsScalar() && node.Tag() == "?" && YAML::convert<Value>::decode(node, value);
}

JsonText to_json(const YAML::Node& node, int depth = 0) {
  constexpr int kDeepest = 16;  // an alias can hold itself
  if (depth > kDeepest) throw YAML::Exception(node.Mark(), "the value is nested too deeply");
  if (bool truth = false; holds(node, truth)) return truth;
  if (int64_t whole = 0; holds(node, whole)) return whole;
  if (double real = 0; holds(node, real)) return JsonText::verbatim(sluice::format("{}", real));
  if (node.IsScalar()) return node.Scalar();
  if (node.IsNull()) return nullptr;
  JsonText json = node.IsMap() ? server::object() : server::array();
  for (const auto& entry : node) {
    if (node.IsMap()) {
      json.add(entry.first.Scalar(), to_json(entry.second, depth + 1));
    } else {
      json.push(to_json(entry, depth + 1));
    }
  }
  return json;
}

// A switch for true or false, a flag for each item of a list, and JSON for a mapping.
void add_flags(const std::string& key, const YAML::Node& value, std::vector<std::string>& flags) {
  const auto add = [&](const YAML::Node& item) {
    const std::string text = item.IsScalar() ? item.Scalar() : to_json(item).text();
    if (text.empty()) throw YAML::Exception(item.Mark(), key + " is empty");
    flags.push_back(sluice::format("--{}={}", key, text));
  };
  if (bool on = false; holds(value, on)) {
    flags.push_back(on ? "--" + key : key.starts_with("no-") ? "--" + key.substr(3) : "--no-" + key);
  } else if (value.IsSequence()) {
    for (const YAML::Node& item : value) add(item);
  } else if (!value.IsNull()) {
    add(value);
  }
}

std::vector<std::string> read_flags(const std::string& file, const std::vector<std::string>& given) {
  std::vector<std::string> flags;
  try {
    const YAML::Node root = YAML::Load(read_text(file));
    if (!root.IsMap()) fail("{} must hold flags and their values, such as `port: 8000`", file);
    for (const auto& entry : root) {
      const std::string& key = entry.first.Scalar();
      if (std::ranges::count(given, flag_of("--" + key), flag_of) == 0) add_flags(key, entry.second, flags);
    }
  } catch (const YAML::Exception& error) {
    fail("{}, line {}: {}", file, error.mark.line + 1, error.msg);
  }
  return flags;
}

}  // namespace

std::vector<std::string> expand_config_file(std::vector<std::string> arguments) {
  constexpr std::string_view kFlag = "--config";
  const auto flag = std::ranges::find(arguments, kFlag, flag_of);
  if (flag == arguments.end() || arguments.front() != "serve") return arguments;
  const bool apart = *flag == kFlag;
  if (apart && flag + 1 == arguments.end()) fail("{} needs a value", kFlag);
  const std::string file = apart ? flag[1] : flag->substr(kFlag.size() + 1);
  arguments.erase(flag, flag + (apart ? 2 : 1));

  std::vector<std::string> given = arguments;
  if (arguments.size() > 1 && !arguments[1].starts_with('-')) given.emplace_back("--model");
  const std::vector<std::string> flags = read_flags(file, given);
  arguments.insert(std::ranges::find(arguments, "--"), flags.begin(), flags.end());
  return arguments;
}

}  // namespace sluice::cli
