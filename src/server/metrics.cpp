#include "server/metrics.h"

#include <algorithm>
#include <array>
#include <utility>

#include "base/format.h"

namespace sluice::server {
namespace {

struct Described {
  std::string_view name, help;
};

constexpr auto kHistograms = std::to_array<Described>({
    {"time_to_first_token_seconds", "From arrival to the first token."},
    {"inter_token_latency_seconds", "Between a request's outputs."},
    {"request_time_per_output_token_seconds", "A request's mean time for a token after its first."},
    {"request_queue_time_seconds", "From arrival in the engine to the first step."},
    {"request_prefill_time_seconds", "From the first step to the first token."},
    {"request_decode_time_seconds", "From the first token to the last."},
    {"request_inference_time_seconds", "From the first step to the last token."},
    {"e2e_request_latency_seconds", "From arrival to the last token."},
    {"request_prompt_tokens", "Tokens in a prompt."},
    {"request_prefill_kv_computed_tokens", "Those of them that were not cached."},
    {"request_generation_tokens", "Tokens in a reply."},
    {"request_max_num_generation_tokens", "Tokens in the longest of a request's choices."},
    {"request_params_max_tokens", "The max_tokens of a request."},
    {"request_params_n", "The n of a request."},
});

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

// In the order of kHistograms.
enum class Metrics::Measure {
  first_token,
  inter_token,
  per_token,
  queue,
  prefill,
  decode,
  inference,
  end_to_end,
  prompt,
  computed_prompt,
  reply,
  longest_reply,
  max_tokens,
  n,
};

Metrics::Histogram::Histogram(std::vector<double> bounds, std::vector<int64_t> counts, double sum)
    : bounds_(std::move(bounds)), counts_(std::move(counts)), sum_(sum) {}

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
    const std::string bound = i < bounds_.size() ? sluice::format("{:.9g}", bounds_[i]) : "+Inf";
    text += sluice::format("vllm:{}_bucket{{{},le=\"{}\"}} {}\n", name, labels, bound, count);
  }
  return text + sluice::format("vllm:{0}_sum{{{1}}} {2}\nvllm:{0}_count{{{1}}} {3}\n", name, labels, sum_, count);
}

Metrics::Metrics(const Engine& engine, std::string_view model)
    : engine_(engine), labels_(sluice::format(R"(engine="0",model_name="{}")", label_value(model))) {
  for (const Described& histogram : kHistograms) {
    histograms_.push_back(histogram.name.ends_with("_seconds") ? Histogram(0.001, 5000) : Histogram(1, 1e6));
  }
}

void Metrics::record(Measure measure, double value) { histograms_[static_cast<size_t>(measure)].observe(value); }

std::string Metrics::text() const {
  const EngineStats stats = engine_.stats();
  const int pages = engine_.capacity().pages * engine_.replicas();
  const double usage =
      std::max(stats.used_pages / std::max<double>(pages, 1),
               stats.claimed_window_pages / std::max<double>(engine_.capacity().window_pages * engine_.replicas(), 1));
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
  scalar("kv_cache_usage_perc", usage, "Share of the KV cache in use, 0 to 1.");
  scalar("gpu_cache_usage_perc", usage, "The same, under its older name.");
  scalar("cache_config_info", 1, "The KV cache's pages.",
         sluice::format(R"(,block_size="{}",num_gpu_blocks="{}")", kPageTokens, pages));
  scalar("prefix_cache_queries_total", stats.cache_queries, "Prompt tokens looked up in the prefix cache.");
  scalar("prefix_cache_hits_total", stats.cache_hits, "Prompt tokens found in the prefix cache.");
  scalar("prefix_cache_pages", stats.cached_pages, "KV pages that only the prefix cache holds.");
  scalar("prefix_cache_snapshots", stats.snapshots, "Recurrent states that the prefix cache holds.");
  scalar("prefix_cache_host_bytes", stats.spilled_bytes, "Host memory that the prefix cache holds.");
  scalar("prompt_tokens_total", stats.prompt_tokens, "Prompt tokens read.");
  scalar("generation_tokens_total", stats.generated_tokens, "Tokens generated.");
  scalar("encoded_images_total", stats.encoded_images, "Images that the vision tower has read.");
  scalar("num_preemptions_total", stats.preemptions, "Times that a request gave up its memory.");
  scalar("engine_busy_seconds_total", stats.busy_seconds, "Time for which the device has had a step to run.");
  scalar("spec_decode_num_drafts_total", stats.verifications, "Times that a request has brought drafts to a step.");
  scalar("spec_decode_num_draft_tokens_total", stats.draft_tokens, "Tokens drafted.");
  scalar("spec_decode_num_accepted_tokens_total", stats.accepted_tokens, "Those of them that were accepted.");
  constexpr std::string_view kByPosition = "spec_decode_num_accepted_tokens_per_pos_total";
  declare(kByPosition, "counter", "The same by place in the draft.");
  for (size_t i = 0; i < stats.accepted_by_position.size(); ++i) {
    text +=
        sluice::format("vllm:{}{{{},position=\"{}\"}} {}\n", kByPosition, labels_, i, stats.accepted_by_position[i]);
  }
  std::vector<double> rows{1};
  while (rows.size() + 1 < stats.steps_by_rows.size()) rows.push_back(2 * rows.back());
  histogram("iteration_tokens_total",
            {rows, {stats.steps_by_rows.begin(), stats.steps_by_rows.end()}, static_cast<double>(stats.step_rows)},
            "Tokens in a step.");

  const std::lock_guard lock(mutex_);
  declare("request_success_total", "counter", "Requests that have ended.");
  for (const auto& [reason, count] : finished_) {
    text += sluice::format("vllm:request_success_total{{{},finished_reason=\"{}\"}} {}\n", labels_, reason, count);
  }
  for (size_t i = 0; i < kHistograms.size(); ++i) histogram(kHistograms[i].name, histograms_[i], kHistograms[i].help);
  return text;
}

Metrics::Observer::Observer(Metrics& metrics, const chat::Generation& generation, Clock::time_point arrival)
    : metrics_(metrics),
      generation_(generation),
      arrival_(arrival),
      choices_(generation.choices()),
      queued_tokens_(generation.usage().prompt_tokens) {
  metrics_.in_flight_ += generation.choices();
  metrics_.queued_tokens_ += queued_tokens_;
}

Metrics::Observer::~Observer() {
  metrics_.in_flight_ -= generation_.choices();
  metrics_.queued_tokens_ -= queued_tokens_;
  const std::lock_guard lock(metrics_.mutex_);
  metrics_.finished_["abort"] += std::ranges::count(choices_, false, &Choice::finished);
  metrics_.record(Measure::n, generation_.options().n);
  metrics_.record(Measure::longest_reply, longest_);
}

void Metrics::Observer::observe(const chat::Event& event) {
  const Clock::time_point now = Clock::now();
  Choice& choice = choices_[event.choice];
  metrics_.queued_tokens_ -= std::exchange(queued_tokens_, 0);
  const std::lock_guard lock(metrics_.mutex_);
  metrics_.record(choice.last ? Measure::inter_token : Measure::first_token,
                  seconds(now - choice.last.value_or(arrival_)));
  choice.last = now;
  choice.tokens += static_cast<int>(event.tokens.size());
  longest_ = std::max(longest_, choice.tokens);
  if (event.finish) finish(event, seconds(now - arrival_));
}

void Metrics::Observer::finish(const chat::Event& event, double seconds) {
  Choice& choice = choices_[event.choice];
  choice.finished = true;
  constexpr std::array kReasons{"stop", "length", "stop", "repetition"};  // vLLM's engine knows nothing of calls
  ++metrics_.finished_[kReasons[static_cast<size_t>(event.finish->reason)]];

  const chat::Timing& timing = generation_.timing(event.choice);
  if (choice.tokens > 1) metrics_.record(Measure::per_token, timing.decode / (choice.tokens - 1));
  metrics_.record(Measure::queue, timing.queued);
  metrics_.record(Measure::prefill, timing.prefill);
  metrics_.record(Measure::decode, timing.decode);
  metrics_.record(Measure::inference, timing.prefill + timing.decode);
  metrics_.record(Measure::end_to_end, seconds);

  const auto prompt = static_cast<double>(generation_.prompt_of(event.choice).size());
  metrics_.record(Measure::prompt, prompt);
  metrics_.record(Measure::computed_prompt, prompt - generation_.cached_tokens(event.choice));
  metrics_.record(Measure::reply, choice.tokens);
  metrics_.record(Measure::max_tokens, generation_.max_tokens(event.choice));
}

Metrics::VectorObserver::VectorObserver(Metrics& metrics, const chat::Vectors& vectors, Clock::time_point arrival)
    : metrics_(metrics), vectors_(vectors), arrival_(arrival) {
  metrics_.in_flight_ += vectors.inputs();
  metrics_.queued_tokens_ += vectors.tokens();
}

Metrics::VectorObserver::~VectorObserver() {
  metrics_.in_flight_ -= vectors_.inputs();
  metrics_.queued_tokens_ -= vectors_.tokens();
  const std::lock_guard lock(metrics_.mutex_);
  metrics_.finished_[finished_ ? "stop" : "abort"] += vectors_.inputs();
}

void Metrics::VectorObserver::observe(const std::vector<chat::Vectors::Result>& results) {
  finished_ = true;
  const double whole = seconds(Clock::now() - arrival_);
  const std::lock_guard lock(metrics_.mutex_);
  for (const chat::Vectors::Result& result : results) {
    metrics_.record(Measure::queue, result.timing.queued);
    metrics_.record(Measure::prefill, result.timing.prefill);
    metrics_.record(Measure::inference, result.timing.prefill);
    metrics_.record(Measure::end_to_end, whole);
    metrics_.record(Measure::prompt, result.tokens);
    metrics_.record(Measure::computed_prompt, result.tokens - result.cached_tokens);
  }
}

}  // namespace sluice::server
