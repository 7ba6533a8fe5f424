#include "base/progress.h"

#include <unistd.h>

#include <algorithm>
#include <cstdio>

#include "base/format.h"

namespace sluice {

ProgressBar::ProgressBar(std::string label, int64_t total_bytes)
    : label_(std::move(label)), total_(std::max<int64_t>(total_bytes, 1)) {}

ProgressBar::~ProgressBar() {
  if (last_drawn_ != start_) std::fputs("\r\x1b[K", stderr);
}

void ProgressBar::advance(int64_t bytes) {
  constexpr int kWidth = 30;
  static const bool on_terminal = isatty(STDERR_FILENO) != 0;
  const std::lock_guard lock(mutex_);
  done_ = std::clamp<int64_t>(done_ + bytes, 0, total_);
  const auto now = Clock::now();
  if (!on_terminal || now - last_drawn_ < std::chrono::milliseconds(200)) return;
  last_drawn_ = now;
  const auto rate =
      static_cast<int64_t>(static_cast<double>(done_) / std::chrono::duration<double>(now - start_).count());
  const std::string bar(done_ * kWidth / total_, '=');
  const std::string line = sluice::format("\r{} [{:<{}}] {} of {}, {}/s\x1b[K", label_, bar, kWidth, human_bytes(done_),
                                          human_bytes(total_), human_bytes(rate));
  std::fputs(line.c_str(), stderr);
}

}  // namespace sluice
