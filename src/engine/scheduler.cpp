#include "engine/scheduler.h"

#include <algorithm>
#include <bit>
#include <utility>

namespace sluice {
namespace {

// How many waiting requests that do not fit are passed over in search of one that does.
constexpr int kLookahead = 16;

// How many waiting requests may have their images encoded at a time. The results are large.
constexpr int kMostAwaitingImages = 8;

// A whole step waits for its slowest mask. A sequence whose masks took this long sits out for several times as long.
constexpr double kSlowMaskSeconds = 0.02;
constexpr double kRestAfterSlowMask = 8;

// Those that the executor is told of.
std::span<const Token> first_stops(const Request& request) {
  return std::span(request.stop_tokens).first(std::min<size_t>(request.stop_tokens.size(), kMaxStops));
}

}  // namespace

Scheduler::Scheduler(const Capacity& capacity, const SchedulingOptions& options)
    : capacity_(capacity),
      clock_(options.clock),
      pooled_width_(options.pooled_width),
      causal_(options.causal),
      encode_(options.encode),
      cache_(capacity, options.prefix_caching, options.window),
      chunks_(options.stall_limit),
      drafts_(options.speculation, options.most_drafted),
      mask_words_(mask_words(options.vocab_size)),
      mask_helpers_(options.mask_helpers) {
  totals_.accepted_by_position.resize(capacity.drafts);
  if (options.on_cache_event) cache_.announce_to(options.on_cache_event);
}

void Scheduler::add(RequestId id, Request request, std::optional<double> arrival) {
  Sequence& sequence = sequences_[id] = {.id = id, .prompt_size = static_cast<int>(request.prompt.size())};
  sequence.tokens = std::exchange(request.prompt, {});
  sequence.request = std::move(request);
  sequence.images = ImageRows(sequence.request.images);
  cache_.identify(sequence);
  sequence.arrived_at = arrival.value_or(clock_());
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
  // After a long step the device can spare a moment, and whoever arrives during it then waits for that one alone.
  if (!in_flight_.empty() && chunks_.is_long(in_flight_.back().work)) return nullptr;

  // Steps run in order, so this one may already take over from a sequence that ends in the one before.
  for (size_t i = running_.size(); i-- > 0;) {
    if (running_[i]->fully_scheduled() && running_[i]->unsettled == 0) release(*running_[i]);
  }
  for (Sequence* sequence : running_) cache_.windows().slide(*sequence);
  Flight flight{.planned_at = clock_()};
  if (!grow() || !admit() || !share_rows(flight)) return nullptr;
  write_step(in_flight_.emplace_back(std::move(flight)));
  return &step_;
}

void Scheduler::supply_masks(Executor& executor) {
  if (in_flight_.empty() || !std::exchange(in_flight_.front().needs_masks, false)) return;
  std::vector<std::pair<const Reader*, size_t>> jobs;  // and where its masks begin
  size_t words = 0;
  bool has_drafts = false;
  for (const Reader& reader : in_flight_.front().readers) {
    if (!reader.masked) continue;
    jobs.emplace_back(&reader, words);
    words += (1 + reader.drafts) * mask_words_;
    has_drafts |= reader.drafts > 0;
  }
  if (masks_.size() < words) masks_.resize(words);
  const std::vector<Token> rows = has_drafts ? executor.await_drafts() : std::vector<Token>{};

  mask_helpers_.run(static_cast<int>(jobs.size()), [&](int index) {
    const auto [reader, offset] = jobs[index];
    const std::span masks = std::span(masks_).subspan(offset, (1 + reader->drafts) * mask_words_);
    const auto found = sequences_.find(reader->id);
    if (found == sequences_.end()) return std::fill(masks.begin(), masks.end(), ~uint32_t{0});
    const double start = clock_();
    found->second.constraint->fill(std::span(rows).subspan(reader->drafts > 0 ? reader->row + 1 : 0, reader->drafts),
                                   masks);
    const double seconds = clock_() - start;
    if (seconds > kSlowMaskSeconds) found->second.rests_until = start + kRestAfterSlowMask * seconds;
  });
  executor.supply_masks(std::span(masks_).first(words));
}

void Scheduler::complete(std::vector<ScoredToken> results, std::span<const float> vectors) {
  const Flight& flight = in_flight_.front();
  const double began = std::max(completed_at_, flight.planned_at);
  completed_at_ = clock_();
  deliveries_.reserve(running_.size());
  int all_accepted = 0;
  auto next = results.begin();
  for (const Reader& reader : flight.readers) {
    const auto first = std::exchange(next, next + 1 + reader.drafts);
    const std::span run(first, std::ranges::find(first, next, kRejected, &ScoredToken::token));
    all_accepted += static_cast<int>(run.size()) - 1;
    // A request that stopped or was cancelled after this step was made is gone, and its surplus with it.
    const auto found = sequences_.find(reader.id);
    if (found == sequences_.end()) continue;
    if (reader.drafts > 0) settle(found->second, reader, run);
    receive(found->second, run);
  }
  for (const Pooler& pooler : flight.poolers) {
    const std::span own = vectors.first(pooler.vectors * pooled_width_);
    vectors = vectors.subspan(own.size());
    if (const auto found = sequences_.find(pooler.id); found != sequences_.end()) receive(found->second, pooler, own);
  }
  const double seconds = completed_at_ - began;
  chunks_.observe_step(flight.work, seconds);
  drafts_.observe_step(flight.load, all_accepted, flight.work == 0 ? std::optional(seconds) : std::nullopt);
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

// Gives a page to each sequence whose next row begins one. Returns false if that must wait for the step in flight.
bool Scheduler::grow() {
  for (size_t i = 0; i < running_.size(); ++i) {
    Sequence& sequence = *running_[i];
    if (sequence.fully_scheduled() || std::ssize(sequence.pages) >= sequence.pages_needed()) continue;
    while (sequence.slot != kNoSlot && !cache_.grow(sequence)) {
      if (!preempt_last()) return false;
    }
  }
  return true;
}

// Starts waiting requests by rank. One that does not fit is overtaken only while the sequences ahead of it are what
// keeps it out, so it cannot starve. Returns false if that must wait for the step in flight.
bool Scheduler::admit() {
  int passed_over = 0, awaiting_images = 0;
  for (auto next = waiting_.begin(); next != waiting_.end() && passed_over < kLookahead;) {
    Sequence& sequence = *next->second;
    if (sequence.sample_in_flight()) break;  // recomputation needs the token
    if (follows(sequence) || awaits_images(sequence, awaiting_images)) {
      ++next;
    } else if (std::string error = sequence.images.error(); !error.empty()) {
      ++next;
      deliver(sequence, {.finish = FinishReason::error, .error = std::move(error)});
    } else if (fits_beside(sequence, running_.size())) {
      cache_.start(sequence);
      running_prompt_tokens_ += sequence.prompt_size;
      running_.insert(running_.begin() + static_cast<ptrdiff_t>(place_of(sequence)), &sequence);
      next = waiting_.erase(next);
    } else if (preempting_makes_room(sequence)) {
      if (!preempt_last()) return false;
    } else {
      if (std::ssize(running_) == capacity_.sequences() || fits_beside(sequence, place_of(sequence))) break;
      ++passed_over;
      ++next;
    }
  }
  return true;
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

// The tower runs only for the images that the prefix cache lacks, and meanwhile the sequence holds no memory.
bool Scheduler::awaits_images(Sequence& sequence, int& awaiting) {
  if (sequence.images.empty()) return false;
  if (awaiting < kMostAwaitingImages && sequence.images.prepare(cache_.resumes_at(sequence), encode_)) return false;
  ++awaiting;
  return true;
}

// Whether the sequence would fit without those of a worse priority.
bool Scheduler::preempting_makes_room(const Sequence& sequence) {
  const auto is_safe = [&](const Sequence* other) { return other->request.priority <= sequence.request.priority; };
  const size_t safe = std::ranges::partition_point(running_, is_safe) - running_.begin();
  return safe < running_.size() && fits_beside(sequence, safe);
}

// Whether the sequence could run beside the first `elders` running ones. A page is kept for each of those to grow
// into, or the newcomer would be preempted as soon as its prompt had been read.
bool Scheduler::fits_beside(const Sequence& sequence, size_t elders) {
  const int count = static_cast<int>(elders);
  const std::span leaving = std::span(running_).subspan(elders);
  if (!causal_) {  // all that run must then come whole in the next step
    int64_t rows = running_prompt_tokens_ + sequence.prompt_size;
    for (const Sequence* other : leaving) rows -= other->prompt_size;
    if (rows > capacity_.rows) return false;
  }
  return count < capacity_.sequences() && cache_.pages_left(sequence, leaving) >= count;
}

// The number of running sequences that rank before this one.
size_t Scheduler::place_of(const Sequence& sequence) const {
  return std::ranges::lower_bound(running_, sequence.rank(), {}, &Sequence::rank) - running_.begin();
}

// Refuses while the sequence has drafts in flight: nobody could say what its state is a snapshot of.
bool Scheduler::preempt_last() {
  Sequence& sequence = *running_.back();
  if (sequence.unsettled > 0) return false;
  release(sequence);
  if (std::exchange(sequence.admitted, false)) ++totals_.preemptions;
  waiting_.emplace(sequence.rank(), &sequence);
  return true;
}

void Scheduler::release(Sequence& sequence) {
  running_.erase(running_.begin() + static_cast<ptrdiff_t>(place_of(sequence)));
  running_prompt_tokens_ -= sequence.prompt_size;
  cache_.release(sequence);
}

// Every decoding sequence gets its row. Drafts may have the rest, or half of it if there are prompts to read. Returns
// whether there is a row at all.
bool Scheduler::share_rows(Flight& flight) {
  const auto rests = [&](const Sequence* sequence) { return sequence->rests_until > flight.planned_at; };
  const bool all_rest = std::ranges::all_of(running_, rests);
  std::vector<Sequence*> decodes, prompts;
  for (Sequence* sequence : running_) {
    sequence->chunk = 0;
    sequence->drafts = {};
    if (sequence->fully_scheduled() || (rests(sequence) && !all_rest)) continue;
    (sequence->decoding() ? decodes : prompts).push_back(sequence);
  }
  if (decodes.empty() && prompts.empty()) return false;

  const int count = static_cast<int>(decodes.size());
  for (Sequence* sequence : decodes) {
    sequence->chunk = 1;
    sequence->drafts.room = room_for_drafts(*sequence);
  }
  if (capacity_.drafts > 0) {
    const int spare = std::min(capacity_.rows, capacity_.readouts) - count;
    flight.load = drafts_.plan(decodes, prompts.empty() ? spare : spare / 2, !prompts.empty());
  }
  const int decode_rows = count + flight.load.drafts;
  const int prompt_rows = cache_.windows().prompt_rows(static_cast<int>(running_.size()));
  Capacity room = capacity_;
  room.rows = decode_rows + std::min(capacity_.rows - decode_rows, prompt_rows);
  flight.work = chunks_.plan(std::move(prompts), decode_rows, room);
  return true;
}

// Drafts take a page early, but only while every running sequence could still have one.
int Scheduler::room_for_drafts(Sequence& sequence) {
  const int wanted = std::min(capacity_.drafts, sequence.request.max_tokens - sequence.samples - 1);
  const auto paged = [&] { return static_cast<int>(sequence.pages.size()) * kPageTokens - sequence.length(); };
  if (paged() < wanted) cache_.grow(sequence, static_cast<int>(running_.size()));
  return std::min(wanted, paged());
}

void Scheduler::write_step(Flight& flight) {
  cache_.flush_copies(step_);
  step_.admissions.clear();
  step_.pages.clear();
  step_.sequences.clear();
  step_.tokens.clear();
  step_.readouts.clear();
  step_.window_pages.clear();
  step_.features.clear();
  step_.shifts.clear();
  step_.types.clear();
  step_.pools.clear();
  flight.readers.reserve(running_.size());
  for (Sequence* sequence : running_) {
    if (sequence->chunk == 1) append_chunk(*sequence, flight);
  }
  for (Sequence* sequence : running_) {
    if (sequence->chunk > 1) append_chunk(*sequence, flight);
  }
  const size_t rows = step_.tokens.size();
  if (!step_.shifts.empty()) step_.shifts.resize(rows);
  if (!step_.types.empty()) step_.types.resize(rows);
  flight.features = step_.features;
  ++totals_.steps;
  totals_.step_rows += static_cast<int64_t>(rows);
  ++totals_.steps_by_rows[std::min<size_t>(std::bit_width(rows - 1), totals_.steps_by_rows.size() - 1)];
}

// Tells the executor of a sequence.
void Scheduler::introduce(Sequence& sequence, double now) {
  const Request& request = sequence.request;
  const std::span stops = first_stops(request);
  Step::Admission& admission = step_.admissions.emplace_back(Step::Admission{.slot = sequence.slot,
                                                                             .sampling = request.sampling,
                                                                             .biases = request.biases,
                                                                             .position = sequence.position,
                                                                             .stops = {stops.begin(), stops.end()}});
  if (request.sampling.penalises()) {
    const auto output = sequence.tokens.begin() + sequence.prompt_size;
    admission.prompt.assign(sequence.tokens.begin(), output);
    admission.output.assign(output, sequence.tokens.end());
  }
  sequence.admitted = true;
  sequence.assigned_pages = 0;

  if (sequence.cached_tokens) return;
  sequence.cached_tokens = sequence.position;
  sequence.queue_seconds = now - sequence.arrived_at;
  if (request.constraint) sequence.constraint = std::make_unique<Constrained>(*request.constraint, request.stop_tokens);
  totals_.cache_queries += sequence.prompt_size;
  totals_.cache_hits += sequence.position;
}

void Scheduler::append_chunk(Sequence& sequence, Flight& flight) {
  if (!sequence.admitted) introduce(sequence, flight.planned_at);
  const Request& request = sequence.request;
  const bool prefills = !sequence.decoding();
  const int index = static_cast<int>(step_.sequences.size());
  const int first_readout = sequence.first_readout();
  step_.sequences.push_back({sequence.slot, sequence.position, sequence.chunk});
  for (int row = 0; row < sequence.chunk; ++row) {
    const int position = sequence.position++;
    step_.tokens.push_back(sequence.token_at(position));
    if (position < first_readout) continue;
    Reader& reader = flight.readers.emplace_back(Reader{sequence.id, static_cast<int>(step_.tokens.size()) - 1});
    if (position < sequence.scores_wanted()) {
      step_.readouts.push_back({index, row, sequence.tokens[position + 1], request.prompt_top_logprobs});
      ++sequence.scores;
    } else {
      reader.masked = sequence.constraint != nullptr;
      flight.needs_masks |= reader.masked;
      step_.readouts.push_back({index, row, kSample, request.top_logprobs, reader.masked});
      ++sequence.samples;
    }
  }
  if (sequence.drafts.count > 0) append_drafts(sequence, flight);
  if (request.pooled) append_pool(sequence, flight);
  sequence.images.annotate(step_, step_.sequences.back().position, step_.sequences.back().rows);
  cache_.assign_pages(sequence, step_);
  if (prefills) cache_.keep_chunk(sequence);
}

// After the sequence's chunk.
void Scheduler::append_pool(Sequence& sequence, Flight& flight) {
  const int start = sequence.position - sequence.chunk;
  if (const std::span types = sequence.request.types; !types.empty()) {
    step_.types.resize(step_.tokens.size() - sequence.chunk);
    step_.types.insert(step_.types.end(), types.begin() + start, types.begin() + sequence.position);
  }
  const int rows = std::min(sequence.position - sequence.next_pooled(), sequence.pooled_wanted() - sequence.pooled);
  if (rows <= 0) return;
  const bool each = sequence.request.pooled == Pooled::each;
  step_.pools.push_back({static_cast<int>(step_.sequences.size()) - 1, sequence.next_pooled() - start, rows, each});
  sequence.pooled += rows;
  flight.poolers.push_back({sequence.id, rows, each ? rows : 1, sequence.fully_scheduled()});
}

// After the sequence's own row. They count as accepted until they are settled.
void Scheduler::append_drafts(Sequence& sequence, Flight& flight) {
  Sequence::Drafts& drafts = sequence.drafts;
  flight.readers.back().drafts = drafts.count;
  flight.readers.back().drafted = drafts.guess.tokens.empty() ? drafts.drafted : 0;
  Step::Sequence& entry = step_.sequences.back();
  entry = {entry.slot, entry.position, 1 + drafts.count, drafts.count, drafts.drafted, std::move(drafts.guess)};
  for (int i = 0; i < drafts.count; ++i) {
    step_.tokens.push_back(kDraft);
    ++step_.readouts.emplace_back(step_.readouts.back()).row;
  }
  sequence.position += drafts.count;
  sequence.samples += drafts.count;
  sequence.unsettled += drafts.count;
}

void Scheduler::settle(Sequence& sequence, const Reader& reader, std::span<const ScoredToken> run) {
  const int accepted = static_cast<int>(run.size()) - 1;
  sequence.position -= reader.drafts - accepted;
  sequence.samples -= reader.drafts - accepted;
  sequence.unsettled -= reader.drafts;

  // The draft of a stop token is rejected however right it is, so it and those after it count for nothing.
  const int judged =
      std::ranges::binary_search(first_stops(sequence.request), run.back().token) ? accepted : reader.drafts;
  drafts_.observe_drafter(sequence, std::min(reader.drafted, judged), accepted);
  if (judged == 0) return;
  ++totals_.verifications;
  totals_.draft_tokens += judged;
  totals_.accepted_tokens += accepted;
  for (int i = 0; i < accepted; ++i) ++totals_.accepted_by_position[i];
}

// `run` is one score of a prompt token, or the samples of one step.
void Scheduler::receive(Sequence& sequence, std::span<ScoredToken> run) {
  const bool first = sequence.output_size() == 0;
  Update update;
  if (first && std::ssize(sequence.prompt_scores) < sequence.scores_wanted()) {
    sequence.prompt_scores.push_back(std::move(run.front()));
    if (sequence.generates() || std::ssize(sequence.prompt_scores) < sequence.scores_wanted()) return;
  } else {
    for (size_t i = 0; i < run.size() && !update.finish; ++i) take_token(sequence, std::move(run[i]), update);
  }
  if (first) end_prefill(sequence);
  if (!update.finish && sequence.output_size() == sequence.request.max_tokens) update.finish = FinishReason::length;
  deliver(sequence, std::move(update));
}

// A mean is made of those of the chunks.
void Scheduler::receive(Sequence& sequence, const Pooler& pooler, std::span<const float> vectors) {
  std::vector<float>& kept = sequence.vectors;
  if (sequence.request.pooled == Pooled::each) {
    kept.insert(kept.end(), vectors.begin(), vectors.end());
  } else {
    const float share = static_cast<float>(pooler.rows) / static_cast<float>(sequence.pooled_wanted());
    kept.resize(vectors.size());
    for (size_t i = 0; i < kept.size(); ++i) kept[i] += share * vectors[i];
  }
  if (!pooler.last) return;
  end_prefill(sequence);
  deliver(sequence, {.finish = FinishReason::stop, .vectors = std::move(kept)});
}

void Scheduler::end_prefill(Sequence& sequence) {
  totals_.prompt_tokens += sequence.prompt_size;
  sequence.prefill_seconds = completed_at_ - sequence.arrived_at - sequence.queue_seconds;
}

void Scheduler::take_token(Sequence& sequence, ScoredToken token, Update& update) {
  if (sequence.constraint && !sequence.constraint->take(token.token)) {
    update.finish = FinishReason::error;
    update.error = sequence.constraint->error();
    return;
  }
  if (std::ranges::binary_search(sequence.request.stop_tokens, token.token)) update.finish = FinishReason::stop;
  // The executor accepts no draft after one of these, so where the step in flight will leave the state is known.
  if (std::ranges::binary_search(first_stops(sequence.request), token.token)) sequence.position -= sequence.unsettled;
  sequence.tokens.push_back(token.token);
  if (!sequence.keyed_tokens.empty()) sequence.keyed_tokens.push_back(token.token);
  drafts_.observe_token(sequence);
  update.tokens.push_back(std::move(token));
  ++totals_.generated_tokens;
}

// Forgets the sequence if the update is its last.
void Scheduler::deliver(Sequence& sequence, Update update) {
  const RequestId id = sequence.id;
  update.prompt_scores = std::exchange(sequence.prompt_scores, {});
  update.cached_tokens = sequence.cached_tokens.value_or(0);
  update.queue_seconds = sequence.queue_seconds;
  update.prefill_seconds = sequence.prefill_seconds;
  if (update.finish) {
    if (sequence.slot != kNoSlot) release(sequence);
    waiting_.erase(sequence.rank());
    sequences_.erase(id);
  }
  deliveries_.push_back({id, std::move(update)});
}

}  // namespace sluice
