#include "server/metrics.h"

#include <algorithm>

#include "base/format.h"

namespace sluice::server {
namespace {

constexpr double kLeastSeconds = 0.001;
constexpr double kMostSeconds = 5000;
constexpr double kMostTokens = 1e6;

std::string label_value(std::string_view text) {
  std::string escaped;
  for (const char c : text) {
    if (c == '"' || c == '\\' || c == '\n') escaped += '\\';
    escaped += c == '\n' ? 'n' : c;
  }
  return escaped;
}

double seconds(Metrics::Clock::duration duration) { return std::chrono::duration<double>(duration).count(); }

}  // namespace

Metrics::Histogram::Histogram(double least, double most) {
  for (double decade = 1; least * decade <= most; decade *= 10) {
    for (const double step : {1, 2, 5}) bounds_.push_back(least * step * decade);
  }
  counts_.resize(bounds_.size() + 1);
}

void Metrics::Histogram::observe(double value) {
  ++counts_[std::ranges::lower_bound(bounds_, value) - bounds_.begin()];
  sum_ += value;
}

std::string Metrics::Histogram::samples(std::string_view name, std::string_view labels) const {
  std::string text;
  int64_t count = 0;
  for (size_t i = 0; i < counts_.size(); ++i) {
    count += counts_[i];
    const std::string bound = i < bounds_.size() ? sluice::format("{:g}", bounds_[i]) : "+Inf";
    text += sluice::format("vllm:{}_bucket{{{},le=\"{}\"}} {}\n", name, labels, bound, count);
  }
  return text + sluice::format("vllm:{0}_sum{{{1}}} {2}\nvllm:{0}_count{{{1}}} {3}\n", name, labels, sum_, count);
}

Metrics::Metrics(const Engine& engine, std::string_view model)
    : engine_(engine),
      labels_(sluice::format(R"(engine="0",model_name="{}")", label_value(model))),
      first_token_(kLeastSeconds, kMostSeconds),
      inter_token_(kLeastSeconds, kMostSeconds),
      per_token_(kLeastSeconds, kMostSeconds),
      decode_(kLeastSeconds, kMostSeconds),
      end_to_end_(kLeastSeconds, kMostSeconds),
      prompt_tokens_(1, kMostTokens),
      generation_tokens_(1, kMostTokens),
      n_(1, 100) {}

std::string Metrics::text() const {
  const EngineStats stats = engine_.stats();
  const int pages = engine_.capacity().pages;
  std::string text;
  const auto declare = [&](std::string_view name, std::string_view type, std::string_view help) {
    text += sluice::format("# HELP vllm:{0} {2}\n# TYPE vllm:{0} {1}\n", name, type, help);
  };
  const auto scalar = [&](std::string_view name, auto value, std::string_view help, std::string_view more_labels = "") {
    declare(name, name.ends_with("_total") ? "counter" : "gauge", help);
    text += sluice::format("vllm:{}{{{}{}}} {}\n", name, labels_, more_labels, value);
  };
  const auto histogram = [&](std::string_view name, const Histogram& values, std::string_view help) {
    declare(name, "histogram", help);
    text += values.samples(name, labels_);
  };

  scalar("num_requests_running", stats.running, "Requests that hold a slot.");
  scalar("num_requests_waiting", stats.waiting, "Requests that wait for a slot or for memory.");
  scalar("kv_cache_usage_perc", stats.used_pages / std::max<double>(pages, 1), "Share of the KV cache in use, 0 to 1.");
  scalar("cache_config_info", 1, "The KV cache's pages.",
         sluice::format(R"(,block_size="{}",num_gpu_blocks="{}")", kPageTokens, pages));
  scalar("prefix_cache_queries_total", stats.cache_queries, "Prompt tokens looked up in the prefix cache.");
  scalar("prefix_cache_hits_total", stats.cache_hits, "Prompt tokens found in the prefix cache.");
  scalar("prefix_cache_pages", stats.cached_pages, "KV pages that only the prefix cache holds.");
  scalar("prefix_cache_snapshots", stats.snapshots, "Recurrent states that the prefix cache holds.");
  scalar("prompt_tokens_total", stats.prompt_tokens, "Prompt tokens read.");
  scalar("generation_tokens_total", stats.generated_tokens, "Tokens generated.");
  scalar("num_preemptions_total", stats.preemptions, "Times that a request gave up its memory.");

  const std::lock_guard lock(mutex_);
  declare("request_success_total", "counter", "Requests that have ended.");
  for (const auto& [reason, count] : finished_) {
    text += sluice::format("vllm:request_success_total{{{},finished_reason=\"{}\"}} {}\n", labels_, reason, count);
  }
  histogram("time_to_first_token_seconds", first_token_, "From arrival to the first token.");
  histogram("inter_token_latency_seconds", inter_token_, "Between a request's outputs.");
  histogram("request_time_per_output_token_seconds", per_token_, "A request's mean time for a token after its first.");
  histogram("request_decode_time_seconds", decode_, "From the first token to the last.");
  histogram("e2e_request_latency_seconds", end_to_end_, "From arrival to the last token.");
  histogram("request_prompt_tokens", prompt_tokens_, "Tokens in a prompt.");
  histogram("request_generation_tokens", generation_tokens_, "Tokens in a reply.");
  histogram("request_params_n", n_, "The n of a request.");
  return text;
}

Metrics::Observer::Observer(Metrics& metrics, const chat::Generation& generation, Clock::time_point arrival)
    : metrics_(metrics), generation_(generation), arrival_(arrival), choices_(generation.choices()) {
  metrics_.in_flight_ += generation.choices();
  const std::lock_guard lock(metrics_.mutex_);
  metrics_.n_.observe(generation.options().n);
}

Metrics::Observer::~Observer() {
  metrics_.in_flight_ -= generation_.choices();
  const std::lock_guard lock(metrics_.mutex_);
  metrics_.finished_["abort"] += std::ranges::count(choices_, false, &Choice::finished);
}

void Metrics::Observer::observe(const chat::Event& event) {
  const Clock::time_point now = Clock::now();
  Choice& choice = choices_[event.choice];
  const std::lock_guard lock(metrics_.mutex_);
  if (choice.tokens == 0) {
    choice.first = now;
    metrics_.first_token_.observe(seconds(now - arrival_));
  } else {
    metrics_.inter_token_.observe(seconds(now - choice.last));
  }
  choice.last = now;
  choice.tokens += static_cast<int>(event.tokens.size());
  if (!event.finish) return;

  choice.finished = true;
  ++metrics_.finished_[event.finish->reason == chat::Finish::Reason::length ? "length" : "stop"];
  const double decoding = seconds(now - choice.first);
  if (choice.tokens > 1) metrics_.per_token_.observe(decoding / (choice.tokens - 1));
  metrics_.decode_.observe(decoding);
  metrics_.end_to_end_.observe(seconds(now - arrival_));
  metrics_.prompt_tokens_.observe(static_cast<double>(generation_.prompt_of(event.choice).size()));
  metrics_.generation_tokens_.observe(choice.tokens);
}

}  // namespace sluice::server
