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
  enum class Kind { decode, json, prefill, agent, stall, serve, busy, start, denoise };

  std::string name;
  Kind kind = Kind::decode;
  int size = 0;    // the N of its name: sequences, clients, tokens or seconds
  int drafts = 0;  // from the MTP head, in each step of a decode
};

// Reads a list such as "decode-8,prefill-1024,serve".
std::vector<Measure> parse_measures(const std::string& list);

// The --speculative-config that a measure is taken with. Empty if the user has `chosen` one and the measure allows it.
std::string speculation_for(const Measure& measure, bool chosen);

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
