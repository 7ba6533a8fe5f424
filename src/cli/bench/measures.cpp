#include "cli/bench/measures.h"

#include <algorithm>
#include <atomic>
#include <future>
#include <mutex>
#include <numeric>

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
// closes it when it has had enough steps; then all hang up, so no time is spent on tokens that do not count. A step is
// one of the stream's tokens or events, as `steps_of` says.
class DecodeWindow {
 public:
  DecodeWindow(int streams, int steps, int Timeline::Arrival::*steps_of)
      : streams_(streams), steps_(steps), steps_of_(steps_of) {}

  // Returns whether the stream should go on.
  bool observe(int stream, const Timeline& timeline) {
    const std::lock_guard lock(mutex_);
    if (timeline.arrivals.size() == 1 && ++started_ == streams_) last_stream_ = stream;
    if (stream == last_stream_) {
      const Timeline::Arrival& latest = timeline.arrivals.back();
      if (!opened_ && latest.*steps_of_ > kWarmUpSteps) opened_ = latest;
      if (opened_ && latest.*steps_of_ >= *opened_.*steps_of_ + steps_) closed_ = latest;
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
    return seconds_between(first.time, last.time) / (last.*steps_of_ - first.*steps_of_);
  }

  double tokens_per_event() const {
    const Timeline::Arrival first = opened_.value(), last = closed_.value();
    return static_cast<double>(last.tokens - first.tokens) / (last.events - first.events);
  }

 private:
  std::mutex mutex_;
  int streams_, steps_;
  int Timeline::Arrival::*steps_of_;
  int started_ = 0;
  int last_stream_ = -1;
  std::optional<Timeline::Arrival> opened_, closed_;
};

Result decode(const Measure& measure, const Bench& settings, const Client& client, Prompts& prompts) {
  // The first stream decodes a token for each chunk of the others' prompts, and chunks are rarely below 256 tokens.
  // The rest is for a client thread that starts or wakes late.
  const int64_t head_start = int64_t{measure.size - 1} * ceil_div(settings.prompt_tokens, 256) + 256;
  const auto tokens = static_cast<int>((head_start + kWarmUpSteps + settings.steps) * (1 + measure.drafts));
  const auto drawn = draw(prompts, measure.size, settings.prompt_tokens);
  DecodeWindow window(measure.size, settings.steps,
                      measure.drafts > 0 ? &Timeline::Arrival::events : &Timeline::Arrival::tokens);
  const std::vector<Timeline> timelines = run_jobs(measure.size, measure.size, [&](int i) {
    Timeline timeline =
        client.complete(drawn[i], tokens, [&](const Timeline& so_far) { return window.observe(i, so_far); });
    window.leave();
    return timeline;
  });
  const double seconds = window.seconds_per_step();
  Result result{measure.name, 1e3 * seconds, "ms/step"};
  // Random prompts say nothing of how many drafts real text would accept.
  if (measure.drafts == 0) result.details.emplace_back("tokens_per_second", measure.size / seconds);
  if (window.tokens_per_event() > 1) result.details.emplace_back("tokens_per_step", window.tokens_per_event());
  if (measure.size == 1) result.details.emplace_back("first_token_ms", 1e3 * timelines[0].seconds_to_first_token());
  return result;
}

// No reply gets to the end of so long a list.
Result json(const Measure& measure, const Bench& settings, const Client& client, Prompts& prompts) {
  const Client constrained = client.with_schema(R"({"type": "array", "minItems": 200, "items": {"type": "object",
      "properties": {"name": {"type": "string"}, "count": {"type": "integer"}}, "required": ["name", "count"]}})");
  constrained.complete(prompts.next(8), 1);  // compiles the schema
  const double free_text = decode(measure, settings, client, prompts).value;
  Result result = decode(measure, settings, constrained, prompts);
  result.details.emplace_back("percent_slower_than_free_text", 100 * (result.value / free_text - 1));
  return result;
}

Result prefill(const Measure& measure, const Bench& settings, const Client& client, Prompts& prompts) {
  constexpr int kLongestWarmUp = 16384;
  client.complete(prompts.next(std::min(measure.size, kLongestWarmUp)), 1);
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
    last = client.with_token_ids().complete(conversation, kReplyTokens);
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

// The milliseconds between a stream's arrivals, for those that overlap the time from `start` to `end`.
std::vector<double> gaps_of(const std::vector<Timeline>& timelines, Clock::time_point start, Clock::time_point end) {
  std::vector<double> gaps;
  for (const Timeline& timeline : timelines) {
    for (size_t i = 1; i < timeline.arrivals.size(); ++i) {
      const Clock::time_point from = timeline.arrivals[i - 1].time, to = timeline.arrivals[i].time;
      if (to > start && from < end) gaps.push_back(1e3 * seconds_between(from, to));
    }
  }
  return gaps;
}

// Some streams decode while one long prompt is read, and short requests come one after the other.
Result stall(const Measure& measure, const Bench& settings, const Client& client, Prompts& prompts) {
  constexpr int kStreams = 4, kShortPrompt = 32, kSmallestChunk = 32;
  const int tokens = measure.size / kSmallestChunk + 256;
  client.complete(prompts.next(settings.prompt_tokens), 2);
  const auto drawn = draw(prompts, kStreams, settings.prompt_tokens);
  const std::vector<Token> book = prompts.next(measure.size);

  std::atomic<int> started = 0;
  std::atomic<bool> over = false;
  auto streams = std::async(std::launch::async, [&] {
    return run_jobs(kStreams, kStreams, [&](int i) {
      return client.complete(drawn[i], tokens, [&](const Timeline& so_far) {
        started += so_far.arrivals.size() == 1 ? 1 : 0;
        return !over;
      });
    });
  });
  const auto is_ready = [](auto& future, int ms) {
    return future.wait_for(std::chrono::milliseconds(ms)) == std::future_status::ready;
  };
  while (started < kStreams && !is_ready(streams, 1)) continue;

  auto reading = std::async(std::launch::async, [&] { return client.complete(book, 1); });
  std::vector<double> waits;
  while (!is_ready(reading, 200)) {
    waits.push_back(1e3 * client.complete(prompts.next(kShortPrompt), 1).seconds_to_first_token());
  }
  over = true;
  const Timeline read = reading.get();
  const std::vector<double> gaps = gaps_of(streams.get(), read.sent, read.arrivals.front().time);
  Result result{measure.name,
                quantile(gaps, 1),
                "ms",
                {{"median_gap_ms", quantile(gaps, 0.5)}, {"prompt_ms", 1e3 * read.seconds_to_first_token()}}};
  if (!waits.empty()) result.details.emplace_back("slowest_short_request_ms", quantile(waits, 1));
  return result;
}

// One real prompt among short ones that end one by one meets every batch size, at a fraction of a round's cost.
void warm_up_for(int clients, const Bench& settings, const Client& client, Prompts& prompts) {
  auto drawn = draw(prompts, clients, std::min(settings.prompt_tokens, 16));
  drawn.back() = prompts.next(settings.prompt_tokens);
  run_jobs(clients, clients, [&](int i) { return client.complete(drawn[i], std::min(2 + i, settings.output_tokens)); });
}

// With a number of clients of its own, each sends two requests.
Result serve(const Measure& measure, const Bench& settings, const Client& client, Prompts& prompts) {
  const int requests = measure.size > 0 ? 2 * measure.size : settings.requests;
  const int clients = measure.size > 0 ? measure.size : std::min(settings.concurrency, requests);
  warm_up_for(clients, settings, client, prompts);

  const auto drawn = draw(prompts, requests, settings.prompt_tokens);
  const auto busy_seconds = [&] {
    return measure.kind == Measure::Kind::busy ? client.metric("vllm:engine_busy_seconds_total") : 0;
  };
  const double busy_before = busy_seconds();
  const Clock::time_point start = Clock::now();
  const std::vector<Timeline> timelines =
      run_jobs(requests, clients, [&](int i) { return client.complete(drawn[i], settings.output_tokens); });
  const Clock::time_point end = Clock::now();
  const double seconds = seconds_between(start, end);
  const double speed = static_cast<double>(requests) * settings.output_tokens / seconds;
  if (measure.kind == Measure::Kind::busy) {
    return {measure.name, 100 * (busy_seconds() - busy_before) / seconds, "%", {{"tokens_per_second", speed}}};
  }

  std::vector<double> waits(timelines.size());
  std::ranges::transform(timelines, waits.begin(), &Timeline::seconds_to_first_token);
  const std::vector<double> gaps = gaps_of(timelines, start, end);
  const double all_gaps = std::accumulate(gaps.begin(), gaps.end(), 0.0);
  return {measure.name,
          speed,
          "tokens/s",
          {{"median_first_token_ms", 1e3 * quantile(waits, 0.5)},
           {"mean_token_ms", all_gaps / requests / std::max(1, settings.output_tokens - 1)},
           {"median_gap_ms", quantile(gaps, 0.5)},
           {"longest_gap_ms", quantile(gaps, 1)}}};
}

}  // namespace

Result take_measure(const Measure& measure, const Bench& settings, const Client& client, Prompts& prompts) {
  if (measure.kind == Measure::Kind::decode) return decode(measure, settings, client, prompts);
  if (measure.kind == Measure::Kind::json) return json(measure, settings, client, prompts);
  if (measure.kind == Measure::Kind::prefill) return prefill(measure, settings, client, prompts);
  if (measure.kind == Measure::Kind::agent) return agent(measure, settings, client, prompts);
  if (measure.kind == Measure::Kind::stall) return stall(measure, settings, client, prompts);
  return serve(measure, settings, client, prompts);
}

}  // namespace sluice::cli::bench
