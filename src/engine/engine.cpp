#include "engine/engine.h"

#include <condition_variable>
#include <deque>
#include <mutex>
#include <thread>
#include <unordered_map>
#include <utility>

#include "base/error.h"
#include "base/log.h"
#include "engine/scheduler.h"
#include "engine/sizing.h"

namespace sluice {

class Engine::Impl {
 public:
  Impl(Model model, const Backend& backend, const EngineOptions& options, Device device)
      : model_(std::move(model)),
        precision_(resolve_precision(device, options.precision)),
        capacity_(plan_capacity(model_, backend, precision_, options)),
        // A CPU has no idle core to schedule on, and a queued step would only hold back the last one's tokens.
        steps_in_flight_(device == Device::cpu ? 1 : kStepsInFlight),
        scheduler_(capacity_, plan_scheduling(model_.program, backend, precision_, capacity_, options)),
        executor_(backend.load(model_.program, precision_, capacity_)),
        thread_([this] { run(); }) {}

  ~Impl() {
    post([](Inbox& inbox) { inbox.stop = true; });
    thread_.join();
  }

  RequestId submit(Request request, Listener listener) {
    request = normalise(std::move(request), model_.program.vocab_size(), capacity_.context);
    RequestId id = 0;
    post([&](Inbox& inbox) {
      if (ended_) fail("{}", *ended_);
      id = next_id_++;
      inbox.arrivals.push_back({id, std::move(request), std::move(listener), steady_seconds()});
    });
    return id;
  }

  void cancel(RequestId id) {
    post([&](Inbox& inbox) {
      if (!ended_) inbox.cancellations.push_back(id);
    });
  }

  void reset_prefix_cache() {
    post([](Inbox& inbox) { inbox.reset_cache = true; });
  }

  EngineStats stats() const {
    const std::lock_guard lock(mutex_);
    EngineStats stats = stats_;
    stats.waiting += static_cast<int>(inbox_.arrivals.size());
    return stats;
  }

  bool healthy() const {
    const std::lock_guard lock(mutex_);
    return !ended_;
  }

  const Model& model() const { return model_; }
  const Capacity& capacity() const { return capacity_; }

 private:
  struct Arrival {
    RequestId id = 0;
    Request request;
    Listener listener;
    double time = 0;
  };

  struct Inbox {
    std::vector<Arrival> arrivals;
    std::vector<RequestId> cancellations;
    bool reset_cache = false;
    bool stop = false;

    bool empty() const { return arrivals.empty() && cancellations.empty() && !reset_cache && !stop; }
  };

  template <typename Write>
  void post(const Write& write) {
    {
      const std::lock_guard lock(mutex_);
      write(inbox_);
    }
    posted_.notify_one();
  }

  void run() {
    try {
      while (read_inbox()) advance();
      end("the engine is shutting down", {.finish = FinishReason::cancelled});
      for (int i = 0; i < scheduler_.steps_in_flight(); ++i) executor_->collect();
    } catch (const std::exception& error) {
      const std::string reason = sluice::format("the engine has failed: {}", error.what());
      log::error("{}", reason);
      end(reason, {.finish = FinishReason::error, .error = reason});
    }
  }

  // Sleeps while there is nothing to do. Returns false when it is time to stop.
  bool read_inbox() {
    std::unique_lock lock(mutex_);
    posted_.wait(lock, [&] { return !inbox_.empty() || !scheduler_.idle(); });
    if (inbox_.empty()) return true;
    Inbox inbox = std::exchange(inbox_, {});
    stats_.waiting += static_cast<int>(inbox.arrivals.size());
    lock.unlock();

    for (Arrival& arrival : inbox.arrivals) {
      listeners_.emplace(arrival.id, std::move(arrival.listener));
      scheduler_.add(arrival.id, std::move(arrival.request), arrival.time);
    }
    for (const RequestId id : inbox.cancellations) scheduler_.cancel(id);
    if (inbox.reset_cache) scheduler_.reset_prefix_cache();
    publish();
    return !inbox.stop;
  }

  // Waits for a step only once the next is queued behind it, so the device never waits for the host.
  void advance() {
    if (const Step* step = scheduler_.next_step()) {
      publish();
      submitted_at_.push_back(steady_seconds());
      executor_->submit(*step);
      scheduler_.supply_masks(*executor_);
      if (scheduler_.steps_in_flight() < steps_in_flight_) return;
    }
    if (scheduler_.steps_in_flight() == 0) return;
    scheduler_.complete(collect());
    publish();
    scheduler_.supply_masks(*executor_);
  }

  // A queued step that did not have to be waited for may have ended long ago, so none of its time counts as busy.
  std::vector<ScoredToken> collect() {
    constexpr double kShortestWait = 30e-6;
    const double asked = steady_seconds();
    std::vector<ScoredToken> results = executor_->collect();
    const double began = std::max(collected_at_, submitted_at_.front());
    submitted_at_.pop_front();
    collected_at_ = steady_seconds();
    if (steps_in_flight_ == 1 || collected_at_ - asked > kShortestWait) busy_seconds_ += collected_at_ - began;
    return results;
  }

  // The figures go first, so that they account for every update that a listener has seen.
  void publish() {
    {
      const std::lock_guard lock(mutex_);
      stats_ = scheduler_.stats();
      stats_.busy_seconds = busy_seconds_;
    }
    for (Delivery& delivery : scheduler_.take_deliveries()) {
      const auto listener = listeners_.find(delivery.id);
      const bool last = delivery.update.finish.has_value();
      listener->second(std::move(delivery.update));
      if (last) listeners_.erase(listener);
    }
  }

  // Refuses further requests, and gives `last` to all that are unfinished.
  void end(const std::string& reason, const Update& last) {
    {
      const std::lock_guard lock(mutex_);
      ended_ = reason;
      for (Arrival& arrival : inbox_.arrivals) listeners_.emplace(arrival.id, std::move(arrival.listener));
      inbox_ = {};
      stats_.running = stats_.waiting = stats_.used_pages = 0;
    }
    for (const auto& [id, listener] : std::exchange(listeners_, {})) listener(last);
  }

  const Model model_;
  const Precision precision_;
  const Capacity capacity_;
  const int steps_in_flight_;

  // The engine's thread alone uses these.
  Scheduler scheduler_;
  std::unique_ptr<Executor> executor_;
  std::unordered_map<RequestId, Listener> listeners_;
  std::deque<double> submitted_at_;
  double collected_at_ = 0, busy_seconds_ = 0;

  // The mutex guards these, and is never held while a listener or the executor runs.
  mutable std::mutex mutex_;
  std::condition_variable posted_;
  Inbox inbox_;
  RequestId next_id_ = 1;
  EngineStats stats_ = scheduler_.stats();
  std::optional<std::string> ended_;

  std::thread thread_;
};

Engine::Engine(Model model, const Backend& backend, const EngineOptions& options)
    : impl_(std::make_unique<Impl>(std::move(model), backend, options, backend.hardware().device)) {}

Engine::~Engine() = default;

RequestId Engine::submit(Request request, Listener listener) {
  return impl_->submit(std::move(request), std::move(listener));
}

void Engine::cancel(RequestId id) { impl_->cancel(id); }
void Engine::reset_prefix_cache() { impl_->reset_prefix_cache(); }
const Model& Engine::model() const { return impl_->model(); }
const Capacity& Engine::capacity() const { return impl_->capacity(); }
EngineStats Engine::stats() const { return impl_->stats(); }
bool Engine::healthy() const { return impl_->healthy(); }

}  // namespace sluice
