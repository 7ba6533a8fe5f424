#include "checkpoint/config.h"

#include <algorithm>

#include "base/error.h"
#include "base/file.h"
#include "base/json.h"

namespace sluice {
namespace {

bool is_integer_in(const Json& value, int least, int most) {
  return value.is_number_integer() && value.get<double>() >= least && value.get<double>() <= most;
}

// Python writes an infinite number as Infinity, which JSON lacks.
Json parse_with_infinities(std::string_view text, std::string_view what) {
  constexpr std::string_view kInfinity = "Infinity";
  std::string finite(text);
  bool quoted = false;
  for (size_t i = 0; i < text.size(); ++i) {
    if (text[i] == '"') quoted = !quoted;
    if (text[i] == '\\') {
      ++i;
    } else if (!quoted && text.substr(i).starts_with(kInfinity)) {
      finite.replace(i, kInfinity.size(), "1.00e308");
    }
  }
  return parse_json(finite, what);
}

void apply_overrides(Json& config, const Json& overrides) {
  if (!overrides.is_object()) fail("--hf-overrides must be a JSON object");
  const Json text = config.value("text_config", Json());
  for (const auto& [key, value] : overrides.get_ref<const Json::object_t&>()) {
    if (text.contains(key) && !config.contains(key)) {
      fail(R"(--hf-overrides: this model keeps {0} in text_config; write {{"text_config": {{"{0}": ...}}}})", key);
    }
    if (key == "text_config") {
      config[key].merge_patch(value);
    } else {
      config[key] = value;
    }
  }
}

}  // namespace

Config::Config(const std::filesystem::path& file, std::string_view overrides)
    : Config(parse(read_text(file), file.string(), overrides)) {}

Config Config::parse(std::string_view json, std::string file, std::string_view overrides) {
  Json object = parse_with_infinities(json, file);
  if (!object.is_object()) fail("{} must hold a JSON object", file);
  if (!overrides.empty()) {
    apply_overrides(object, parse_json(overrides, "--hf-overrides"));
    file += " with --hf-overrides";
  }
  Config config;
  config.object_ = std::make_shared<const Json>(std::move(object));
  config.file_ = std::move(file);
  return config;
}

std::vector<Config> Config::parse_list(std::string_view json, const std::string& file) {
  const Json list = parse_json(json, file);
  if (!list.is_array()) fail("{} must hold a JSON list", file);
  std::vector<Config> objects;
  for (const Json& item : list)
    objects.push_back(parse(to_text(item), sluice::format("{}, entry {}", file, objects.size())));
  return objects;
}

Config Config::completed(std::string_view defaults, std::vector<Spelling> spellings) const {
  Json object = parse_json(defaults, "a family's defaults");
  object.update(*object_);
  Config config = *this;
  config.object_ = std::make_shared<const Json>(std::move(object));
  config.spellings_ = std::move(spellings);
  return config;
}

std::string_view Config::spelt(std::string_view key) const {
  const auto spelling = std::ranges::find(spellings_, key, &Spelling::usual);
  if (spelling == spellings_.end()) return key;
  const auto stated = [&](std::string_view name) { return object_->contains(std::string(name)); };
  return stated(spelling->own) || !stated(key) ? spelling->own : key;
}

const Json* Config::find(std::string_view key) const {
  const auto found = object_->find(std::string(spelt(key)));
  return found == object_->end() || found->is_null() ? nullptr : &*found;
}

const Json& Config::get(std::string_view key) const {
  const Json* value = find(key);
  if (value == nullptr) refuse(key, "this model needs it; restore the file from the model's release");
  return *value;
}

void Config::refuse(std::string_view key, std::string_view reason) const {
  constexpr size_t kLongestQuote = 80;
  std::string value = has(key) ? to_text(*find(key)) : "missing";
  if (value.size() > kLongestQuote) value = value.substr(0, kLongestQuote) + "...";
  fail("{}: {}{} is {}, but {}", file_, prefix_, spelt(key), value, reason);
}

bool Config::has(std::string_view key) const { return find(key) != nullptr; }

bool Config::equals(std::string_view key, std::string_view json) const {
  return has(key) && get(key) == parse_with_infinities(json, key);
}

bool Config::is_empty(std::string_view key) const { return !has(key) || get(key).empty(); }

int Config::whole_number(std::string_view key, std::optional<int> fallback, int least, int most) const {
  if (fallback && !has(key)) return *fallback;
  if (!is_integer_in(get(key), least, most))
    refuse(key, sluice::format("it must be a whole number from {} to {}", least, most));
  return get(key).get<int>();
}

int Config::count(std::string_view key, std::optional<int> fallback) const {
  return whole_number(key, fallback, 1, kMaxCount);
}

int Config::size(std::string_view key, std::optional<int> fallback) const {
  return whole_number(key, fallback, 1, kMaxSize);
}

int Config::number(std::string_view key, std::optional<int> fallback) const {
  return whole_number(key, fallback, 0, kMaxSize);
}

double Config::positive(std::string_view key, std::optional<double> fallback) const {
  if (fallback && !has(key)) return *fallback;
  if (!get(key).is_number() || get(key).get<double>() <= 0) refuse(key, "it must be a positive number");
  return get(key).get<double>();
}

bool Config::flag(std::string_view key, bool fallback) const {
  if (!has(key)) return fallback;
  if (!get(key).is_boolean()) refuse(key, "it must be true or false");
  return get(key).get<bool>();
}

std::string Config::text(std::string_view key, std::optional<std::string_view> fallback) const {
  if (fallback && !has(key)) return std::string(*fallback);
  if (!get(key).is_string()) refuse(key, "it must be a string");
  return get(key).get<std::string>();
}

std::vector<const Json*> Config::list(std::string_view key) const {
  if (!has(key)) return {};
  if (!get(key).is_array()) return {find(key)};
  std::vector<const Json*> items;
  for (const Json& item : get(key)) items.push_back(&item);
  return items;
}

std::vector<std::string> Config::texts(std::string_view key) const {
  std::vector<std::string> texts;
  for (const Json* item : list(key)) {
    if (!item->is_string()) refuse(key, "it must be a list of strings");
    texts.push_back(item->get<std::string>());
  }
  return texts;
}

std::vector<int> Config::integers(std::string_view key) const {
  std::vector<int> integers;
  for (const Json* item : list(key)) {
    if (!is_integer_in(*item, INT32_MIN, INT32_MAX)) refuse(key, "it must be a list of whole numbers");
    integers.push_back(item->get<int>());
  }
  return integers;
}

std::vector<std::vector<int>> Config::integer_lists(std::string_view key) const {
  const auto is_integer = [](const Json& item) { return is_integer_in(item, INT32_MIN, INT32_MAX); };
  std::vector<std::vector<int>> lists;
  for (const Json* item : list(key)) {
    if (!item->is_array() || !std::all_of(item->begin(), item->end(), is_integer))
      refuse(key, "it must be a list of lists of whole numbers");
    lists.push_back(item->get<std::vector<int>>());
  }
  return lists;
}

std::vector<double> Config::numbers(std::string_view key) const {
  std::vector<double> numbers;
  for (const Json* item : list(key)) {
    if (!item->is_number()) refuse(key, "it must be a list of numbers");
    numbers.push_back(item->get<double>());
  }
  return numbers;
}

std::vector<double> Config::positives(std::string_view key) const {
  std::vector<double> numbers;
  for (const Json* item : list(key)) {
    if (!item->is_number() || item->get<double>() <= 0) refuse(key, "it must be a list of positive numbers");
    numbers.push_back(item->get<double>());
  }
  return numbers;
}

Config Config::enter(std::string_view key, const Json& value) const {
  if (!value.is_object()) refuse(key, "it must be an object");
  Config child = *this;
  child.object_ = {object_, &value};
  child.spellings_.clear();
  child.prefix_.append(key).append(".");
  return child;
}

Config Config::child(std::string_view key) const { return enter(key, get(key)); }

std::vector<std::pair<std::string, Config>> Config::children() const {
  std::vector<std::pair<std::string, Config>> children;
  for (const auto& [key, value] : object_->get_ref<const Json::object_t&>()) {
    children.emplace_back(key, enter(key, value));
  }
  return children;
}

std::string Config::choice(std::string_view key, const std::vector<std::string>& supported) const {
  std::string chosen = text(key, supported.front());
  if (std::ranges::find(supported, chosen) == supported.end()) {
    refuse(key, "Sluice supports only " + join(supported, ", "));
  }
  return chosen;
}

void Config::forbid(std::string_view key) const {
  if (!is_empty(key) && get(key) != Json(false)) refuse(key, "Sluice does not support models that use this option");
}

void Config::allow_only(const std::vector<std::string>& keys) const {
  for (const auto& [key, value] : object_->get_ref<const Json::object_t&>()) {
    if (std::ranges::count(keys, key) == 0) refuse(key, "here Sluice supports only " + join(keys, ", "));
  }
}

Config text_config(const Config& config) { return config.has("text_config") ? config.child("text_config") : config; }

}  // namespace sluice
