#include "runtime/slots.h"

#include <algorithm>

namespace sluice {

void Slot::admit(const Step::Admission& admission) {
  sampling_ = admission.sampling;
  biases_ = admission.biases;
  stops_ = admission.stops;
  length_ = admission.position;
  pages_.clear();
  window_pages_.clear();
  last_sampled_ = kLastSampled;

  seen_.clear();
  std::vector<Token> tokens = admission.prompt;
  tokens.insert(tokens.end(), admission.output.begin(), admission.output.end());
  std::ranges::sort(tokens);  // so that every insertion is at the end
  for (const Token token : tokens) seen(token);
  for (const Token token : admission.prompt) seen(token).in_prompt = true;
  for (const Token token : admission.output) ++seen(token).times_output;
}

void Slot::enter(std::vector<int>& table, const Step::PageAssignment& assignment) {
  if (assignment.index >= std::ssize(table)) table.resize(assignment.index + 1, -1);
  table[assignment.index] = assignment.page;
}

void Slot::adjust(std::span<float> logits, int position, std::span<const Token> drafts) const {
  for (const LogitBias& bias : biases_) {
    if (position < bias.until) logits[bias.token] += bias.bias;
  }
  if (!sampling_.penalises()) return;
  const auto penalise = [&](const Seen& entry) {
    const int times = entry.times_output + static_cast<int>(std::ranges::count(drafts, entry.token));
    logits[entry.token] = sampling_.penalise(logits[entry.token], entry.in_prompt, times);
  };
  for (const Seen& entry : seen_) penalise(entry);
  for (auto draft = drafts.begin(); draft != drafts.end(); ++draft) {
    const bool repeated = std::find(drafts.begin(), draft, *draft) != draft;
    if (!repeated && !std::ranges::binary_search(seen_, *draft, {}, &Seen::token)) penalise({*draft});
  }
}

void Slot::record_sample(Token token) {
  last_sampled_ = token;
  if (sampling_.penalises()) ++seen(token).times_output;
}

Slot::Seen& Slot::seen(Token token) {
  const auto place = std::ranges::lower_bound(seen_, token, {}, &Seen::token);
  return place != seen_.end() && place->token == token ? *place : *seen_.insert(place, {token});
}

}  // namespace sluice
