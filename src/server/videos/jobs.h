#pragma once

#include <atomic>
#include <condition_variable>
#include <functional>
#include <list>
#include <memory>
#include <mutex>
#include <optional>
#include <string>
#include <string_view>
#include <thread>
#include <vector>

#include "server/videos/order.h"

namespace sluice::server::videos {

// A job as it stood at one moment.
struct Video {
  enum class Status { queued, in_progress, completed, failed };

  std::string id;
  std::string prompt;
  uint64_t seed = 0;
  diffusion::Clip clip;
  int64_t created_at = 0;

  Status status = Status::queued;
  int percent = 0;
  std::optional<double> seconds_left;

  std::optional<int64_t> completed_at;
  std::optional<double> seconds_taken;
  std::shared_ptr<const std::string> mp4;
  std::string error;

  bool ended() const { return status >= Status::completed; }
};

struct Limits {
  int unfinished = 32;
  int kept = 256;                         // of the jobs that have ended; the oldest go first
  int64_t kept_bytes = int64_t{2} << 30;  // of their files, but the latest always stays
};

// Makes videos one at a time, in order of arrival, on a thread of its own. Safe to share between threads.
class Jobs {
 public:
  Jobs(const diffusion::Pipeline& pipeline, const Limits& limits);

  const Limits& limits() const { return limits_; }
  bool full() const;
  bool healthy() const { return healthy_; }  // until a job has met a DeviceError

  // Empty if the queue is full. A job with `on_end` is its caller's: it is not listed, and stays until it is removed.
  // Throws BadRequest.
  std::optional<Video> add(Order order, std::function<void()> on_end = {});

  std::optional<Video> find(std::string_view id) const;
  std::vector<Video> list() const;  // oldest first

  // Cancels the job if it has not ended, and forgets it. Returns false if there is none.
  bool remove(std::string_view id);

 private:
  struct Job {
    Video video;
    Order order;
    std::function<void()> on_end;
    std::stop_source stop;
  };

  void work(const std::stop_token& closing);
  void run(Job& job);

  // The caller holds the mutex.
  bool has_room() const;
  std::list<std::shared_ptr<Job>>::const_iterator position(std::string_view id) const;
  void forget_oldest();

  const diffusion::Pipeline& pipeline_;
  const Limits limits_;
  std::atomic<bool> healthy_ = true;

  mutable std::mutex mutex_;  // guards the list, each job's `video`, and the call of `on_end`
  std::condition_variable_any added_;
  std::list<std::shared_ptr<Job>> jobs_;
  std::jthread worker_;
};

}  // namespace sluice::server::videos
