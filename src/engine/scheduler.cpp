#include "engine/scheduler.h"

#include <algorithm>
#include <limits>
#include <utility>

namespace sluice {
namespace {

// How many waiting requests that do not fit are passed over in search of one that does.
constexpr int kLookahead = 16;

// Below this a chunk is bound by reading the weights, so a smaller one would stall the streams no less.
constexpr int64_t kSmallestStall = 128;

}  // namespace

// What is left of a step for prefill. A row at position p takes attention_span + p of the work.
struct Scheduler::Budget {
  int rows = 0;
  int readouts = 0;
  int64_t work = std::numeric_limits<int64_t>::max();

  // Sets the smaller half aside.
  Budget split() {
    const Budget half{rows / 2, readouts / 2, work / 2};
    *this = {rows - half.rows, readouts - half.readouts, work - half.work};
    return half;
  }

  void merge(const Budget& other) { *this = {rows + other.rows, readouts + other.readouts, work + other.work}; }
};

Scheduler::Scheduler(const Capacity& capacity, const SchedulingOptions& options)
    : capacity_(capacity), stall_limit_(options.stall_limit), cache_(capacity, options.prefix_caching) {}

void Scheduler::add(RequestId id, Request request) {
  Sequence& sequence = sequences_[id] = {.id = id, .prompt_size = static_cast<int>(request.prompt.size())};
  sequence.tokens = std::exchange(request.prompt, {});
  sequence.request = std::move(request);
  if (sequence.fully_scheduled()) return deliver(sequence, {.finish = FinishReason::length});
  waiting_.emplace(sequence.rank(), &sequence);
}

void Scheduler::cancel(RequestId id) {
  const auto found = sequences_.find(id);
  if (found == sequences_.end()) return;
  found->second.prompt_scores.clear();  // they come whole or not at all
  deliver(found->second, {.finish = FinishReason::cancelled});
}

const Step* Scheduler::next_step() {
  // Steps run in order, so this one may already take over from a sequence that ends in the one before.
  for (size_t i = running_.size(); i-- > 0;) {
    if (running_[i]->fully_scheduled()) release(*running_[i]);
  }
  grow();
  admit();
  if (running_.empty()) return nullptr;
  share_rows();

  cache_.flush_copies(step_);
  step_.admissions.clear();
  step_.pages.clear();
  step_.sequences.clear();
  step_.tokens.clear();
  step_.readouts.clear();
  std::vector<RequestId>& readers = in_flight_.emplace_back();
  readers.reserve(running_.size());
  for (Sequence* sequence : running_) {
    if (sequence->chunk == 1) append(*sequence, readers);
  }
  for (Sequence* sequence : running_) {
    if (sequence->chunk > 1) append(*sequence, readers);
  }
  return &step_;
}

void Scheduler::complete(std::vector<ScoredToken> results) {
  const std::vector<RequestId>& readers = in_flight_.front();
  deliveries_.reserve(running_.size());
  for (size_t i = 0; i < readers.size(); ++i) {
    // A request that stopped or was cancelled after this step was made is gone, and its surplus with it.
    const auto found = sequences_.find(readers[i]);
    if (found != sequences_.end()) receive(found->second, std::move(results.at(i)));
  }
  in_flight_.pop_front();
}

std::vector<Delivery> Scheduler::take_deliveries() { return std::exchange(deliveries_, {}); }

EngineStats Scheduler::stats() const {
  EngineStats stats = totals_;
  stats.waiting = static_cast<int>(waiting_.size());
  stats.running = static_cast<int>(sequences_.size()) - stats.waiting;
  cache_.report(stats, static_cast<int>(running_.size()));
  return stats;
}

// Gives a page to each sequence whose next row begins one.
void Scheduler::grow() {
  for (size_t i = 0; i < running_.size(); ++i) {
    Sequence& sequence = *running_[i];
    if (std::ssize(sequence.pages) >= sequence.pages_needed()) continue;
    while (sequence.slot != kNoSlot && !cache_.grow(sequence)) preempt_last();
  }
}

// Starts waiting requests by rank. One that does not fit is overtaken only while the sequences ahead of it are what
// keeps it out, so it cannot starve.
void Scheduler::admit() {
  int passed_over = 0;
  for (auto next = waiting_.begin(); next != waiting_.end() && passed_over < kLookahead;) {
    Sequence& sequence = *next->second;
    if (sequence.sample_in_flight()) return;  // recomputation needs the token
    if (follows(sequence)) {
      ++next;
    } else if (make_room(sequence)) {
      cache_.start(sequence);
      running_.insert(running_.begin() + static_cast<ptrdiff_t>(place_of(sequence)), &sequence);
      next = waiting_.erase(next);
    } else {
      if (std::ssize(running_) == capacity_.sequences() || fits_beside(sequence, place_of(sequence))) return;
      ++passed_over;
      ++next;
    }
  }
}

// Whether the sequence waits for a running one to compute a head that they share.
bool Scheduler::follows(Sequence& sequence) {
  if (sequence.wait) {
    const auto leader = sequences_.find(sequence.wait->leader);
    const bool running = leader != sequences_.end() && leader->second.slot != kNoSlot;
    if (running && leader->second.position < sequence.wait->position) return true;
  }
  sequence.wait = cache_.find_leader(sequence, running_);
  return sequence.wait.has_value();
}

// Preempts sequences of a worse priority, if that is what it takes and is enough.
bool Scheduler::make_room(const Sequence& sequence) {
  const auto is_safe = [&](const Sequence* other) { return other->request.priority <= sequence.request.priority; };
  const size_t safe = std::ranges::partition_point(running_, is_safe) - running_.begin();
  while (!fits_beside(sequence, running_.size())) {
    if (running_.size() == safe || !fits_beside(sequence, safe)) return false;
    preempt_last();
  }
  return true;
}

// Whether the sequence could run beside the first `elders` running ones. A page is kept for each of those to grow
// into, or the newcomer would be preempted as soon as its prompt had been read.
bool Scheduler::fits_beside(const Sequence& sequence, size_t elders) {
  const int count = static_cast<int>(elders);
  return count < capacity_.sequences() && cache_.pages_left(sequence, std::span(running_).subspan(elders)) >= count;
}

// The number of running sequences that rank before this one.
size_t Scheduler::place_of(const Sequence& sequence) const {
  return std::ranges::lower_bound(running_, sequence.rank(), {}, &Sequence::rank) - running_.begin();
}

void Scheduler::preempt_last() {
  Sequence& sequence = *running_.back();
  release(sequence);
  if (std::exchange(sequence.admitted, false)) ++totals_.preemptions;
  waiting_.emplace(sequence.rank(), &sequence);
}

void Scheduler::release(Sequence& sequence) {
  running_.erase(running_.begin() + static_cast<ptrdiff_t>(place_of(sequence)));
  cache_.release(sequence);
}

// Every decoding sequence gets its row. Half of the rest goes to the first prompt in rank, so that none starves, and
// the remainder to the shortest first, so that none waits behind a long one.
void Scheduler::share_rows() {
  std::vector<Sequence*> prefills;
  for (Sequence* sequence : running_) {
    sequence->chunk = sequence->decoding() ? 1 : 0;
    if (sequence->chunk == 0) prefills.push_back(sequence);
  }
  if (prefills.empty()) return;

  Sequence& first = *prefills.front();
  const int decodes = static_cast<int>(running_.size() - prefills.size());
  Budget budget{.rows = capacity_.rows - decodes, .readouts = capacity_.readouts - decodes};
  if (decodes > 0 && stall_limit_) {
    const int64_t span = stall_limit_->attention_span;
    budget.work = std::max(stall_limit_->rows * span, kSmallestStall * (span + first.position));
  }
  const Budget set_aside = budget.split();
  grant(first, budget);
  budget.merge(set_aside);

  std::ranges::stable_sort(prefills, {}, [](const Sequence* sequence) {
    return std::pair(sequence->request.priority, sequence->rows_left() - sequence->chunk);
  });
  for (Sequence* sequence : prefills) grant(*sequence, budget);
}

// Extends the sequence's chunk as far as the budget allows.
void Scheduler::grant(Sequence& sequence, Budget& budget) const {
  const int start = sequence.position + sequence.chunk;
  const int64_t row_work = stall_limit_ ? int64_t{stall_limit_->attention_span} + start : 1;
  const int plain_rows = std::max(0, sequence.first_readout() - start);
  const auto rows = static_cast<int>(std::min<int64_t>(
      {sequence.chunk_limit() - start, budget.rows, budget.work / row_work, plain_rows + budget.readouts}));
  sequence.chunk += rows;
  budget.rows -= rows;
  budget.readouts -= std::max(0, rows - plain_rows);
  budget.work -= rows * row_work;
}

// Tells the executor of a sequence, and of the pages that it starts with.
void Scheduler::introduce(Sequence& sequence) {
  const Request& request = sequence.request;
  Step::Admission& admission = step_.admissions.emplace_back(Step::Admission{
      .slot = sequence.slot, .sampling = request.sampling, .biases = request.biases, .position = sequence.position});
  if (request.sampling.penalises()) {
    const auto output = sequence.tokens.begin() + sequence.prompt_size;
    admission.prompt.assign(sequence.tokens.begin(), output);
    admission.output.assign(output, sequence.tokens.end());
  }
  for (int index = 0; index < ceil_div(sequence.position, kPageTokens); ++index) {
    step_.pages.push_back({sequence.slot, index, sequence.pages[index]});
  }
  sequence.admitted = true;

  if (sequence.cached_tokens) return;
  sequence.cached_tokens = sequence.position;
  totals_.cache_queries += sequence.prompt_size;
  totals_.cache_hits += sequence.position;
}

void Scheduler::append(Sequence& sequence, std::vector<RequestId>& readers) {
  if (!sequence.admitted) introduce(sequence);
  const Request& request = sequence.request;
  const bool prefills = !sequence.decoding();
  const int index = static_cast<int>(step_.sequences.size());
  const int first_readout = sequence.first_readout();
  step_.sequences.push_back({sequence.slot, sequence.position, sequence.chunk});
  for (int row = 0; row < sequence.chunk; ++row) {
    const int position = sequence.position++;
    step_.tokens.push_back(sequence.token_at(position));
    if (position % kPageTokens == 0) {
      step_.pages.push_back({sequence.slot, position / kPageTokens, sequence.pages[position / kPageTokens]});
    }
    if (position < first_readout) continue;
    readers.push_back(sequence.id);
    if (position < sequence.scores_wanted()) {
      step_.readouts.push_back({index, row, sequence.tokens[position + 1], request.prompt_top_logprobs});
      ++sequence.scores;
    } else {
      step_.readouts.push_back({index, row, kSample, request.top_logprobs});
      ++sequence.samples;
    }
  }
  if (prefills) cache_.keep_chunk(sequence);
}

void Scheduler::receive(Sequence& sequence, ScoredToken result) {
  const Request& request = sequence.request;
  Update update;
  if (sequence.output_size() == 0 && std::ssize(sequence.prompt_scores) < sequence.scores_wanted()) {
    sequence.prompt_scores.push_back(std::move(result));
    if (sequence.generates() || std::ssize(sequence.prompt_scores) < sequence.scores_wanted()) return;
  } else {
    if (std::ranges::binary_search(request.stop_tokens, result.token)) update.finish = FinishReason::stop;
    sequence.tokens.push_back(result.token);
    update.tokens.push_back(std::move(result));
    ++totals_.generated_tokens;
  }
  if (sequence.output_size() <= 1) totals_.prompt_tokens += sequence.prompt_size;
  if (!update.finish && sequence.output_size() == request.max_tokens) update.finish = FinishReason::length;
  deliver(sequence, std::move(update));
}

// Forgets the sequence if the update is its last.
void Scheduler::deliver(Sequence& sequence, Update update) {
  const RequestId id = sequence.id;
  update.prompt_scores = std::exchange(sequence.prompt_scores, {});
  update.cached_tokens = sequence.cached_tokens.value_or(0);
  if (update.finish) {
    if (sequence.slot != kNoSlot) release(sequence);
    waiting_.erase(sequence.rank());
    sequences_.erase(id);
  }
  deliveries_.push_back({id, std::move(update)});
}

}  // namespace sluice
