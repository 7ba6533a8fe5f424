#pragma once

#include <chrono>
#include <cstdint>
#include <optional>
#include <string>
#include <vector>

#include "base/portable.h"

// What measuring a server and profiling an executor have in common.
namespace sluice::cli::bench {

using Clock = std::chrono::steady_clock;

inline double seconds_between(Clock::time_point start, Clock::time_point end) {
  return std::chrono::duration<double>(end - start).count();
}

// Decode steps that are left out once a batch is whole: its first ones drain prefills and capture graphs.
constexpr int kWarmUpSteps = 4;

struct Measure {
  enum class Kind { decode, prefill, agent, serve, start };

  std::string name;
  Kind kind = Kind::decode;
  int size = 0;  // sequences of a decode, tokens of a prefill or of an agent's conversation
};

// Reads a list such as "decode-8,prefill-1024,serve".
std::vector<Measure> parse_measures(const std::string& list);

// Random prompts that hit no cache.
class Prompts {
 public:
  Prompts(int vocab_size, std::optional<uint64_t> seed);

  std::vector<Token> next(int tokens);

 private:
  int vocab_size_;
  uint64_t seed_;
  uint64_t drawn_ = 0;
};

// The value that `share` of the others lie below, interpolated. 0 if there are none.
double quantile(std::vector<double> values, double share);

}  // namespace sluice::cli::bench
