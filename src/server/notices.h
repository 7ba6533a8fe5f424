#pragma once

#include <mutex>
#include <set>
#include <string_view>

#include "base/log.h"

namespace sluice::server {

// Tells the operator, once for each kind, what requests ask for in vain. Safe to share between threads.
class Notices {
 public:
  // `notice` is a literal, so that no client can fill the log.
  void log_once(const char* notice) {
    const std::lock_guard lock(mutex_);
    if (logged_.insert(notice).second) log::warning("{}", notice);
  }

 private:
  std::mutex mutex_;
  std::set<std::string_view> logged_;
};

}  // namespace sluice::server
