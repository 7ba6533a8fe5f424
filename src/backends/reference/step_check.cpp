#include "backends/reference/step_check.h"

#include <algorithm>
#include <utility>

#include "base/error.h"
#include "runtime/traffic.h"

namespace sluice::reference {
namespace {

void require(bool holds, const char* rule) {
  if (!holds) fail("invalid step: {}", rule);
}

}  // namespace

StepCheck::StepCheck(const Capacity& capacity, int vocab_size, bool recurrent, int most_drafted)
    : capacity_(capacity),
      vocab_size_(vocab_size),
      recurrent_(recurrent),
      most_drafted_(most_drafted),
      paged_(capacity.pages > 0),
      slots_(capacity.slots + capacity.host_slots) {}

StepCheck::StepCheck(const Capacity& capacity, const Program& program)
    : StepCheck(capacity, program.vocab_size(), stored_bytes(program, {}).per_slot > 0,
                program.drafter ? program.drafter->most_drafts : 0) {
  window_ = program.window();
  if (window_ > 0) paged_ = stored_bytes(program, {}).per_page > 0;
  causal_ = program.causal();
  takes_features_ = program.feature_width > 0;
  pools_ = program.pooled_width() > 0;
  token_types_ = program.token_types();
  conditions_ = int64_t{program.condition_types} * program.condition_width;
}

void StepCheck::operator()(const Step& step) {
  copy(step);
  for (const Step::Admission& admission : step.admissions) admit(admission);
  for (const Step::PageAssignment& assignment : step.pages) {
    check_page(assignment.page);
    require(assignment.index >= 0 && assignment.index < ceil_div(capacity_.context, kPageTokens),
            "a page's index must lie within the context");
    slot(assignment.slot).pages[assignment.index] = assignment.page;
  }
  advance(step);
  check_window_pages(step);
  check_annotations(step);
  read_out(step);
}

StepCheck::SlotState& StepCheck::slot(int index) {
  require(index >= 0 && index < capacity_.slots, "a slot must lie within the capacity");
  return slots_[index];
}

void StepCheck::check_page(int page) const {
  require(page >= 0 && page < capacity_.pages, "a page must lie within the capacity");
}

void StepCheck::copy(const Step& step) {
  const auto check_ends = [](const Step::Copy& copy, int on_device, int on_host) {
    const auto [low, high] = std::minmax(copy.from, copy.to);
    require(low >= 0 && low < on_device && high < on_device + on_host,
            "a copy must lie within the capacity, with one end at most in host memory");
  };
  for (const Step::Copy& copy : step.state_copies) {
    require(copy.from != copy.to, "a state must be copied to another slot");
    check_ends(copy, capacity_.slots, capacity_.host_slots);
    slots_[copy.to] = {.length = slots_[copy.from].length};
  }
  for (const Step::Copy& copy : step.page_copies) {
    require(copy.from != copy.to, "a page must be copied to another page");
    check_ends(copy, capacity_.pages, capacity_.host_pages);
    require(copy.from < capacity_.pages || spilled_pages_.contains(copy.from), "host memory must be written first");
    if (copy.to >= capacity_.pages) spilled_pages_.insert(copy.to);
  }
}

void StepCheck::check_drafts(const Step::Sequence& sequence) const {
  require(sequence.drafts == 0 || (sequence.decodes() && sequence.drafts > 0), "only a single token can have drafts");
  require(sequence.drafts <= std::min(capacity_.drafts, kMaxDrafts), "drafts must fit the capacity");
  require(sequence.drafted >= 0 && sequence.drafted <= std::min(sequence.drafts, most_drafted_),
          "the drafter can make no more drafts than it allows or the sequence has");
  require(sequence.drafted == 0 || sequence.position > 0, "the drafter needs a row to have run");
  require(sequence.guess.tokens.size() <= kMaxGuess, "a guess may have at most kMaxGuess tokens");
  for (const Token token : sequence.guess.tokens) require(is_token(token), "a guess must hold known tokens");
}

void StepCheck::admit(const Step::Admission& admission) {
  require(admission.stops.size() <= kMaxStops, "a sequence may have at most kMaxStops stops");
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
    check_drafts(sequence);
    require(sequence.decodes() ? !prefilling : sequence.rows > 1, "sequences that decode must come first");
    prefilling = !sequence.decodes();
    const int position = std::exchange(state.length, state.length + sequence.rows);
    require(sequence.position >= position && sequence.position <= position + (prefilling ? 0 : state.doubt),
            "a sequence must continue where its slot ended");
    require(causal_ || position == 0, "an encoder's sequence must come whole");
    state.doubt = sequence.drafts;
    const int end = sequence.position + sequence.rows;
    require(end <= capacity_.context, "a sequence must fit the context");
    for (int index = 0; paged_ && index < ceil_div(end, kPageTokens); ++index) {
      require(state.pages.contains(index), "every position needs a page");
      const bool writes = index >= position / kPageTokens;
      const auto [entry, alone] = written.emplace(state.pages[index], writes);
      require(alone || !(writes || entry->second), "a page that is written must not be shared");
    }
    require(row + sequence.rows <= step.tokens.size(), "every row needs a token");
    for (int i = 0; i < sequence.rows; ++i, ++row) {
      const Token token = step.tokens[row];
      require((token == kDraft) == (i > 0 && sequence.drafts > 0), "the rows of drafts, and no others, hold kDraft");
      require(token == kLastSampled ? state.sampled : token == kDraft || is_token(token),
              "a token must be known, or kLastSampled after a sample");
    }
  }
  require(row == step.tokens.size(), "every token needs a row");
}

void StepCheck::check_window_pages(const Step& step) {
  const auto check = [&](int page) {
    require(page >= 0 && page < capacity_.window_pages, "a window page must lie within the capacity");
  };
  for (const Step::Copy& copy : step.window_page_copies) {
    require(copy.from != copy.to, "a page must be copied to another page");
    for (const int page : {copy.from, copy.to}) check(page);
  }
  for (const Step::PageAssignment& assignment : step.window_pages) {
    check(assignment.page);
    require(assignment.index >= 0 && assignment.index < ceil_div(capacity_.context, kPageTokens),
            "a page's index must lie within the context");
    slot(assignment.slot).window_pages[assignment.index] = assignment.page;
  }
  if (window_ == 0) return;
  std::map<int, bool> written;
  for (const Step::Sequence& sequence : step.sequences) {
    SlotState& state = slots_[sequence.slot];
    const int position = state.length - sequence.rows, end = ceil_div(sequence.position + sequence.rows, kPageTokens);
    for (int index = std::max(0, position + 1 - window_) / kPageTokens; index < end; ++index) {
      require(state.window_pages.contains(index), "every position in the window needs a window page");
      const bool writes = index >= position / kPageTokens;
      const auto [entry, alone] = written.emplace(state.window_pages[index], writes);
      require(alone || !(writes || entry->second), "a window page that is written must not be shared");
    }
  }
}

void StepCheck::check_annotations(const Step& step) const {
  for (const size_t count : {step.shifts.size(), step.types.size(), step.coordinates.size()}) {
    require(count == 0 || count == step.tokens.size(), "shifts, types and coordinates are for every row or none");
  }
  require(step.shifts.empty() || step.coordinates.empty(), "coordinates take the place of shifts");
  require(std::ssize(step.conditions) == conditions_, "it must have the program's conditions");
  for (const int type : step.types) require(token_types_ == 0 || type < token_types_, "a type must be known");
  int free_row = 0;
  for (const Step::Features& run : step.features) {
    require(takes_features_ && run.values != nullptr, "features need values, and a program that takes them");
    require(run.first_row >= free_row && run.rows > 0 && run.first_row + run.rows <= std::ssize(step.tokens),
            "features must be in order, and lie within the rows");
    free_row = run.first_row + run.rows;
  }
  for (const Step::Pool& pool : step.pools) {
    require(pools_, "a pool needs a program that ends with one");
    require(pool.sequence >= 0 && pool.sequence < std::ssize(step.sequences), "a pool needs a sequence");
    require(pool.row >= 0 && pool.rows > 0 && pool.row + pool.rows <= step.sequences[pool.sequence].rows,
            "a pool's rows must lie within its sequence");
  }
  require(!pools_ || step.readouts.empty(), "a program that pools has no logits");
}

void StepCheck::read_out(const Step& step) {
  require(std::ssize(step.readouts) <= capacity_.readouts, "its readouts must fit the capacity");
  std::map<int, int> samples;  // of each sequence
  int previous = 0;
  for (const Step::Readout& readout : step.readouts) {
    require(readout.sequence >= 0 && readout.sequence < std::ssize(step.sequences), "a readout needs a sequence");
    const Step::Sequence& sequence = step.sequences[readout.sequence];
    require(readout.row >= 0 && readout.row < sequence.rows, "a readout's row must lie within its sequence");
    require(readout.top_logprobs >= kNoLogprobs && readout.top_logprobs <= kMaxTopLogprobs,
            "a readout may have at most kMaxTopLogprobs alternatives");
    if (readout.token == kSample) {
      const int earlier = samples[readout.sequence]++;
      require(readout.row == sequence.rows - 1 - sequence.drafts + earlier &&
                  (earlier == 0 || previous == readout.sequence),
              "only a sequence's last row can be sampled, and only once; with drafts, its rows in turn");
      slots_[sequence.slot].sampled = true;
    } else {
      require(is_token(readout.token), "a scored token must be known");
      require(!readout.masked && sequence.drafts == 0, "a scored row can have neither a mask nor drafts");
    }
    previous = readout.sequence;
  }
  for (int i = 0; i < std::ssize(step.sequences); ++i) {
    require(step.sequences[i].drafts == 0 || samples[i] == step.sequences[i].rows, "with drafts, every row is sampled");
  }
}

}  // namespace sluice::reference
