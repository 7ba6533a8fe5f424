#pragma once

#include <deque>
#include <map>
#include <optional>
#include <unordered_map>
#include <vector>

#include "engine/cache.h"

namespace sluice {

// Bounds the prefill that shares a step with decoding sequences, and so the time between their tokens.
struct StallLimit {
  int rows = 0;            // counted at position 0
  int attention_span = 0;  // the position at which attention has doubled the cost of a row
};

struct SchedulingOptions {
  std::optional<StallLimit> stall_limit;
  std::optional<PrefixCosts> prefix_caching;
};

struct Delivery {
  RequestId id = 0;
  Update update;
};

// Continuous batching (Yu et al., Orca, OSDI 2022) with decode rows riding in prefill chunks (Agrawal et al., Sarathi,
// arXiv 2308.16369). It turns requests into steps and results into updates, and knows no model, device or clock.
//
// A running sequence holds a slot and the pages for all its known tokens, so only a decode row can find the cache full.
// The last in rank then gives way, and later resumes from what is left of it in the cache.
class Scheduler {
 public:
  // `capacity` must have a row and a readout for each sequence, and the pages for one whole context.
  Scheduler(const Capacity& capacity, const SchedulingOptions& options);

  // `request` is normalised. Within a priority, lower ids go first.
  void add(RequestId id, Request request);

  // Does nothing if the request has finished.
  void cancel(RequestId id);

  void reset_prefix_cache() { cache_.reset(); }

  // The step to submit, valid until the next call, or null if none can be made before a result or a request arrives.
  // At most one earlier step may be incomplete.
  const Step* next_step();

  // Takes the readouts of the oldest incomplete step.
  void complete(std::vector<ScoredToken> results);

  // What the requests have gained since the last call.
  std::vector<Delivery> take_deliveries();

  int steps_in_flight() const { return static_cast<int>(in_flight_.size()); }
  bool idle() const { return sequences_.empty() && in_flight_.empty(); }
  EngineStats stats() const;

 private:
  struct Budget;

  void grow();
  void admit();
  bool follows(Sequence& sequence);
  bool make_room(const Sequence& sequence);
  bool fits_beside(const Sequence& sequence, size_t elders);
  size_t place_of(const Sequence& sequence) const;
  void preempt_last();
  void release(Sequence& sequence);

  void share_rows();
  void grant(Sequence& sequence, Budget& budget) const;
  void introduce(Sequence& sequence);
  void append(Sequence& sequence, std::vector<RequestId>& readers);

  void receive(Sequence& sequence, ScoredToken result);
  void deliver(Sequence& sequence, Update update);

  Capacity capacity_;
  std::optional<StallLimit> stall_limit_;
  Cache cache_;
  std::unordered_map<RequestId, Sequence> sequences_;
  std::map<std::pair<int, RequestId>, Sequence*> waiting_;  // by rank
  std::vector<Sequence*> running_;                          // by rank
  std::deque<std::vector<RequestId>> in_flight_;            // the request behind each readout of each step
  Step step_;
  std::vector<Delivery> deliveries_;
  EngineStats totals_;
};

}  // namespace sluice
