#pragma once

#include <cstdint>
#include <limits>
#include <string_view>

// Reads the values of flags. Each function throws Error, naming `flag`.
namespace sluice::cli {

struct Range {
  int64_t least = 1;
  int64_t most = std::numeric_limits<int>::max();
};

// A whole number with an optional suffix, as in vLLM: k, m and g are powers of 1000; K, M and G are powers of 1024.
int64_t parse_count(std::string_view flag, std::string_view text, Range range = {});

double parse_real(std::string_view flag, std::string_view text);

// In bytes.
int64_t parse_gibibytes(std::string_view flag, std::string_view text);

}  // namespace sluice::cli
