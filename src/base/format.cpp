#include "base/format.h"

#include <fmt/format.h>

#include <array>

namespace sluice {

std::string format_erased(fmt::string_view pattern, fmt::format_args args) { return fmt::vformat(pattern, args); }

std::string join(const std::vector<std::string>& parts, std::string_view separator) {
  std::string text;
  for (const std::string& part : parts) {
    if (&part != parts.data()) text += separator;
    text += part;
  }
  return text;
}

std::string human_bytes(int64_t bytes) {
  constexpr std::array kUnits{"B", "KiB", "MiB", "GiB", "TiB"};
  auto amount = static_cast<double>(bytes);
  size_t unit = 0;
  for (; amount >= 1024 && unit + 1 < kUnits.size(); ++unit) amount /= 1024;
  return sluice::format("{:.{}f} {}", amount, unit == 0 ? 0 : 2, kUnits[unit]);
}

}  // namespace sluice
