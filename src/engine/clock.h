#pragma once

#include <chrono>
#include <functional>

namespace sluice {

// Tells seconds since any fixed moment. Tests bring one of their own.
using EngineClock = std::function<double()>;

inline double steady_seconds() {
  return std::chrono::duration<double>(std::chrono::steady_clock::now().time_since_epoch()).count();
}

}  // namespace sluice
