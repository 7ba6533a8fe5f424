#include "ranks/replica.h"

#include <algorithm>
#include <thread>
#include <utility>

#include "ranks/nccl.h"
#include "ranks/wire.h"

namespace sluice::ranks {
namespace {

// It waits only for messages, never for a device, so a rank's death cannot hold the engine.
class ReplicaExecutor final : public Executor {
 public:
  ReplicaExecutor(const Station& station, int replica, const Program& program, const Precision& precision,
                  const Capacity& capacity)
      : world_(station.world),
        count_(station.topology.per_replica()),
        first_(replica * count_),
        feature_width_(program.feature_width) {
    if (replica == 0) own_rank_ = std::thread([&] { obey(station, [&]() -> const Program& { return program; }); });
    or_abandon([&] {
      order(Order::load, precision, capacity, fingerprint(program));
      for (int rank = first_; rank < first_ + count_; ++rank) world_.receive(rank, World::Channel::answers);
    });
  }

  ~ReplicaExecutor() override {
    or_abandon([&] { order(Order::stop); });
    if (own_rank_.joinable()) own_rank_.join();
  }

  void submit(const Step& step) override { order(Order::submit, step); }

  std::vector<ScoredToken> collect() override {
    order(Order::collect, last_digest_);
    Reader answer = await_answer();
    auto results = answer.read<std::vector<ScoredToken>>();
    vectors_ = answer.read<std::vector<float>>();
    last_digest_ = digest(results);
    return results;
  }

  std::vector<float> take_vectors() override { return std::move(vectors_); }

  std::vector<Token> await_drafts() override {
    order(Order::await_drafts);
    return await_answer().read<std::vector<Token>>();
  }

  void supply_masks(std::span<const uint32_t> masks) override {
    order(Order::supply_masks, std::vector(masks.begin(), masks.end()));
  }

  const Plan& last_plan() const override { refuse(); }
  std::vector<double> last_launch_seconds() override { refuse(); }
  std::vector<float> read(Value /*kept*/) override { refuse(); }

 private:
  [[noreturn]] static void refuse() { fail("a step on several ranks cannot be looked into"); }

  // For where an exception would destroy what a thread caught in a collective still uses.
  template <typename Work>
  void or_abandon(const Work& work) {
    try {
      work();
    } catch (const std::exception& error) {
      world_.abandon(error.what());
    }
  }

  void order(const auto&... values) {
    world_.send(first_, count_, World::Channel::orders, Writer(feature_width_).write(values...).bytes());
  }

  Reader await_answer() { return Reader(world_.receive(first_, World::Channel::answers)); }

  World& world_;
  int count_, first_;
  int feature_width_;
  uint64_t last_digest_ = 0;
  std::vector<float> vectors_;
  std::thread own_rank_;
};

class Replica final : public Backend {
 public:
  Replica(std::shared_ptr<const Station> station, int index, Hardware hardware)
      : station_(std::move(station)), index_(index), hardware_(std::move(hardware)) {}

  Hardware hardware() const override { return hardware_; }

  // The stages take turns, so a step is their launches one after the other.
  Plan plan(const Program& program, const Precision& precision, const StepShape& shape) const override {
    if (stays_here(program)) return station_->backend->plan(program, precision, shape);
    Plan whole{.shape = shape, .precision = precision};
    for (const Program& stage : stages_of(program)) {
      const Plan plan = station_->backend->plan(stage, precision, shape);
      whole.launches.insert(whole.launches.end(), plan.launches.begin(), plan.launches.end());
      whole.arena_bytes = std::max(whole.arena_bytes, plan.arena_bytes);
    }
    return whole;
  }

  MemoryNeeds memory(const Program& program, const Precision& precision, const Capacity& capacity) const override {
    if (stays_here(program)) return station_->backend->memory(program, precision, capacity);
    MemoryNeeds most;
    for (const Program& stage : stages_of(program)) {
      const MemoryNeeds needs = station_->backend->memory(stage, precision, capacity);
      for (const auto field : {&MemoryNeeds::weights, &MemoryNeeds::workspace, &MemoryNeeds::per_slot,
                               &MemoryNeeds::per_page, &MemoryNeeds::per_window_page}) {
        most.*field = std::max(most.*field, needs.*field);
      }
    }
    return most;
  }

  std::unique_ptr<Executor> load(const Program& program, const Precision& precision,
                                 const Capacity& capacity) const override {
    if (stays_here(program)) return station_->backend->load(program, precision, capacity);
    return std::make_unique<ReplicaExecutor>(*station_, index_, program, precision, capacity);
  }

 private:
  // A vision tower is small, and runs whole on rank 0.
  static bool stays_here(const Program& program) {
    return std::holds_alternative<op::Features>(program.ops.front().kind);
  }

  // No share is larger than the first.
  std::vector<Program> stages_of(const Program& program) const {
    const Topology& topology = station_->topology;
    std::vector<Program> stages;
    stages.reserve(topology.pipeline);
    for (int stage = 0; stage < topology.pipeline; ++stage) {
      stages.push_back(part_of(program, topology, stage * topology.tensor));
    }
    return stages;
  }

  std::shared_ptr<const Station> station_;
  int index_;
  Hardware hardware_;
};

Hardware share_of(Hardware hardware, int neighbours) {
  hardware.host_bytes /= neighbours;
  if (hardware.device == Device::cpu) {
    hardware.total_bytes /= neighbours;
    hardware.free_bytes /= neighbours;
  }
  return hardware;
}

}  // namespace

std::shared_ptr<const Station> take_station(World& world, const Topology& topology, std::unique_ptr<Backend> backend) {
  const bool gpu = backend->hardware().device != Device::cpu;
  const auto group = [&](int size, int colour) -> std::shared_ptr<Group> {
    if (size == 1) return nullptr;
    const std::shared_ptr<Communicator> hosts = world.all().split(colour);
    return gpu ? join_gpus(*hosts) : hosts;
  };
  const int rank = world.rank(), replica = topology.replica_of(rank);
  Groups groups{.tensor = group(topology.tensor, rank / topology.tensor),
                .stages = group(topology.pipeline, replica * topology.tensor + topology.share_of(rank))};
  groups.replica = !groups.stages   ? groups.tensor
                   : !groups.tensor ? groups.stages
                                    : group(topology.per_replica(), replica);

  // NCCL has taken its memory by now.
  world.send(0, 1, World::Channel::answers, Writer().write(share_of(backend->hardware(), world.neighbours())).bytes());
  return std::make_shared<const Station>(Station{world, topology, std::move(backend), std::move(groups)});
}

std::vector<std::unique_ptr<Backend>> replicas_of(const std::shared_ptr<const Station>& station) {
  const auto hardware_of = [&](int rank) {
    return Reader(station->world.receive(rank, World::Channel::answers)).read<Hardware>();
  };
  Hardware least = hardware_of(0);
  for (int rank = 1; rank < station->world.size(); ++rank) {
    const Hardware other = hardware_of(rank);
    for (const auto field : {&Hardware::total_bytes, &Hardware::free_bytes, &Hardware::host_bytes}) {
      least.*field = std::min(least.*field, other.*field);
    }
  }
  least.name = format("{} (one of {} ranks)", least.name, station->world.size());
  std::vector<std::unique_ptr<Backend>> replicas;
  replicas.reserve(station->topology.replicas);
  for (int i = 0; i < station->topology.replicas; ++i) replicas.push_back(std::make_unique<Replica>(station, i, least));
  return replicas;
}

}  // namespace sluice::ranks
