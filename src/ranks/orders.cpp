#include "ranks/orders.h"

#include <deque>

#include "ranks/wire.h"
#include "runtime/traffic.h"

namespace sluice::ranks {
namespace {

class Worker {
 public:
  Worker(const Station& station, const std::function<const Program&()>& whole)
      : station_(station), whole_(whole), answers_(station.world.rank() % station.topology.per_replica() == 0) {}

  // Returns false after the last.
  bool take_order() {
    Reader order(station_.world.receive(0, World::Channel::orders));
    switch (order.read<Order>()) {
      case Order::load: load(order); break;
      case Order::submit: executor_->submit(in_flight_.emplace_back(order.read<Step>())); break;
      case Order::await_drafts:
        if (answers_) answer(executor_->await_drafts());
        break;
      case Order::supply_masks: executor_->supply_masks(order.read<std::vector<uint32_t>>()); break;
      case Order::collect: collect(order.read<uint64_t>()); break;
      case Order::stop: return false;
    }
    return true;
  }

 private:
  void answer(const auto&... values) const {
    station_.world.send(0, 1, World::Channel::answers, Writer().write(values...).bytes());
  }

  void load(Reader& order) {
    const auto precision = order.read<Precision>();
    const auto capacity = order.read<Capacity>();
    const Program& whole = whole_();
    if (order.read<uint64_t>() != fingerprint(whole)) {
      fail("its model or its version of Sluice differs from rank 0's: give every rank the same");
    }
    part_ = part_of(whole, station_.topology, station_.groups);
    executor_ = station_.backend->load(part_, precision, capacity);
    answer();
  }

  // Each rank samples for itself from the same logits. One that chose otherwise would spoil replies unnoticed.
  void collect(uint64_t last_digest) {
    if (last_digest != last_digest_) {
      fail("it sampled other tokens than the first rank of its replica: give all of them the same kind of processor");
    }
    const std::vector<ScoredToken> results = executor_->collect();
    last_digest_ = digest(results);
    const bool pools = !in_flight_.front().pools.empty();
    in_flight_.pop_front();
    if (answers_) answer(results, pools ? executor_->take_vectors() : std::vector<float>());
  }

  const Station& station_;
  const std::function<const Program&()>& whole_;
  bool answers_;
  Program part_;
  std::deque<Step> in_flight_;  // which own their features
  std::unique_ptr<Executor> executor_;
  uint64_t last_digest_ = 0;
};

}  // namespace

void obey(const Station& station, const std::function<const Program&()>& whole) {
  Worker worker(station, whole);  // outlives a failure, after which its executor could not be stopped
  try {
    while (worker.take_order()) {
    }
  } catch (const std::exception& error) {
    station.world.abandon(error.what());
  }
}

uint64_t fingerprint(const Program& whole) {
  uint64_t hash = std::hash<std::string_view>{}(SLUICE_VERSION);
  for (const Op* op : all_ops(whole)) {
    for (const Matrix* matrix : matrices_of(*op)) hash = random_bits(hash ^ bits_of(matrix->scale), matrix->bytes());
    // A norm's weights have been read already, and differ between fine-tunes of one shape.
    const auto* linear = std::get_if<op::Linear>(&op->kind);
    if (linear == nullptr || !linear->input.norm) continue;
    for (const float weight : linear->input.norm->scale) hash = random_bits(hash, bits_of(weight));
  }
  return hash;
}

uint64_t digest(const std::vector<ScoredToken>& results) {
  uint64_t hash = 0;
  for (const ScoredToken& result : results) hash = random_bits(hash, result.token);
  return hash;
}

}  // namespace sluice::ranks
