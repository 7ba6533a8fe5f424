#pragma once

#include <string_view>

#include "base/format.h"

// Lines on standard error. VLLM_LOGGING_LEVEL (DEBUG, INFO, WARNING, ERROR) sets the threshold.
namespace sluice::log {

enum class Level { debug, info, warning, error };

// Control characters are escaped, so text from a user cannot forge a line.
void write(Level level, std::string_view message);

template <typename... Args>
void debug(fmt::format_string<Args...> pattern, Args&&... args) {
  write(Level::debug, format_erased(pattern, fmt::make_format_args(args...)));
}

template <typename... Args>
void info(fmt::format_string<Args...> pattern, Args&&... args) {
  write(Level::info, format_erased(pattern, fmt::make_format_args(args...)));
}

template <typename... Args>
void warning(fmt::format_string<Args...> pattern, Args&&... args) {
  write(Level::warning, format_erased(pattern, fmt::make_format_args(args...)));
}

template <typename... Args>
void error(fmt::format_string<Args...> pattern, Args&&... args) {
  write(Level::error, format_erased(pattern, fmt::make_format_args(args...)));
}

}  // namespace sluice::log
