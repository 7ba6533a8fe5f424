#include "chat/stop_scanner.h"

#include <algorithm>
#include <utility>

namespace sluice::chat {

StopScanner::StopScanner(const std::vector<std::string>& stops, bool include_stop)
    : stops_(stops.begin(), stops.end()), include_stop_(include_stop) {}

std::string StopScanner::push(std::string_view text, bool armed) {
  if (matched_) return {};
  const size_t seen = held_.size();
  held_ += text;

  size_t end = std::string::npos;
  for (const std::string_view stop : stops_) {
    const size_t start = held_.find(stop, seen - std::min(seen, stop.size() - 1));
    if (!armed || start == std::string::npos || start + stop.size() >= end) continue;
    end = start + stop.size();
    matched_ = stop;
  }
  if (matched_) return finish().substr(0, include_stop_ ? end : end - matched_->size());

  std::string certain = held_.substr(0, find_partial_marker(held_, stops_));
  held_.erase(0, certain.size());
  return certain;
}

std::string StopScanner::finish() { return std::exchange(held_, {}); }

}  // namespace sluice::chat
