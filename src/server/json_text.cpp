#include "server/json_text.h"

#include <algorithm>
#include <charconv>
#include <cmath>
#include <utility>

#include "base/format.h"
#include "base/json.h"

namespace sluice::server {
namespace {

void write_string(std::string& out, std::string_view value) {
  const auto plain = [](unsigned char c) { return c >= ' ' && c <= '~' && c != '"' && c != '\\'; };
  if (std::ranges::all_of(value, plain)) {
    out.append(1, '"').append(value).push_back('"');
  } else {
    out += to_text(std::string(value));
  }
}

}  // namespace

JsonText::JsonText(float value) : text_(std::isfinite(value) ? sluice::format("{}", value) : "null") {}

JsonText::JsonText(std::string_view value) { write_string(text_, value); }

JsonText::JsonText(const std::vector<int>& numbers) {
  constexpr size_t kLongest = sizeof("-2147483648");  // with its comma
  text_.resize(numbers.size() * kLongest + 2);
  char* end = text_.data();
  *end++ = '[';
  for (const int number : numbers) {
    end = std::to_chars(end, end + kLongest, number).ptr;
    *end++ = ',';
  }
  if (!numbers.empty()) --end;
  *end++ = ']';
  text_.resize(end - text_.data());
}

JsonText JsonText::verbatim(std::string text) {
  JsonText json;
  json.text_ = std::move(text);
  return json;
}

JsonText& JsonText::add(std::string_view key, const JsonText& value) {
  reopen();
  write_string(text_, key);
  text_.append(1, ':').append(value.text_).push_back('}');
  return *this;
}

JsonText& JsonText::push(const JsonText& item) {
  reopen();
  text_.append(item.text_).push_back(']');
  return *this;
}

void JsonText::reopen() {
  text_.pop_back();
  if (text_.size() > 1) text_.push_back(',');
}

JsonText object(std::initializer_list<JsonMember> members) {
  JsonText json = JsonText::verbatim("{}");
  for (const JsonMember& member : members) json.add(member.key, member.value);
  return json;
}

JsonText array(std::initializer_list<JsonText> items) {
  JsonText json = JsonText::verbatim("[]");
  for (const JsonText& item : items) json.push(item);
  return json;
}

}  // namespace sluice::server
