#include "runtime/slots.h"

#include <algorithm>

namespace sluice {

void Slot::admit(const Step::Admission& admission) {
  sampling_ = admission.sampling;
  biases_ = admission.biases;
  pages_.clear();
  last_sampled_ = kLastSampled;

  seen_.clear();
  std::vector<Token> tokens = admission.prompt;
  tokens.insert(tokens.end(), admission.output.begin(), admission.output.end());
  std::ranges::sort(tokens);  // so that every insertion is at the end
  for (const Token token : tokens) seen(token);
  for (const Token token : admission.prompt) seen(token).in_prompt = true;
  for (const Token token : admission.output) ++seen(token).times_output;
}

void Slot::assign(const Step::PageAssignment& assignment) {
  if (assignment.index >= std::ssize(pages_)) pages_.resize(assignment.index + 1, -1);
  pages_[assignment.index] = assignment.page;
}

void Slot::adjust(std::span<float> logits, int position) const {
  for (const LogitBias& bias : biases_) {
    if (position < bias.until) logits[bias.token] += bias.bias;
  }
  for (const Seen& entry : seen_) {
    logits[entry.token] = sampling_.penalise(logits[entry.token], entry.in_prompt, entry.times_output);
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

void update_slots(std::span<Slot> slots, const Step& step) {
  for (const Step::Admission& admission : step.admissions) slots[admission.slot].admit(admission);
  for (const Step::PageAssignment& assignment : step.pages) slots[assignment.slot].assign(assignment);
}

}  // namespace sluice
