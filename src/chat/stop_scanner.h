#pragma once

#include <optional>
#include <string>
#include <string_view>
#include <vector>

#include "chat/markers.h"

namespace sluice::chat {

// Cuts text at the stop string that is complete first, and holds back what may become one.
class StopScanner {
 public:
  // `stops` are not empty, and outlive the scanner.
  StopScanner(const std::vector<std::string>& stops, bool include_stop);

  // The text that is now certain. A stop string that ends in `text` counts only if `armed`.
  std::string push(std::string_view text, bool armed);
  std::string finish();

  std::optional<std::string_view> matched() const { return matched_; }

 private:
  Markers stops_;
  bool include_stop_;
  std::string held_;
  std::optional<std::string_view> matched_;
};

}  // namespace sluice::chat
