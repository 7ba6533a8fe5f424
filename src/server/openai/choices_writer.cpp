#include "server/openai/choices_writer.h"

#include <algorithm>
#include <array>
#include <variant>

#include "base/overloaded.h"
#include "server/request_parts.h"

namespace sluice::server {
namespace {

constexpr int kMaxN = 128;
constexpr std::string_view kEndOfStream = "data: [DONE]\n\n";

JsonText counts_json(const chat::Usage& usage) {
  return object({{"prompt_tokens", usage.prompt_tokens},
                 {"completion_tokens", usage.completion_tokens},
                 {"total_tokens", usage.prompt_tokens + usage.completion_tokens}});
}

JsonText usage_json(const chat::Usage& usage) {
  return counts_json(usage)
      .add("prompt_tokens_details", object({{"cached_tokens", usage.cached_tokens}}))
      .add("completion_tokens_details", object({{"reasoning_tokens", usage.reasoning_tokens}}));
}

const Tokenizer* naming_tokenizer(const Field& body, const chat::TextModel& text) {
  return !body["return_tokens_as_token_ids"].boolean_or(false) && text.has_tokenizer() ? &text.tokenizer() : nullptr;
}

chat::RepetitionLimit read_repetition(const Field& field) {
  constexpr int kLongestPattern = 1024;
  const int longest = field["max_pattern_size"].int_or(0, 0, kLongestPattern);
  if (longest == 0) return {};
  return {.shortest = std::max(field["min_pattern_size"].int_or(0, 0, longest), 1),
          .longest = longest,
          .count = static_cast<int>(field["min_count"].integer(2, INT32_MAX))};
}

}  // namespace

ChoicesWriter::ChoicesWriter(const Field& body, const Context& context, const Names& names)
    : streamed_(body["stream"].boolean_or(false)),
      timed_(context.replies.enable_per_request_metrics),
      final_usage_(context.replies.enable_force_include_usage ||
                   body["stream_options"]["include_usage"].boolean_or(false)),
      running_usage_(final_usage_ && body["stream_options"]["continuous_usage_stats"].boolean_or(false)),
      named_call_(body["tool_choice"].is_object() && body["tool_choice"]["function"]),
      token_ids_(body["return_token_ids"].boolean_or(false)),
      prompt_logprobs_(body["prompt_logprobs"]),
      logprobs_(naming_tokenizer(body, context.text)),
      envelope_(object({{"id", std::string(names.id_prefix) + context.request_id},
                        {"object", streamed_ ? names.chunk : names.whole},
                        {"created", unix_time()},
                        {"model", context.model}})) {}

JsonText ChoicesWriter::whole(const chat::Generation& generation, const std::vector<chat::Event>& choices) {
  JsonText all = array();
  for (const chat::Event& event : choices) all.push(choice(generation, event));
  JsonText reply = envelope_;
  reply.add("choices", all)
      .add("usage", usage_json(generation.usage()))
      .add("system_fingerprint", "sluice-" SLUICE_VERSION);
  write_opening(generation, choices.front(), reply);
  write_timing(generation, reply);
  return reply;
}

void ChoicesWriter::stream(const chat::Generation& generation, const chat::Event& event, std::string& out) {
  const bool first = progress_.empty() || !progress_[event.choice].started;
  JsonText chunk = envelope_;
  chunk.add("choices", array().push(choice(generation, event)));
  if (first) write_opening(generation, event, chunk);
  if (running_usage_) {
    chunk.add("usage", counts_json({std::ssize(generation.prompt_of(event.choice)), progress_[event.choice].tokens}));
  }
  write_event(out, chunk);
}

void ChoicesWriter::end_stream(const chat::Generation& generation, std::string& out) {
  if (final_usage_) {
    JsonText chunk = envelope_;
    write_timing(generation, chunk.add("choices", array()).add("usage", usage_json(generation.usage())));
    write_event(out, chunk);
  }
  out += kEndOfStream;
}

void ChoicesWriter::fail_stream(std::string_view reason, std::string& out) {
  write_event(out, openai_error({.message = std::string(reason)}));
  out += kEndOfStream;
}

void ChoicesWriter::write_prompt(const chat::Generation& generation, const chat::Event& event, JsonText& json) const {
  if (token_ids_) json.add("prompt_token_ids", generation.prompt_of(event.choice));
  if (prompt_logprobs_) json.add("prompt_logprobs", logprobs_.for_prompt(event.prompt_scores));
}

// Several choices have no one timing.
void ChoicesWriter::write_timing(const chat::Generation& generation, JsonText& json) const {
  if (!timed_ || generation.choices() > 1) return;
  const chat::Timing& timing = generation.timing(0);
  const auto tokens = static_cast<double>(generation.usage().completion_tokens);
  const auto ratio = [](double part, double whole) {
    return whole > 0 ? JsonText(static_cast<float>(part / whole)) : nullptr;
  };
  json.add("metrics", object({{"time_to_first_token_ms", ratio(timing.prefill, 1e-3)},
                              {"generation_time_ms", ratio(timing.decode, 1e-3)},
                              {"queue_time_ms", ratio(timing.queued, 1e-3)},
                              {"mean_itl_ms", ratio(timing.decode, 1e-3 * (tokens - 1))},
                              {"tokens_per_second", ratio(tokens, timing.prefill + timing.decode)}}));
}

JsonText ChoicesWriter::choice(const chat::Generation& generation, const chat::Event& event) {
  progress_.resize(generation.choices());
  Progress& progress = progress_[event.choice];
  JsonText json = object({{"index", event.choice}});
  write_choice(generation, event, progress, json);
  progress.started = true;
  progress.tokens += std::ssize(event.tokens);

  if (event.finish) {
    // OpenAI and vLLM say "stop" after a call that the request named.
    const std::array reasons{"stop", "length", named_call_ ? "stop" : "tool_calls", "repetition"};
    const Overloaded to_json{[](std::monostate) { return JsonText(); },
                             [](const auto& stop) { return JsonText(stop); }};
    json.add("finish_reason", reasons[static_cast<size_t>(event.finish->reason)]);
    json.add("stop_reason", std::visit(to_json, event.finish->matched));
  } else {
    json.add("finish_reason", nullptr);
  }
  if (token_ids_) {
    JsonText ids = array();
    for (const ScoredToken& scored : event.tokens) ids.push(scored.token);
    json.add("token_ids", ids);
  }
  return json;
}

chat::GenerationOptions read_choices_options(const Field& body, const Context& context) {
  chat::GenerationOptions options = read_generation_options(body, context);
  options.n = body["n"].int_or(1, 1, kMaxN);
  if (const Field best_of = body["best_of"]; best_of.int_or(options.n) != options.n) {
    best_of.reject("is not supported, unless it equals n");
  }
  options.repetition = read_repetition(body["repetition_detection"]);
  const Field scores = body["prompt_logprobs"];
  if (scores && body["stream"].is_set()) scores.reject("cannot be streamed");
  options.prompt_top_logprobs = scores.int_or(kNoLogprobs, 0, kMaxTopLogprobs);
  return options;
}

}  // namespace sluice::server
