#include "cli/bench/measures.h"

#include <algorithm>
#include <atomic>
#include <future>
#include <mutex>

namespace sluice::cli::bench {
namespace {

// Runs the jobs in order, `clients` at a time. After a failure no more are started.
std::vector<Timeline> run_jobs(int jobs, int clients, const std::function<Timeline(int)>& job) {
  std::vector<Timeline> timelines(jobs);
  std::atomic<int> next = 0;
  const auto work = [&] {
    try {
      for (int i = next++; i < jobs; i = next++) timelines[i] = job(i);
    } catch (...) {
      next = jobs;
      throw;
    }
  };
  std::vector<std::future<void>> workers(std::min(jobs, clients));
  for (std::future<void>& worker : workers) worker = std::async(std::launch::async, work);
  for (std::future<void>& worker : workers) worker.get();
  return timelines;
}

std::vector<std::vector<Token>> draw(Prompts& prompts, int count, int tokens) {
  std::vector<std::vector<Token>> drawn(count);
  for (std::vector<Token>& prompt : drawn) prompt = prompts.next(tokens);
  return drawn;
}

// The steps during which every stream decodes. The stream that starts last opens the window after its warm-up, and
// closes it when it has had enough steps; then all hang up, so no time is spent on tokens that do not count.
class DecodeWindow {
 public:
  DecodeWindow(int streams, int steps) : streams_(streams), steps_(steps) {}

  // Returns whether the stream should go on.
  bool observe(int stream, const Timeline& timeline) {
    const std::lock_guard lock(mutex_);
    if (timeline.arrivals.size() == 1 && ++started_ == streams_) last_stream_ = stream;
    if (stream == last_stream_) {
      const Timeline::Arrival& latest = timeline.arrivals.back();
      if (!opened_ && latest.tokens > kWarmUpSteps) opened_ = latest;
      if (opened_ && latest.tokens >= opened_->tokens + steps_) closed_ = latest;
    }
    return !closed_;
  }

  // For a stream that has ended. It did so too early if the window is still to close.
  void leave() {
    const std::lock_guard lock(mutex_);
    if (closed_) return;
    last_stream_ = -1;
    closed_.emplace();
    fail(
        "a stream ended before all {0} had decoded together: the server must run {0} sequences at once, and send "
        "tokens as they come",
        streams_);
  }

  double seconds_per_step() const {
    const Timeline::Arrival first = opened_.value(), last = closed_.value();
    return seconds_between(first.time, last.time) / (last.tokens - first.tokens);
  }

 private:
  std::mutex mutex_;
  int streams_, steps_;
  int started_ = 0;
  int last_stream_ = -1;
  std::optional<Timeline::Arrival> opened_, closed_;
};

Result decode(const Measure& measure, const Bench& settings, const Client& client, Prompts& prompts) {
  // The first stream decodes a token for each chunk of the others' prompts, and chunks are rarely below 256 tokens.
  // The rest is for a client thread that starts or wakes late.
  const int64_t head_start = int64_t{measure.size - 1} * ceil_div(settings.prompt_tokens, 256) + 256;
  const auto tokens = static_cast<int>(head_start + kWarmUpSteps + settings.steps);
  const auto drawn = draw(prompts, measure.size, settings.prompt_tokens);
  DecodeWindow window(measure.size, settings.steps);
  run_jobs(measure.size, measure.size, [&](int i) {
    Timeline timeline =
        client.complete(drawn[i], tokens, [&](const Timeline& so_far) { return window.observe(i, so_far); });
    window.leave();
    return timeline;
  });
  const double seconds = window.seconds_per_step();
  return {measure.name, 1e3 * seconds, "ms/step", {{"tokens_per_second", measure.size / seconds}}};
}

Result prefill(const Measure& measure, const Bench& settings, const Client& client, Prompts& prompts) {
  client.complete(prompts.next(measure.size), 1);
  std::vector<double> times(settings.repeats);
  for (double& time : times) time = client.complete(prompts.next(measure.size), 1).seconds_to_first_token();
  const double seconds = quantile(times, 0.5);
  return {measure.name,
          1e3 * seconds,
          "ms",
          {{"tokens_per_second", measure.size / seconds}, {"fastest_ms", 1e3 * quantile(times, 0)}}};
}

// Each turn sends the conversation so far, with the last reply, and then what a tool or a user has added.
Result agent(const Measure& measure, const Bench& settings, const Client& client, Prompts& prompts) {
  constexpr int kReplyTokens = 16;
  std::vector<Token> conversation;
  Timeline last;
  const auto turn = [&](int added) {
    for (const auto& part : {last.reply, prompts.next(added)})
      conversation.insert(conversation.end(), part.begin(), part.end());
    last = client.complete(conversation, kReplyTokens);
    return 1e3 * last.seconds_to_first_token();
  };
  const double opening = turn(measure.size);
  turn(settings.turn_tokens);
  std::vector<double> times(settings.repeats);
  for (double& time : times) time = turn(settings.turn_tokens);

  Result result{measure.name, quantile(times, 0.5), "ms", {{"opening_ms", opening}}};
  if (last.cached_tokens)
    result.details.emplace_back("computed_tokens", std::ssize(conversation) - *last.cached_tokens);
  return result;
}

Result serve(const Measure& measure, const Bench& settings, const Client& client, Prompts& prompts) {
  // One real prompt among short ones that end one by one meets every batch size, at a fraction of a round's cost.
  const int clients = std::min(settings.concurrency, settings.requests);
  auto drawn = draw(prompts, clients, std::min(settings.prompt_tokens, 16));
  drawn.back() = prompts.next(settings.prompt_tokens);
  run_jobs(clients, clients, [&](int i) { return client.complete(drawn[i], std::min(2 + i, settings.output_tokens)); });

  drawn = draw(prompts, settings.requests, settings.prompt_tokens);
  const Clock::time_point start = Clock::now();
  const std::vector<Timeline> timelines =
      run_jobs(settings.requests, clients, [&](int i) { return client.complete(drawn[i], settings.output_tokens); });
  const double seconds = seconds_between(start, Clock::now());

  std::vector<double> waits, gaps;
  for (const Timeline& timeline : timelines) {
    waits.push_back(1e3 * timeline.seconds_to_first_token());
    for (size_t i = 1; i < timeline.arrivals.size(); ++i) {
      gaps.push_back(1e3 * seconds_between(timeline.arrivals[i - 1].time, timeline.arrivals[i].time));
    }
  }
  return {measure.name,
          static_cast<double>(settings.requests) * settings.output_tokens / seconds,
          "tokens/s",
          {{"median_first_token_ms", quantile(waits, 0.5)},
           {"median_gap_ms", quantile(gaps, 0.5)},
           {"longest_gap_ms", quantile(gaps, 1)}}};
}

}  // namespace

Result take_measure(const Measure& measure, const Bench& settings, const Client& client, Prompts& prompts) {
  if (measure.kind == Measure::Kind::decode) return decode(measure, settings, client, prompts);
  if (measure.kind == Measure::Kind::prefill) return prefill(measure, settings, client, prompts);
  if (measure.kind == Measure::Kind::agent) return agent(measure, settings, client, prompts);
  return serve(measure, settings, client, prompts);
}

}  // namespace sluice::cli::bench
