#pragma once

#include <cstdint>
#include <string>
#include <string_view>

namespace sluice::subword {

// Reads JSON in place. A vocabulary with its merges is a million values: a tree of them would dominate start-up.
class JsonCursor {
 public:
  explicit JsonCursor(std::string_view text) : text_(text) {}

  // The first character of the next value.
  char peek();

  // Valid until the next call.
  std::string_view string();

  int32_t natural();
  double number();

  // Passes over a value, and returns its text unchecked.
  std::string_view skip();

  void expect(char expected);

  // `read` must read each element.
  template <typename Read>
  void elements(Read read) {
    items('[', ']', read);
  }

  // `read` gets each key, and must read its value.
  template <typename Read>
  void members(Read read) {
    items('{', '}', [&] {
      const std::string_view key = string();
      expect(':');
      read(key);
    });
  }

 private:
  template <typename Read>
  void items(char open, char close, Read read) {
    expect(open);
    for (bool first = true; peek() != close; first = false) {
      if (!first) expect(',');
      read();
    }
    expect(close);
  }

  std::string_view escaped_string();
  [[noreturn]] void malformed() const;

  std::string_view text_;
  size_t at_ = 0;
  std::string unescaped_;
};

}  // namespace sluice::subword
