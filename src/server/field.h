#pragma once

#include <cstdint>
#include <functional>
#include <initializer_list>
#include <limits>
#include <memory>
#include <optional>
#include <string>
#include <string_view>
#include <vector>

#include "base/json_fwd.h"
#include "base/portable.h"

namespace sluice::server {

// A place in a request's JSON. Null counts as absent. Reading a value that is absent or of another type throws
// BadRequest with the field's path, such as messages[2].content.
class Field {
 public:
  // `path` is empty for a request's body.
  static Field parse(std::string_view text, std::string path = {});

  explicit operator bool() const { return value_ != nullptr; }
  const std::string& path() const { return path_; }

  // A member of an object. Of an absent field, every member is absent.
  Field operator[](std::string_view key) const;

  // Both do nothing on an absent field.
  void each(const std::function<void(const Field&)>& visit) const;
  void each_member(const std::function<void(const std::string& key, const Field&)>& visit) const;

  // A form has only strings, which then hold the JSON of a number, a list or an object. Any other value stays as it is.
  Field unquoted() const { return is_string() ? parse(string(), path_) : *this; }

  bool is_string() const;
  bool is_object() const;
  bool is_array_of_numbers() const;  // judged by its first item
  bool is(std::string_view text) const;

  // Present, and neither false nor empty.
  bool is_set() const;

  // Of an array or object; 0 if absent.
  size_t size() const;

  const std::string& string() const;
  std::string string_or(std::string_view fallback) const;
  bool boolean_or(bool fallback) const;
  float number() const;
  float number_or(float fallback) const { return *this ? number() : fallback; }
  int64_t integer(int64_t low = std::numeric_limits<int64_t>::min(),
                  int64_t high = std::numeric_limits<int64_t>::max()) const;
  int int_or(int fallback, int low = std::numeric_limits<int>::min(), int high = std::numeric_limits<int>::max()) const;
  std::vector<Token> tokens() const;

  // The string, which must be one of `choices`.
  const std::string& one_of(std::initializer_list<std::string_view> choices) const;

  // As JSON. Empty if absent.
  std::string text() const;
  std::string object_text() const;

  // Throws BadRequest: the path, then `complaint`.
  [[noreturn]] void reject(std::string_view complaint) const;

  // For members that would change the result and that Sluice cannot honour.
  void refuse_if_set(std::initializer_list<std::string_view> keys) const;

 private:
  Field(const std::shared_ptr<const Json>& owner, const Json* value, std::string path);

  const Json& expect(bool matches, std::string_view type) const;

  std::shared_ptr<const Json> value_;  // keeps the whole document alive
  std::string path_;
};

// For a setting that has several names: the first that is there, or else the first.
Field first_given(std::initializer_list<Field> fields);

}  // namespace sluice::server
