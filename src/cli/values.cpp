#include "cli/values.h"

#include <charconv>
#include <cmath>
#include <optional>

#include "base/error.h"

namespace sluice::cli {
namespace {

template <typename Number>
std::optional<Number> read_whole(std::string_view text) {
  Number value{};
  const auto [end, error] = std::from_chars(text.data(), text.data() + text.size(), value);
  if (error != std::errc() || end != text.data() + text.size()) return std::nullopt;
  return value;
}

std::optional<int64_t> read_count(std::string_view text) {
  const size_t suffix = text.empty() ? std::string_view::npos : std::string_view("kmgKMG").find(text.back());
  if (suffix == std::string_view::npos) return read_whole<int64_t>(text);
  const auto amount = read_whole<double>(text.substr(0, text.size() - 1));
  const double count = amount.value_or(NAN) * std::pow(suffix < 3 ? 1000 : 1024, suffix % 3 + 1);
  return std::abs(count) < 0x1p62 ? std::optional<int64_t>(std::llround(count)) : std::nullopt;
}

}  // namespace

int64_t parse_count(std::string_view flag, std::string_view text, Range range) {
  const std::optional<int64_t> count = read_count(text);
  if (!count) fail("{} takes a whole number such as 64, 32k or 4G, not '{}'", flag, text);
  if (*count < range.least) fail("{} must be at least {}, not {}", flag, range.least, text);
  if (*count > range.most) fail("{} must be at most {}, not {}", flag, range.most, text);
  return *count;
}

double parse_real(std::string_view flag, std::string_view text) {
  const std::optional<double> value = read_whole<double>(text);
  if (!value || !std::isfinite(*value)) fail("{} takes a number, not '{}'", flag, text);
  return *value;
}

int64_t parse_gibibytes(std::string_view flag, std::string_view text) {
  constexpr double kGiB = 1 << 30, kMost = 1 << 20;
  const double size = parse_real(flag, text);
  if (size < 0 || size > kMost) fail("{} must be from 0 to {} GiB, not {}", flag, kMost, text);
  return static_cast<int64_t>(size * kGiB);
}

}  // namespace sluice::cli
