#pragma once

#include <concepts>
#include <cstddef>
#include <initializer_list>
#include <optional>
#include <string>
#include <string_view>
#include <vector>

namespace sluice::server {

// A JSON value that exists only as text. Replies are written once and never searched, so they need no tree.
class JsonText {
 public:
  JsonText(std::nullptr_t = nullptr) : text_("null") {}
  JsonText(bool value) : text_(value ? "true" : "false") {}
  JsonText(std::integral auto value) : text_(std::to_string(value)) {}
  JsonText(float value);
  JsonText(std::string_view value);  // bytes that are not UTF-8 become U+FFFD
  JsonText(const std::string& value) : JsonText(std::string_view(value)) {}
  JsonText(const char* value) : JsonText(std::string_view(value)) {}

  template <typename T>
  JsonText(const std::optional<T>& value) : JsonText(value ? JsonText(*value) : JsonText()) {}

  JsonText(const std::vector<int>& numbers);  // a prompt's ids may be a million

  template <typename T>
  JsonText(const std::vector<T>& items) : text_("[]") {
    for (const T& item : items) push(item);
  }

  // `text` must be JSON.
  static JsonText verbatim(std::string text);

  // Extend an object and an array.
  JsonText& add(std::string_view key, const JsonText& value);
  JsonText& push(const JsonText& item);

  const std::string& text() const { return text_; }

 private:
  void reopen();

  std::string text_;
};

struct JsonMember {
  std::string_view key;
  const JsonText& value;
};

JsonText object(std::initializer_list<JsonMember> members = {});
JsonText array(std::initializer_list<JsonText> items = {});

}  // namespace sluice::server
