#include "ranks/world.h"

#include <sched.h>
#include <unistd.h>

#include <algorithm>
#include <chrono>
#include <csignal>
#include <cstdio>
#include <numeric>
#include <vector>

#include "base/error.h"

namespace sluice::ranks {
namespace {

using namespace std::chrono_literals;

// Rank 0 and each of the others exchange beats. One that is not empty says why the job ends. Silence is counted in the
// listener's own beats, so that a job can be suspended as a whole.
constexpr int kBeatTag = 100;
constexpr auto kBeat = 50ms;
constexpr int kPatience = 5s / kBeat;

// When a rank has died, mpirun and Slurm send the others SIGCONT, and may kill them a second later.
constexpr int kPatienceOnceWarned = 400ms / kBeat;
std::atomic<int> warned_for = 0;  // beats

constexpr auto kTimeToAnswerRequests = 500ms;

int count_core_sharers(Communicator& neighbours) {
  std::vector<cpu_set_t> masks(neighbours.size);
  cpu_set_t& own = masks[neighbours.rank];
  sched_getaffinity(0, sizeof own, &own);
  neighbours.gather(masks.data(), sizeof own, nullptr);
  return static_cast<int>(std::ranges::count_if(masks, [&](cpu_set_t& mask) { return CPU_EQUAL(&mask, &own); }));
}

}  // namespace

World::World(int size) : all_(Communicator::start()) {
  if (all_->size != size) {
    const std::string reason = format(
        "the flags ask for {} ranks, but the launcher started {}: start as many as the product of the parallel sizes",
        size, all_->size);
    lose(reason);
    exit_with({});
  }
  const std::shared_ptr<Communicator> neighbours = all_->neighbours();
  neighbours_ = neighbours->size;
  core_sharers_ = count_core_sharers(*neighbours);
  std::signal(SIGCONT, [](int) { warned_for = kPatience; });
  watcher_ = std::thread([this] { watch(); });
}

World::~World() {
  try {
    await(all_->barrier());
    leaving_ = true;
  } catch (const Error&) {  // the watcher reports it, and exits
  }
  watcher_.join();
  Communicator::finish();
}

void World::send(int first, int count, Channel channel, const std::string& message) {
  check();
  std::vector<Communicator::Progress> sends;
  for (int to = first; to < first + count; ++to) {
    if (to != rank()) sends.push_back(all_->send(to, static_cast<int>(channel), message));
  }
  if (std::ssize(sends) < count) {
    const std::lock_guard lock(mutex_);
    own_[channel].push_back(message);
    changed_.notify_all();
  }
  for (const Communicator::Progress& sent : sends) await(sent);
}

std::string World::receive(int from, Channel channel) {
  std::optional<std::string> message;
  if (from != rank()) {
    await([&] { return (message = all_->receive(from, static_cast<int>(channel))).has_value(); });
  } else {
    std::unique_lock lock(mutex_);
    std::deque<std::string>& queue = own_[channel];
    changed_.wait(lock, [&] { return !queue.empty() || lost_; });
    if (!lost_) {
      message = std::move(queue.front());
      queue.pop_front();
    }
  }
  check();  // results are not to be trusted once a collective may have been cut short
  return std::move(*message);
}

void World::abandon(const std::string& reason) {
  lose(rank() == 0 ? reason : format("rank {}: {}", rank(), reason));
  for (;;) pause();
}

// Spins across the gap between two steps. After that, sleeping makes a wait at most a sixteenth longer.
void World::await(const Communicator::Progress& ended) const {
  const auto start = std::chrono::steady_clock::now();
  while (!ended()) {
    check();
    const std::chrono::nanoseconds waited = std::chrono::steady_clock::now() - start;
    if (waited < 500us) {
      std::this_thread::yield();
    } else {
      std::this_thread::sleep_for(std::min<std::chrono::nanoseconds>(waited / 16, 2ms));
    }
  }
}

void World::check() const {
  if (lost_) throw Error(reason_);
}

void World::lose(const std::string& reason) {
  const std::lock_guard lock(mutex_);
  if (lost_) return;
  reason_ = reason;
  lost_ = true;
  changed_.notify_all();
}

void World::watch() {
  std::vector<int> peers(rank() == 0 ? size() - 1 : 1);
  std::iota(peers.begin(), peers.end(), rank() == 0 ? 1 : 0);
  std::vector<int> silence(size());
  std::vector<Communicator::Progress> beats(size());
  while (!leaving_) {
    const int patience = warned_for > 0 ? kPatienceOnceWarned : kPatience;
    if (warned_for > 0) --warned_for;
    for (const int peer : peers) {
      if (!beats[peer] || beats[peer]()) beats[peer] = all_->send(peer, kBeatTag, "");
      ++silence[peer];
      while (const std::optional<std::string> beat = all_->receive(peer, kBeatTag)) {
        silence[peer] = 0;
        if (!beat->empty()) lose(*beat);
      }
      if (silence[peer] <= patience) continue;
      lose(format("rank {} has died or cannot be reached", peer));
      if (peer == 0 && rank() == 1) std::fprintf(stderr, "sluice: %s\n", reason_.c_str());
    }
    if (lost_) exit_with(peers);
    std::this_thread::sleep_for(kBeat);
  }
}

void World::exit_with(const std::vector<int>& peers) {
  std::vector<Communicator::Progress> farewells;
  farewells.reserve(peers.size());
  for (const int peer : peers) farewells.push_back(all_->send(peer, kBeatTag, reason_));
  for (int beat = 0; beat < kTimeToAnswerRequests / kBeat; ++beat) {
    for (const Communicator::Progress& sent : farewells) sent();
    std::this_thread::sleep_for(kBeat);
  }
  if (rank() == 0) std::fprintf(stderr, "sluice: %s\n", reason_.c_str());
  _exit(1);
}

}  // namespace sluice::ranks
