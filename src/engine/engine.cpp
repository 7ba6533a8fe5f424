#include "engine/engine.h"

#include <algorithm>
#include <condition_variable>
#include <deque>
#include <future>
#include <mutex>
#include <thread>
#include <unordered_map>
#include <utility>

#include "base/error.h"
#include "base/log.h"
#include "engine/image_encoder.h"
#include "engine/replica_chooser.h"
#include "engine/scheduler.h"
#include "engine/sizing.h"

namespace sluice {

class Engine::Impl {
 public:
  Impl(const Model& model, int replica, const Backend& backend, const EngineOptions& options, Device device)
      : model_(model),
        precision_(resolve_precision(device, options.precision)),
        capacity_(plan_capacity(model_, backend, precision_, options)),
        image_bounds_(sluice::image_bounds(model_, options)),
        // A CPU has no idle core to schedule on, and a queued step would only hold back the last one's tokens.
        steps_in_flight_(device == Device::cpu ? 1 : kStepsInFlight),
        encoder_(make_encoder(backend, device)),
        scheduler_(capacity_, scheduling(backend, options, replica)),
        executor_(backend.load(model_.program, precision_, capacity_)),
        thread_([this] { run(); }) {}

  ~Impl() {
    post([](Inbox& inbox) { inbox.stop = true; });
    thread_.join();
    encoder_.reset();  // while its thread can still post
  }

  std::vector<RequestId> submit(std::vector<std::pair<Request, Listener>> requests) {
    for (auto& [request, listener] : requests) {
      check_kind(request);
      request = normalise(std::move(request), model_.program.vocab_size(), capacity_.context);
    }
    std::vector<RequestId> ids;
    post([&](Inbox& inbox) {
      if (ended_) fail("{}", *ended_);
      for (auto& [request, listener] : requests) {
        inbox.arrivals.push_back(
            {ids.emplace_back(next_id_++), std::move(request), std::move(listener), steady_seconds()});
      }
    });
    return ids;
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

  const Capacity& capacity() const { return capacity_; }
  const std::optional<image::Bounds>& image_bounds() const { return image_bounds_; }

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
    std::packaged_task<void()> errand;  // that needs the device to itself
  };

  // A CPU's system shares the cores between the tower and the steps. On a GPU they take turns.
  std::unique_ptr<ImageEncoder> make_encoder(const Backend& backend, Device device) {
    if (!model_.tower || !image_bounds_) return nullptr;
    const auto on_device = [this, device](const std::function<void()>& work) {
      if (device == Device::cpu) return work();
      std::future<void> done;
      post([&](Inbox& inbox) {
        if (ended_) fail("{}", *ended_);
        done = (inbox.errand = std::packaged_task<void()>(work)).get_future();
      });
      done.get();
    };
    return std::make_unique<ImageEncoder>(ImageEncoder::Setting{
        *model_.tower, backend, precision_, std::min(image_bounds_->most_tokens(), capacity_.context), on_device,
        [this] { post([](Inbox& /*inbox*/) {}); }});
  }

  SchedulingOptions scheduling(const Backend& backend, const EngineOptions& options, int replica) {
    SchedulingOptions scheduling = plan_scheduling(model_.program, backend, precision_, capacity_, options);
    scheduling.encode = [this](const auto& picture) { return encoder_->encode(picture); };
    if (options.on_cache_event) {
      scheduling.on_cache_event = [replica, listener = options.on_cache_event](CacheEvent event) {
        event.replica = replica;
        listener(std::move(event));
      };
    }
    return scheduling;
  }

  // Throws BadRequest if the request is for another kind of model.
  void check_kind(Request& request) const {
    if (request.pooled.has_value() != model_.pooling.has_value()) {
      reject("model", "this model {}", model_.pooling ? "gives vectors, not text" : "gives text, not vectors");
    }
    const int types = model_.program.token_types();
    if (types <= 1) request.types.clear();
    if (std::ranges::any_of(request.types, [&](int type) { return type >= types; })) {
      reject("prompt", "the model knows only {} token types", types);
    }
    const int most = image_bounds_ ? image_bounds_->most_tokens() : 0;
    for (const PlacedImage& image : request.images) {
      if (image.picture->tokens() > most) reject("messages", "an image may have at most {} tokens", most);
    }
  }

  template <typename Write>
  void post(const Write& write) {
    {
      const std::lock_guard lock(mutex_);
      write(inbox_);
      has_news_ = true;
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
    posted_.wait(lock, [&] { return has_news_ || !stalled_ || errand_.valid(); });
    if (!std::exchange(has_news_, false)) return true;
    Inbox inbox = std::exchange(inbox_, {});
    stats_.waiting += static_cast<int>(inbox.arrivals.size());
    lock.unlock();

    for (Arrival& arrival : inbox.arrivals) {
      listeners_.emplace(arrival.id, std::move(arrival.listener));
      scheduler_.add(arrival.id, std::move(arrival.request), arrival.time);
    }
    for (const RequestId id : inbox.cancellations) scheduler_.cancel(id);
    if (inbox.errand.valid()) errand_ = std::move(inbox.errand);
    if (inbox.reset_cache) scheduler_.reset_prefix_cache();
    publish();
    return !inbox.stop;
  }

  // Waits for a step only once the next is queued behind it, so the device never waits for the host.
  void advance() {
    const bool errand_due = errand_.valid() && (stalled_ || steady_seconds() >= next_errand_at_);
    if (errand_due && scheduler_.steps_in_flight() == 0) return run_errand();
    const Step* step = errand_due ? nullptr : scheduler_.next_step();
    stalled_ = scheduler_.steps_in_flight() == 0;
    if (step != nullptr) {
      publish();
      submitted_at_.push_back(steady_seconds());
      executor_->submit(*step);
      scheduler_.supply_masks(*executor_);
      if (scheduler_.steps_in_flight() < steps_in_flight_) return;
    }
    if (stalled_) return publish();
    std::vector<ScoredToken> results = collect();
    scheduler_.complete(std::move(results), model_.pooling ? executor_->take_vectors() : std::vector<float>{});
    publish();
    scheduler_.supply_masks(*executor_);
  }

  // Steps then get as much time as it took.
  void run_errand() {
    const double began = steady_seconds();
    std::exchange(errand_, {})();
    const double ended = steady_seconds();
    busy_seconds_ += ended - began;
    next_errand_at_ = ended + (ended - began);
    stalled_ = false;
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
      stats_.encoded_images = encoder_ ? encoder_->encoded() : 0;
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
      errand_ = {};
      stats_.running = stats_.waiting = stats_.used_pages = 0;
    }
    for (const auto& [id, listener] : std::exchange(listeners_, {})) listener(last);
  }

  const Model& model_;
  const Precision precision_;
  const Capacity capacity_;
  const std::optional<image::Bounds> image_bounds_;
  const int steps_in_flight_;
  std::unique_ptr<ImageEncoder> encoder_;

  // The engine's thread alone uses these.
  Scheduler scheduler_;
  std::unique_ptr<Executor> executor_;
  std::unordered_map<RequestId, Listener> listeners_;
  std::deque<double> submitted_at_;
  double collected_at_ = 0, busy_seconds_ = 0;
  bool stalled_ = true;  // no step is in flight, and none could be made
  std::packaged_task<void()> errand_;
  double next_errand_at_ = 0;

  // The mutex guards these, and is never held while a listener or the executor runs.
  mutable std::mutex mutex_;
  std::condition_variable posted_;
  Inbox inbox_;
  bool has_news_ = false;
  RequestId next_id_ = 1;
  EngineStats stats_ = scheduler_.stats();
  std::optional<std::string> ended_;

  std::thread thread_;
};

Engine::Engine(Model model, const Backend& backend, const EngineOptions& options)
    : Engine(std::move(model), std::vector{&backend}, options) {}

Engine::Engine(Model model, const std::vector<const Backend*>& replicas, const EngineOptions& options)
    : model_(std::move(model)) {
  const auto load = [&](int index) {
    return std::make_unique<Impl>(model_, index, *replicas[index], options, replicas[index]->hardware().device);
  };
  std::vector<std::future<std::unique_ptr<Impl>>> others;
  for (int i = 1; i < std::ssize(replicas); ++i) others.push_back(std::async(std::launch::async, load, i));
  replicas_.push_back(load(0));
  for (auto& other : others) replicas_.push_back(other.get());
  if (!others.empty()) chooser_ = std::make_unique<ReplicaChooser>(this->replicas());
}

Engine::~Engine() = default;

RequestId Engine::submit(Request request, Listener listener) {
  std::vector<std::pair<Request, Listener>> one;
  one.emplace_back(std::move(request), std::move(listener));
  return submit(std::move(one)).front();
}

std::vector<RequestId> Engine::submit(std::vector<std::pair<Request, Listener>> requests) {
  const int replica = choose_replica(requests);
  std::vector<RequestId> ids = replicas_[replica]->submit(std::move(requests));
  for (RequestId& id : ids) id = id * replicas() + replica;
  return ids;
}

// Only the first has a device that this process can run the vision tower on.
int Engine::choose_replica(const std::vector<std::pair<Request, Listener>>& requests) {
  const auto has_images = [](const auto& entry) { return !entry.first.images.empty(); };
  if (!chooser_ || requests.empty() || std::ranges::any_of(requests, has_images)) return 0;
  std::vector<int> loads;
  for (const auto& replica : replicas_) {
    const EngineStats stats = replica->stats();
    loads.push_back(stats.running + stats.waiting);
  }
  return chooser_->choose(requests.front().first.cache_salt, requests.front().first.prompt, loads);
}

void Engine::cancel(RequestId id) { replicas_[id % replicas()]->cancel(id / replicas()); }
void Engine::reset_prefix_cache() { std::ranges::for_each(replicas_, &Impl::reset_prefix_cache); }
const Model& Engine::model() const { return model_; }
const Capacity& Engine::capacity() const { return replicas_.front()->capacity(); }
const std::optional<image::Bounds>& Engine::image_bounds() const { return replicas_.front()->image_bounds(); }
bool Engine::healthy() const { return std::ranges::all_of(replicas_, &Impl::healthy); }

EngineStats Engine::stats() const {
  EngineStats sum = replicas_.front()->stats();
  for (int i = 1; i < replicas(); ++i) sum += replicas_[i]->stats();
  return sum;
}

}  // namespace sluice
