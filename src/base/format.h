#pragma once

#include <fmt/core.h>

#include <cstdint>
#include <string>
#include <string_view>
#include <vector>

namespace sluice {

std::string format_erased(fmt::string_view pattern, fmt::format_args args);

struct Formatter {
  template <typename... Args>
  std::string operator()(fmt::format_string<Args...> pattern, Args&&... args) const {
    return format_erased(pattern, fmt::make_format_args(args...));
  }
};

// fmt::format for numbers and strings. Its body is compiled once, which saves seconds in every other file. It is an
// object so that a call with a std::string does not find std::format too, which libstdc++ has from version 13 on.
inline constexpr Formatter format;

std::string join(const std::vector<std::string>& parts, std::string_view separator);

// "1.50 GiB"
std::string human_bytes(int64_t bytes);

}  // namespace sluice
