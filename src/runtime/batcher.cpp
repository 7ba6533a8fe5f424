#include "runtime/batcher.h"

#include <algorithm>
#include <array>
#include <limits>

#include "runtime/traffic.h"

namespace sluice {
namespace {

constexpr float kBanned = -std::numeric_limits<float>::infinity();

void clear(Batch& batch) {
  batch.rows.clear();
  batch.sequences.clear();
  batch.readouts.clear();
  batch.pools.clear();
  batch.masks = 0;
}

}  // namespace

std::vector<ScoredToken> blank_results(const Step& step) {
  std::vector<ScoredToken> results(step.readouts.size());
  for (size_t i = 0; i < results.size(); ++i) results[i].top.resize(std::max(step.readouts[i].top_logprobs, 0));
  return results;
}

void Batcher::begin(const Step& step, std::span<ScoredToken> results, const std::function<void(Batch&)>& run_pass) {
  for (const Step::Admission& admission : step.admissions) slots_[admission.slot].admit(admission);
  for (const Step::PageAssignment& assignment : step.pages) slots_[assignment.slot].assign(assignment);
  for (const Step::PageAssignment& assignment : step.window_pages) slots_[assignment.slot].assign_window(assignment);
  clear(batch_);
  batch_.results = results;
  drafting_.clear();
  for (const Step::Sequence& sequence : step.sequences) {
    add(sequence, std::span(step.tokens).subspan(batch_.rows.size(), sequence.rows));
  }
  for (const Step::Readout& readout : step.readouts) add(readout);
  annotate(step);

  std::ranges::sort(drafting_, {},
                    [](const Drafting& each) { return std::pair(-each.drafted, each.sequence.first_row); });
  batch_.shape = shape_of(step);
  batch_.shape.drafted = drafting_.empty() ? 0 : drafting_.front().drafted;
  for (int pass = 0; pass < batch_.shape.drafted; ++pass) {
    draft(pass, run_pass);
    if (program_.drafter->mask_token) break;
  }
  for (size_t row = 1; row < batch_.rows.size(); ++row) {
    if (batch_.rows[row].token == kDraft) batch_.rows[row].token = batch_.rows[row - 1].token;
  }
}

void Batcher::add(const Step::Sequence& sequence, std::span<const Token> tokens) {
  const Slot& slot = slots_[sequence.slot];
  const int position = slot.length();
  const int first_row = static_cast<int>(batch_.rows.size());
  batch_.sequences.push_back(
      {sequence.slot, position, first_row, sequence.rows, sequence.drafts, sequence.rows - sequence.drafts});
  const bool guessed = sequence.guess.at(position) == slot.resolve(tokens.front());
  for (int i = 0; i < sequence.rows; ++i) {
    const Token token = tokens[i] == kDraft && guessed ? sequence.guess.at(position + i) : slot.resolve(tokens[i]);
    batch_.rows.push_back({token, sequence.slot, position + i});
  }
  if (batch_.rows[first_row + sequence.drafted].token == kDraft) {
    drafting_.push_back({batch_.sequences.back(), sequence.drafted});
  }
}

void Batcher::add(const Step::Readout& readout) {
  const Batch::Sequence& sequence = batch_.sequences[readout.sequence];
  batch_.readouts.push_back({.row = sequence.first_row + readout.row,
                             .position = sequence.position + readout.row + 1,
                             .token = readout.token,
                             .top_logprobs = readout.top_logprobs,
                             .drafts = sequence.drafts > 0 ? readout.row : 0,
                             .mask = readout.masked ? batch_.masks++ : Batch::kNone});
}

void Batcher::annotate(const Step& step) {
  for (size_t i = 0; i < batch_.rows.size(); ++i) {
    Batch::Row& row = batch_.rows[i];
    if (!step.types.empty()) row.type = step.types[i];
    if (!step.conditions.empty()) row.conditions = &step.conditions[int64_t{row.type} * program_.condition_width];
    if (!step.shifts.empty()) std::ranges::copy(step.shifts[i], row.shift.begin());
    for (size_t axis = 0; !step.coordinates.empty() && axis < row.shift.size(); ++axis) {
      row.shift[axis] = double{step.coordinates[i][axis]} - row.position;
    }
  }
  for (const Step::Features& run : step.features) {
    for (int i = 0; i < run.rows; ++i) {
      batch_.rows[run.first_row + i].features = run.values.get() + int64_t{i} * program_.feature_width;
    }
  }
  for (const Step::Pool& pool : step.pools) {
    batch_.pools.push_back({batch_.sequences[pool.sequence].first_row + pool.row, pool.rows, pool.each});
  }
}

void Batcher::draft(int pass, const std::function<void(Batch&)>& run_pass) {
  const std::optional<Token>& mask_token = program_.drafter->mask_token;
  clear(pass_);
  pass_.pass = pass;
  for (const auto& [sequence, drafted] : drafting_) {
    if (drafted <= pass) break;
    const Batch::Row& first = batch_.rows[sequence.first_row + pass];
    const int first_row = static_cast<int>(pass_.rows.size());
    pass_.sequences.push_back({first.slot, first.position, first_row, mask_token ? 1 + drafted : 1});
    pass_.rows.push_back({first.token, first.slot, first.position});
    if (!mask_token) pass_.readouts.push_back({first_row, first.position + 1});
    for (int i = 1; mask_token && i <= drafted; ++i) {
      pass_.rows.push_back({*mask_token, first.slot, first.position + i});
      pass_.readouts.push_back({first_row + i, first.position + i});
    }
  }
  drafts_.resize(pass_.readouts.size());
  pass_.results = drafts_;
  run_pass(pass_);

  auto result = drafts_.begin();
  for (size_t i = 0; i < pass_.sequences.size(); ++i) {
    const std::span drafts = std::span(batch_.rows).subspan(drafting_[i].sequence.first_row + 1);
    for (Batch::Row& row : drafts.subspan(pass, mask_token ? drafting_[i].drafted : 1)) {
      if (row.token == kDraft) row.token = result->token;
      ++result;
    }
  }
}

std::vector<Token> Batcher::decode_tokens() const {
  std::vector<Token> tokens(batch_.shape.decode_rows);
  for (size_t row = 0; row < tokens.size(); ++row) tokens[row] = batch_.rows[row].token;
  return tokens;
}

void Batcher::set_masks(std::span<const uint32_t> masks) {
  const int64_t words = int64_t{batch_.masks} * mask_words(program_.vocab_size());
  if (std::ssize(masks) != words) fail("the step's masks take {} words, not {}", words, masks.size());
  masks_.assign(masks.begin(), masks.end());
}

void Batcher::adjust(const Batch& batch, const Batch::Readout& readout, std::span<float> logits) const {
  const int vocab = program_.vocab_size();
  if (batch.drafts()) {
    const std::span rare = logits.first(vocab).subspan(program_.drafter->frequent);
    std::shift_right(rare.begin(), rare.end(), program_.drafter->omitted);
    std::fill_n(rare.begin(), program_.drafter->omitted, kBanned);
    return;
  }
  std::array<Token, kMaxDrafts> drafts{};
  for (int i = 0; i < readout.drafts; ++i) drafts[i] = batch.rows[readout.row - i].token;
  slots_[batch.rows[readout.row].slot].adjust(logits, readout.position, std::span(drafts).first(readout.drafts));
  if (readout.mask == Batch::kNone) return;
  const uint32_t* mask = &masks_[int64_t{readout.mask} * mask_words(vocab)];
  for (Token first = 0; first < vocab; first += 32, ++mask) {
    if (*mask == ~0U) continue;
    for (int bit = 0; bit < std::min(32, vocab - first); ++bit) {
      logits[first + bit] = (*mask >> bit & 1U) != 0 ? logits[first + bit] : kBanned;
    }
  }
}

void Batcher::accept() {
  for (size_t i = 0; i < batch_.readouts.size(); ++i) {
    const Batch::Readout& readout = batch_.readouts[i];
    if (readout.token != kSample) continue;
    const Batch::Row& row = batch_.rows[readout.row];
    Slot& slot = slots_[row.slot];
    if (readout.drafts > 0) {
      const Token before = batch_.rows[readout.row - 1].token;
      if (row.token != batch_.results[i - 1].token || slot.stops_at(row.token) || slot.stops_at(before)) {
        batch_.results[i] = {.token = kRejected};
        continue;
      }
      ++std::ranges::lower_bound(batch_.sequences, readout.row - readout.drafts, {}, &Batch::Sequence::first_row)->kept;
    }
    slot.record_sample(batch_.results[i].token);
  }
  for (const Batch::Sequence& sequence : batch_.sequences) slots_[sequence.slot].advance(sequence.kept);
}

}  // namespace sluice
