#pragma once

#include <string>
#include <utility>
#include <vector>

#include "cli/bench/client.h"

// The measures that go through HTTP.
namespace sluice::cli::bench {

struct Result {
  std::string measure;
  double value = 0;
  std::string unit;
  std::vector<std::pair<std::string, double>> details;
};

// Any measure but `start`, after a warm-up of its own.
Result take_measure(const Measure& measure, const Bench& settings, const Client& client, Prompts& prompts);

}  // namespace sluice::cli::bench
