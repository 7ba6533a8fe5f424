#pragma once

#include <atomic>
#include <condition_variable>
#include <deque>
#include <map>
#include <mutex>
#include <thread>

#include "ranks/mpi.h"

namespace sluice::ranks {

// The ranks of a job, and the messages between them. They end together: once one has failed or fallen silent, every
// wait here throws, and a moment later each process exits, whatever collective its other threads are caught in.
class World {
 public:
  enum class Channel { orders, answers };

  // Fails unless the job has `size` ranks.
  explicit World(int size);
  World(const World&) = delete;
  World& operator=(const World&) = delete;

  // Waits for all the others to get here too.
  ~World();

  int rank() const { return all_->rank; }
  int size() const { return all_->size; }
  Communicator& all() const { return *all_; }

  // How many ranks use this machine's memory, and how many this one's cores.
  int neighbours() const { return neighbours_; }
  int core_sharers() const { return core_sharers_; }

  // To the ranks [first, first + count), which may include this one.
  void send(int first, int count, Channel channel, const std::string& message);
  std::string receive(int from, Channel channel);

  // Ends the job. The first reason given is the one that rank 0 reports.
  [[noreturn]] void abandon(const std::string& reason);

 private:
  void await(const Communicator::Progress& ended) const;
  void check() const;
  void lose(const std::string& reason);
  void watch();
  [[noreturn]] void exit_with(const std::vector<int>& peers);

  std::shared_ptr<Communicator> all_;
  int neighbours_ = 1, core_sharers_ = 1;

  std::mutex mutex_;
  std::condition_variable changed_;
  std::map<Channel, std::deque<std::string>> own_;  // messages to itself, for which it need not poll
  std::string reason_;                              // constant once `lost_`
  std::atomic<bool> lost_ = false, leaving_ = false;
  std::thread watcher_;
};

}  // namespace sluice::ranks
