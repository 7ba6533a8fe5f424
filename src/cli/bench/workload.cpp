#include "cli/bench/workload.h"

#include <algorithm>
#include <cmath>
#include <sstream>

#include "base/error.h"
#include "cli/values.h"

namespace sluice::cli::bench {
namespace {

Measure parse_measure(const std::string& name) {
  using enum Measure::Kind;
  const auto size = [&](int64_t most) {
    return static_cast<int>(parse_count("N of --measure " + name, name.substr(name.find('-') + 1), {.most = most}));
  };
  if (name.starts_with("decode-")) return {name, decode, size(4096)};
  if (name.starts_with("prefill-")) return {name, prefill, size(1 << 24)};
  if (name.starts_with("agent-")) return {name, agent, size(1 << 24)};
  if (name == "serve") return {name, serve};
  if (name == "start") return {name, start};
  fail("--measure: '{}' is not a measure; use decode-N, prefill-N, agent-N, serve or start", name);
}

}  // namespace

std::vector<Measure> parse_measures(const std::string& list) {
  std::vector<Measure> measures;
  std::istringstream items(list);
  for (std::string name; std::getline(items >> std::ws, name, ',');) measures.push_back(parse_measure(name));
  if (measures.empty()) fail("--measure needs a list such as decode-1,prefill-1024");
  return measures;
}

Prompts::Prompts(int vocab_size, std::optional<uint64_t> seed)
    : vocab_size_(vocab_size), seed_(seed.value_or(std::chrono::system_clock::now().time_since_epoch().count())) {}

std::vector<Token> Prompts::next(int tokens) {
  std::vector<Token> prompt(tokens);
  for (Token& token : prompt) token = static_cast<Token>(random_bits(seed_, drawn_++) % vocab_size_);
  return prompt;
}

double quantile(std::vector<double> values, double share) {
  if (values.empty()) return 0;
  std::ranges::sort(values);
  const double place = share * static_cast<double>(values.size() - 1);
  const auto below = static_cast<size_t>(place);
  return std::lerp(values[below], values[std::min(below + 1, values.size() - 1)], place - static_cast<double>(below));
}

}  // namespace sluice::cli::bench
