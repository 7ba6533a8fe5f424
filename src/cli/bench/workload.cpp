#include "cli/bench/workload.h"

#include <algorithm>
#include <cmath>
#include <sstream>

#include "base/error.h"
#include "cli/values.h"
#include "runtime/step.h"

namespace sluice::cli::bench {
namespace {

constexpr int kMostClients = 4096, kMostTokens = 1 << 24;

int size_of(const std::string& name, int most) {
  return static_cast<int>(parse_count("N of --measure " + name, name.substr(name.find('-') + 1), {.most = most}));
}

Measure parse_measure(const std::string& name) {
  using enum Measure::Kind;
  if (name.starts_with("decode-")) return {name, decode, size_of(name, kMostClients)};
  if (name.starts_with("json-")) return {name, json, size_of(name, kMostClients)};
  if (name.starts_with("prefill-")) return {name, prefill, size_of(name, kMostTokens)};
  if (name.starts_with("agent-")) return {name, agent, size_of(name, kMostTokens)};
  if (name.starts_with("stall-")) return {name, stall, size_of(name, kMostTokens)};
  if (name.starts_with("serve-")) return {name, serve, size_of(name, kMostClients)};
  if (name.starts_with("busy-")) return {name, busy, size_of(name, kMostClients)};
  if (name.starts_with("denoise-")) return {name, denoise, size_of(name, kMostClients)};
  if (name == "serve") return {name, serve};
  if (name == "start") return {name, start};
  if (const size_t dash = name.find('-'); name.starts_with("mtp") && dash != std::string::npos) {
    const int64_t drafts = parse_count("K of --measure " + name, name.substr(3, dash - 3), {.most = kMaxDrafts});
    return {name, decode, size_of(name, kMostClients), static_cast<int>(drafts)};
  }
  fail(
      "--measure: '{}' is not a measure; use decode-N, mtpK-N, json-N, prefill-N, agent-N, stall-N, serve, serve-N, "
      "sweep-N, busy-N, denoise-N or start",
      name);
}

}  // namespace

std::vector<Measure> parse_measures(const std::string& list) {
  std::vector<Measure> measures;
  std::istringstream items(list);
  for (std::string name; std::getline(items >> std::ws, name, ',');) {
    if (name.starts_with("sweep-")) {
      const int most = size_of(name, kMostClients);
      for (int clients = 1; clients < 2 * most; clients *= 2) {
        measures.push_back(parse_measure(sluice::format("serve-{}", std::min(clients, most))));
      }
    } else {
      measures.push_back(parse_measure(name));
    }
  }
  if (measures.empty()) fail("--measure needs a list such as decode-1,prefill-1024");
  return measures;
}

std::string speculation_for(const Measure& measure, bool chosen) {
  if (measure.drafts > 0) return sluice::format(R"({{"method":"mtp","num_speculative_tokens":{}}})", measure.drafts);
  return chosen ? "" : "none";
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
