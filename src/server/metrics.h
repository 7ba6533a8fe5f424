#pragma once

#include <atomic>
#include <chrono>
#include <map>
#include <mutex>
#include <optional>
#include <string>
#include <string_view>
#include <vector>

#include "chat/generation.h"
#include "chat/vectors.h"
#include "engine/engine.h"

namespace sluice::server {

// Prometheus metrics under vLLM's names. As there, each choice counts as a request. Safe to share between threads.
class Metrics {
 public:
  using Clock = std::chrono::steady_clock;

  // Follows one Generation, whose choices are in flight for as long as this lives.
  class Observer {
   public:
    Observer(Metrics& metrics, const chat::Generation& generation, Clock::time_point arrival);
    Observer(const Observer&) = delete;
    Observer& operator=(const Observer&) = delete;
    ~Observer();

    void observe(const chat::Event& event);

   private:
    struct Choice {
      std::optional<Clock::time_point> last;  // of its events
      int tokens = 0;
      bool finished = false;
    };

    void finish(const chat::Event& event, double seconds);

    Metrics& metrics_;
    const chat::Generation& generation_;
    Clock::time_point arrival_;
    std::vector<Choice> choices_;
    int64_t queued_tokens_;
    int longest_ = 0;  // tokens of any choice
  };

  // The same for Vectors, each of whose inputs counts as a request.
  class VectorObserver {
   public:
    VectorObserver(Metrics& metrics, const chat::Vectors& vectors, Clock::time_point arrival);
    VectorObserver(const VectorObserver&) = delete;
    ~VectorObserver();

    void observe(const std::vector<chat::Vectors::Result>& results);

   private:
    Metrics& metrics_;
    const chat::Vectors& vectors_;
    Clock::time_point arrival_;
    bool finished_ = false;
  };

  Metrics(const Engine& engine, std::string_view model);

  int in_flight() const { return in_flight_; }

  // Of the prompts of the requests that have no output yet.
  int64_t queued_tokens() const { return queued_tokens_; }

  // The text exposition format.
  std::string text() const;

 private:
  class Histogram {
   public:
    // Bounds go 1, 2, 5, 10, ... times `least`.
    Histogram(double least, double most);
    Histogram(std::vector<double> bounds, std::vector<int64_t> counts, double sum);
    void observe(double value);
    std::string samples(std::string_view name, std::string_view labels) const;

   private:
    std::vector<double> bounds_;
    std::vector<int64_t> counts_;
    double sum_ = 0;
  };

  enum class Measure;

  // The caller holds the mutex.
  void record(Measure measure, double value);

  const Engine& engine_;
  std::string labels_;
  std::atomic<int> in_flight_ = 0;
  std::atomic<int64_t> queued_tokens_ = 0;

  mutable std::mutex mutex_;
  std::map<std::string_view, int64_t> finished_{{"stop", 0}, {"length", 0}, {"repetition", 0}, {"abort", 0}};
  std::vector<Histogram> histograms_;  // in the order of Measure
};

}  // namespace sluice::server
