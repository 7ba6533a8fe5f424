#pragma once

#include <deque>
#include <map>
#include <optional>
#include <unordered_map>
#include <vector>

#include "engine/cache.h"
#include "engine/chunk_planner.h"
#include "engine/clock.h"
#include "engine/draft_planner.h"
#include "engine/workers.h"

namespace sluice {

struct SchedulingOptions {
  std::optional<StallLimit> stall_limit;
  std::optional<PrefixCosts> prefix_caching;
  SpeculationOptions speculation;  // as far as Capacity::drafts allows
  int most_drafted = 0;            // by the drafter, for a sequence in a step; 0 if there is none
  int vocab_size = 0;              // for masks
  int mask_helpers = 0;            // threads
  EngineClock clock = steady_seconds;
  int window = 0;  // as in Program, like the next two
  int pooled_width = 0;
  bool causal = true;  // otherwise there must be no stall limit and no prefix caching
  Encode encode;       // if requests may have images
  CacheListener on_cache_event;
};

struct Delivery {
  RequestId id = 0;
  Update update;
};

// Continuous batching (Yu et al., Orca, OSDI 2022) with decode rows riding in prefill chunks (Agrawal et al., Sarathi,
// arXiv 2308.16369). It turns requests into steps and results into updates, and knows no model or device.
//
// A running sequence holds a slot and the pages for all its known tokens, so only a decode row can find the cache full.
// The last in rank then gives way, and later resumes from what is left of it in the cache.
class Scheduler {
 public:
  // `capacity` must have a row and a readout for each sequence, and the pages for one whole context.
  Scheduler(const Capacity& capacity, const SchedulingOptions& options);

  // `request` is normalised. Within a priority, lower ids go first. `arrival` is by the clock, and defaults to now.
  void add(RequestId id, Request request, std::optional<double> arrival = {});

  // Does nothing if the request has finished.
  void cancel(RequestId id);

  void reset_prefix_cache() { cache_.reset(); }

  // The step to submit, valid until the next call, or null if none can be made before a result, a request or an
  // encoding arrives. At most one earlier step may be incomplete.
  const Step* next_step();

  // Gives the oldest incomplete step its masks, if it still needs any. To be called after each submit and complete.
  void supply_masks(Executor& executor);

  // Takes the readouts of the oldest incomplete step, and the vectors of its pools.
  void complete(std::vector<ScoredToken> results, std::span<const float> vectors = {});

  // What the requests have gained since the last call.
  std::vector<Delivery> take_deliveries();

  int steps_in_flight() const { return static_cast<int>(in_flight_.size()); }
  bool idle() const { return sequences_.empty() && in_flight_.empty(); }
  EngineStats stats() const;

 private:
  // A readout of a step in flight, with those of the drafts that follow it.
  struct Reader {
    RequestId id = 0;
    int row = 0;  // of the step
    int drafts = 0;
    int drafted = 0;  // how many of them are surely the drafter's
    bool masked = false;
  };

  // A pool of a step in flight.
  struct Pooler {
    RequestId id = 0;
    int rows = 0;
    int vectors = 0;
    bool last = false;
  };

  struct Flight {
    std::vector<Reader> readers;
    std::vector<Pooler> poolers;
    std::vector<Step::Features> features;  // which must outlive it
    DraftLoad load;
    int64_t work = 0;  // of its prefill
    bool needs_masks = false;
    double planned_at = 0;
  };

  bool grow();
  bool admit();
  bool follows(Sequence& sequence);
  bool awaits_images(Sequence& sequence, int& awaiting);
  bool preempting_makes_room(const Sequence& sequence);
  bool fits_beside(const Sequence& sequence, size_t elders);
  size_t place_of(const Sequence& sequence) const;
  bool preempt_last();
  void release(Sequence& sequence);

  bool share_rows(Flight& flight);
  int room_for_drafts(Sequence& sequence);
  void write_step(Flight& flight);
  void introduce(Sequence& sequence, double now);
  void append_chunk(Sequence& sequence, Flight& flight);
  void append_pool(Sequence& sequence, Flight& flight);
  void append_drafts(Sequence& sequence, Flight& flight);

  void settle(Sequence& sequence, const Reader& reader, std::span<const ScoredToken> run);
  void receive(Sequence& sequence, std::span<ScoredToken> run);
  void receive(Sequence& sequence, const Pooler& pooler, std::span<const float> vectors);
  void end_prefill(Sequence& sequence);
  void take_token(Sequence& sequence, ScoredToken token, Update& update);
  void deliver(Sequence& sequence, Update update);

  Capacity capacity_;
  EngineClock clock_;
  size_t pooled_width_;
  bool causal_;
  Encode encode_;
  Cache cache_;
  ChunkPlanner chunks_;
  DraftPlanner drafts_;
  std::unordered_map<RequestId, Sequence> sequences_;
  std::map<std::pair<int, RequestId>, Sequence*> waiting_;  // by rank
  std::vector<Sequence*> running_;                          // by rank
  int64_t running_prompt_tokens_ = 0;
  std::deque<Flight> in_flight_;
  double completed_at_ = 0;
  Step step_;
  size_t mask_words_;
  std::vector<uint32_t> masks_;
  Workers mask_helpers_;
  std::vector<Delivery> deliveries_;
  EngineStats totals_;
};

}  // namespace sluice
