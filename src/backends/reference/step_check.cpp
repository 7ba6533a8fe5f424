#include "backends/reference/step_check.h"

#include <set>

#include "base/error.h"

namespace sluice::reference {
namespace {

void require(bool holds, const char* rule) {
  if (!holds) fail("invalid step: {}", rule);
}

}  // namespace

void StepCheck::operator()(const Step& step) {
  for (const Step::Copy& copy : step.state_copies) {
    require(copy.from != copy.to, "a state must be copied to another slot");
    slot(copy.to) = {.length = slot(copy.from).length};
  }
  for (const Step::Copy& copy : step.page_copies) {
    require(copy.from != copy.to, "a page must be copied to another page");
    for (const int page : {copy.from, copy.to}) check_page(page);
  }
  for (const Step::Admission& admission : step.admissions) admit(admission);
  for (const Step::PageAssignment& assignment : step.pages) {
    check_page(assignment.page);
    require(assignment.index >= 0 && assignment.index < ceil_div(capacity_.context, kPageTokens),
            "a page's index must lie within the context");
    slot(assignment.slot).pages[assignment.index] = assignment.page;
  }
  advance(step);
  read_out(step);
}

StepCheck::SlotState& StepCheck::slot(int index) {
  require(index >= 0 && index < capacity_.slots, "a slot must lie within the capacity");
  return slots_[index];
}

void StepCheck::check_page(int page) const {
  require(page >= 0 && page < capacity_.pages, "a page must lie within the capacity");
}

void StepCheck::admit(const Step::Admission& admission) {
  require(admission.biases.size() <= kMaxLogitBiases, "a sequence may have at most kMaxLogitBiases biases");
  for (const LogitBias& bias : admission.biases) require(is_token(bias.token), "a bias must be for a known token");
  for (const auto* tokens : {&admission.prompt, &admission.output}) {
    for (const Token token : *tokens) require(is_token(token), "penalties must count known tokens");
  }
  SlotState& state = slot(admission.slot);
  require(admission.position == 0 || (recurrent_ ? admission.position == state.length : admission.position > 0),
          "a sequence must start at 0, or where its slot's state ends");
  state = {.admitted = true, .length = admission.position};
}

void StepCheck::advance(const Step& step) {
  require(!step.tokens.empty() && std::ssize(step.tokens) <= capacity_.rows, "its rows must fit the capacity");
  require(std::ssize(step.sequences) <= capacity_.sequences(), "its sequences must fit the capacity");
  std::set<int> slots;
  std::map<int, bool> written;  // for each page in use
  size_t row = 0;
  bool prefilling = false;
  for (const Step::Sequence& sequence : step.sequences) {
    SlotState& state = slot(sequence.slot);
    require(state.admitted, "a slot must be admitted before it is used");
    require(slots.insert(sequence.slot).second, "a slot may appear once");
    require(sequence.rows > 1 || (sequence.rows == 1 && !prefilling), "sequences of one row must come first");
    prefilling = sequence.rows > 1;
    require(sequence.position == state.length, "a sequence must continue where its slot ended");
    state.length += sequence.rows;
    require(state.length <= capacity_.context, "a sequence must fit the context");
    for (int index = 0; capacity_.pages > 0 && index < ceil_div(state.length, kPageTokens); ++index) {
      require(state.pages.contains(index), "every position needs a page");
      const bool writes = index >= sequence.position / kPageTokens;
      const auto [entry, alone] = written.emplace(state.pages[index], writes);
      require(alone || !(writes || entry->second), "a page that is written must not be shared");
    }
    require(row + sequence.rows <= step.tokens.size(), "every row needs a token");
    for (int i = 0; i < sequence.rows; ++i, ++row) {
      require(step.tokens[row] == kLastSampled ? state.sampled : is_token(step.tokens[row]),
              "a token must be known, or kLastSampled after a sample");
    }
  }
  require(row == step.tokens.size(), "every token needs a row");
}

void StepCheck::read_out(const Step& step) {
  require(std::ssize(step.readouts) <= capacity_.readouts, "its readouts must fit the capacity");
  std::set<int> sampled;
  for (const Step::Readout& readout : step.readouts) {
    require(readout.sequence >= 0 && readout.sequence < std::ssize(step.sequences), "a readout needs a sequence");
    const Step::Sequence& sequence = step.sequences[readout.sequence];
    require(readout.row >= 0 && readout.row < sequence.rows, "a readout's row must lie within its sequence");
    require(readout.top_logprobs >= kNoLogprobs && readout.top_logprobs <= kMaxTopLogprobs,
            "a readout may have at most kMaxTopLogprobs alternatives");
    if (readout.token == kSample) {
      require(readout.row == sequence.rows - 1 && sampled.insert(sequence.slot).second,
              "only a sequence's last row can be sampled, and only once");
      slots_[sequence.slot].sampled = true;
    } else {
      require(is_token(readout.token), "a scored token must be known");
    }
  }
}

}  // namespace sluice::reference
