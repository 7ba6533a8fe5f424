#include "server/field.h"

#include <algorithm>
#include <cmath>
#include <utility>

#include "base/error.h"
#include "base/json.h"

namespace sluice::server {
namespace {

std::string member_path(const std::string& parent, std::string_view key) {
  return parent.empty() ? std::string(key) : sluice::format("{}.{}", parent, key);
}

// Some clients write every number as a float.
std::optional<int64_t> whole_number(const Json& value) {
  if (value.is_number_unsigned() && value.get<uint64_t>() > INT64_MAX) return std::nullopt;
  if (value.is_number_integer()) return value.get<int64_t>();
  if (!value.is_number()) return std::nullopt;
  const auto number = value.get<double>();
  return number == std::trunc(number) && std::abs(number) < 0x1p63 ? std::optional<int64_t>(number) : std::nullopt;
}

// Each takes a hundred bytes and more in every form that a request passes through, but only three in the text.
void check_parts(std::string_view text, std::string_view what) {
  constexpr size_t kMaxParts = 1 << 20;
  if (text.size() <= 2 * kMaxParts) return;
  size_t parts = 0;
  bool in_string = false;
  for (size_t i = 0; i < text.size(); ++i) {
    const char c = text[i];
    if (c == '\\') ++i;
    if (!in_string && (c == '"' || c == '[' || c == '{')) ++parts;
    if (c == '"') in_string = !in_string;
  }
  if (parts > kMaxParts) fail("{} has more than {} keys, strings, arrays and objects", what, kMaxParts);
}

}  // namespace

Field::Field(const std::shared_ptr<const Json>& owner, const Json* value, std::string path)
    : value_(owner, value && !value->is_null() ? value : nullptr), path_(std::move(path)) {}

Field Field::parse(std::string_view text, std::string path) {
  try {
    const std::string what = path.empty() ? "the body" : path;
    check_parts(text, what);
    const auto root = std::make_shared<const Json>(parse_json(text, what));
    return {root, root.get(), std::move(path)};
  } catch (const Error& error) {
    throw BadRequest(std::move(path), error.what());
  }
}

Field Field::operator[](std::string_view key) const {
  const Json* member = nullptr;
  if (value_) {
    const auto& members = expect(is_object(), "an object").get_ref<const Json::object_t&>();
    const auto found = std::ranges::find_if(members, [&](const auto& entry) { return entry.first == key; });
    if (found != members.end()) member = &found->second;
  }
  return {value_, member, member_path(path_, key)};
}

void Field::each(const std::function<void(const Field&)>& visit) const {
  if (!value_) return;
  size_t index = 0;
  for (const Json& item : expect(value_->is_array(), "an array")) {
    visit({value_, &item, sluice::format("{}[{}]", path_, index++)});
  }
}

void Field::each_member(const std::function<void(const std::string&, const Field&)>& visit) const {
  if (!value_) return;
  for (const auto& [key, value] : expect(is_object(), "an object").get_ref<const Json::object_t&>()) {
    visit(key, {value_, &value, member_path(path_, key)});
  }
}

bool Field::is_string() const { return value_ && value_->is_string(); }
bool Field::is_object() const { return value_ && value_->is_object(); }
bool Field::is_array_of_numbers() const { return size() > 0 && value_->is_array() && value_->front().is_number(); }
bool Field::is(std::string_view text) const { return is_string() && string() == text; }

bool Field::is_set() const {
  return value_ && !value_->empty() && !is("") && (!value_->is_boolean() || value_->get<bool>());
}

size_t Field::size() const { return value_ ? value_->size() : 0; }

const std::string& Field::string() const { return expect(is_string(), "a string").get_ref<const std::string&>(); }

std::string Field::string_or(std::string_view fallback) const { return value_ ? string() : std::string(fallback); }

bool Field::boolean_or(bool fallback) const {
  return value_ ? expect(value_->is_boolean(), "true or false").get<bool>() : fallback;
}

float Field::number() const {
  constexpr double kLargest = std::numeric_limits<float>::max();
  const auto number = expect(value_ && value_->is_number(), "a number").get<double>();
  return static_cast<float>(std::clamp(number, -kLargest, kLargest));
}

int64_t Field::integer(int64_t low, int64_t high) const {
  const std::optional<int64_t> number = whole_number(expect(value_ && value_->is_number(), "an integer"));
  if (!number || *number < low || *number > high) {
    reject(sluice::format("must be an integer from {} to {}, not {}", low, high, text()));
  }
  return *number;
}

int Field::int_or(int fallback, int low, int high) const {
  return value_ ? static_cast<int>(integer(low, high)) : fallback;
}

std::vector<Token> Field::tokens() const {
  std::vector<Token> tokens;
  for (const Json& item : expect(value_ && value_->is_array(), "an array of token ids")) {
    const int64_t id = whole_number(item).value_or(-1);
    if (id < 0 || id > INT32_MAX) reject(sluice::format("must hold token ids, and its item {} is none", tokens.size()));
    tokens.push_back(static_cast<Token>(id));
  }
  return tokens;
}

const std::string& Field::one_of(std::initializer_list<std::string_view> choices) const {
  if (std::ranges::count(choices, string()) == 0) {
    reject(sluice::format("'{:.64}' is not supported. Use one of: {}", string(),
                          join({choices.begin(), choices.end()}, ", ")));
  }
  return string();
}

std::string Field::text() const { return value_ ? to_text(*value_) : ""; }

std::string Field::object_text() const { return value_ ? to_text(expect(is_object(), "an object")) : ""; }

void Field::reject(std::string_view complaint) const {
  throw BadRequest(path_, sluice::format("{} {}", path_.empty() ? "the body" : path_, complaint));
}

void Field::refuse_if_set(std::initializer_list<std::string_view> keys) const {
  for (const std::string_view key : keys) {
    if (const Field member = (*this)[key]; member.is_set()) member.reject("is not supported");
  }
}

const Json& Field::expect(bool matches, std::string_view type) const {
  if (!value_) reject("is required");
  if (!matches) reject(sluice::format("must be {}, not of type {}", type, value_->type_name()));
  return *value_;
}

Field first_given(std::initializer_list<Field> fields) {
  const auto* given = std::ranges::find_if(fields, [](const Field& field) { return static_cast<bool>(field); });
  return given == fields.end() ? *fields.begin() : *given;
}

}  // namespace sluice::server
