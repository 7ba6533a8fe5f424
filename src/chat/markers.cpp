#include "chat/markers.h"

#include <algorithm>
#include <utility>

namespace sluice::chat {

size_t find_partial_marker(std::string_view text, std::span<const std::string_view> markers) {
  size_t earliest = text.size();
  for (const std::string_view marker : markers) {
    for (size_t start = text.size() - std::min(text.size(), marker.size() - 1); start < earliest; ++start) {
      if (marker.starts_with(text.substr(start))) earliest = start;
    }
  }
  return earliest;
}

MarkerMatch find_marker(std::string_view text, std::span<const std::string_view> markers) {
  MarkerMatch match{.position = find_partial_marker(text, markers)};
  for (const std::string_view marker : markers) {
    if (const size_t position = text.find(marker); position < match.position) match = {position, marker};
  }
  return match;
}

std::string_view trim_start(std::string_view text, std::string_view characters) {
  return text.substr(std::min(text.find_first_not_of(characters), text.size()));
}

std::string_view trim_end(std::string_view text, std::string_view characters) {
  return text.substr(0, text.find_last_not_of(characters) + 1);
}

std::string TrailingSpace::pass(std::string_view text) {
  const std::string_view solid = trim_end(text, characters_);
  std::string passed = solid.empty() ? "" : take().append(solid);
  held_ += text.substr(solid.size());
  return passed;
}

std::string TrailingSpace::take() { return std::exchange(held_, {}); }

}  // namespace sluice::chat
