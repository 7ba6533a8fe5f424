#include "cli/bench/client.h"

#include <cstdlib>
#include <sstream>
#include <utility>

#include "base/json.h"

namespace sluice::cli::bench {
namespace {

std::string get(const Endpoint& endpoint, std::string_view path) {
  std::string body;
  exchange(endpoint, path, {}, [&](std::string_view piece) {
    body += piece;
    return true;
  });
  return body;
}

std::string first_model(const Endpoint& endpoint) {
  const Json list = parse_json(get(endpoint, "/v1/models"), "the server's list of models");
  const Json::json_pointer id("/data/0/id");
  if (!list.contains(id) || !list[id].is_string()) fail("the server lists no model: name one after `sluice bench`");
  return list[id];
}

// Returns the tokens so far, after one more event. A server that gives neither usage nor ids is taken to send a token
// an event, until its usage says otherwise.
int read_event(const Json& event, int before, Timeline& timeline) {
  if (event.contains("error")) fail("the server reported {}", to_text(event["error"]));
  static const Json::json_pointer kUsage("/usage/completion_tokens"),
      kCached("/usage/prompt_tokens_details/cached_tokens"), kIds("/choices/0/token_ids"), kText("/choices/0/text");
  const auto has_count = [&](const Json::json_pointer& at) {
    return event.contains(at) && event[at].is_number_integer();
  };
  const bool has_ids = event.contains(kIds) && event[kIds].is_array();
  if (has_ids) timeline.reply.insert(timeline.reply.end(), event[kIds].begin(), event[kIds].end());
  if (has_count(kCached)) timeline.cached_tokens = event[kCached].get<int>();
  if (has_count(kUsage)) return event[kUsage];
  if (has_ids) return before + static_cast<int>(event[kIds].size());
  return event.contains(kText) ? before + 1 : before;
}

}  // namespace

Client::Client(Endpoint endpoint, std::string model, const SamplingFlags& sampling)
    : endpoint_(std::move(endpoint)),
      model_(model.empty() ? first_model(endpoint_) : std::move(model)),
      sampling_(sampling.over({.temperature = 0})) {}

Timeline Client::complete(const std::vector<Token>& prompt, int tokens,
                          const std::function<bool(const Timeline&)>& keep_going) const {
  // Every sampling field is given, so that the model's own defaults play no part.
  Json body({{"model", model_},
             {"prompt", prompt},
             {"max_tokens", tokens},
             {"ignore_eos", true},
             {"stream", true},
             {"stream_options", {{"include_usage", true}, {"continuous_usage_stats", true}}},
             {"return_token_ids", token_ids_},
             {"temperature", sampling_.temperature},
             {"top_k", sampling_.top_k},
             {"top_p", sampling_.top_p},
             {"min_p", sampling_.min_p},
             {"presence_penalty", sampling_.presence_penalty},
             {"repetition_penalty", sampling_.repetition_penalty}});
  if (!schema_.empty()) body["structured_outputs"]["json"] = parse_json(schema_, "the schema");
  const std::string text = to_text(body);
  Timeline timeline{.sent = Clock::now()};
  std::string unread;
  bool wanted = true;
  int events = 0;
  exchange(endpoint_, "/v1/completions", text, [&](std::string_view piece) {
    const Clock::time_point now = Clock::now();
    int count = timeline.tokens();
    unread += piece;
    for (size_t end = unread.find('\n'); end != std::string::npos; end = unread.find('\n')) {
      const std::string_view line(unread.data(), end);
      if (const size_t brace = line.find('{'); line.starts_with("data:") && brace != std::string_view::npos) {
        const int after = read_event(parse_json(line.substr(brace), "an event from the server"), count, timeline);
        events += after > std::exchange(count, after) ? 1 : 0;
      }
      unread.erase(0, end + 1);
    }
    if (count > timeline.tokens()) {
      timeline.arrivals.push_back({now, count, events});
      wanted = !keep_going || keep_going(timeline);
    }
    return wanted;
  });
  if (wanted && timeline.tokens() < tokens) {
    fail("the server streamed {} of {} tokens: it must honour ignore_eos, and hold a context of {} tokens",
         timeline.tokens(), tokens, prompt.size() + tokens);
  }
  return timeline;
}

Client Client::with_schema(std::string schema) const {
  Client client = *this;
  client.schema_ = std::move(schema);
  return client;
}

Client Client::with_token_ids() const {
  Client client = *this;
  client.token_ids_ = true;
  return client;
}

double Client::metric(std::string_view name) const {
  std::istringstream lines(get(endpoint_, "/metrics"));
  for (std::string line; std::getline(lines, line);) {
    if (line.substr(0, line.find_first_of("{ ")) == name) return std::strtod(&line[line.rfind(' ') + 1], nullptr);
  }
  fail("the server's /metrics lacks {}", name);
}

}  // namespace sluice::cli::bench
