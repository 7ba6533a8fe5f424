#pragma once

#include <span>
#include <string>
#include <string_view>
#include <vector>

// Searching text that is still being written. A marker is valid UTF-8, so no position here splits a character.
namespace sluice::chat {

using Markers = std::vector<std::string_view>;

constexpr std::string_view kWhitespace = " \t\r\n";

// Where the longest tail of `text` starts that more text could turn into a marker; text.size() if there is none.
size_t find_partial_marker(std::string_view text, std::span<const std::string_view> markers);

struct MarkerMatch {
  size_t position = 0;      // no marker starts before this, whatever follows
  std::string_view marker;  // empty unless a whole one is there
};

MarkerMatch find_marker(std::string_view text, std::span<const std::string_view> markers);

std::string_view trim_start(std::string_view text, std::string_view characters = kWhitespace);
std::string_view trim_end(std::string_view text, std::string_view characters = kWhitespace);

// Passes text on, but keeps back trailing `characters` until other text follows them.
class TrailingSpace {
 public:
  explicit TrailingSpace(std::string_view characters) : characters_(characters) {}

  std::string pass(std::string_view text);
  std::string take();

 private:
  std::string_view characters_;
  std::string held_;
};

}  // namespace sluice::chat
