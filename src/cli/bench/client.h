#pragma once

#include <functional>
#include <optional>
#include <string>
#include <vector>

#include "cli/bench/http.h"
#include "cli/bench/workload.h"
#include "cli/commands.h"

namespace sluice::cli::bench {

// When a request was sent, and when its tokens came.
struct Timeline {
  struct Arrival {
    Clock::time_point time;
    int tokens = 0;  // so far
    int events = 0;  // that brought them
  };

  Clock::time_point sent;
  std::vector<Arrival> arrivals;
  std::vector<Token> reply;  // these two only if the server tells them
  std::optional<int> cached_tokens;

  int tokens() const { return arrivals.empty() ? 0 : arrivals.back().tokens; }
  double seconds_to_first_token() const { return seconds_between(sent, arrivals.front().time); }
};

// Streams completions from an OpenAI-style server. Safe to share between threads.
class Client {
 public:
  // An empty `model` is the first that the server lists.
  Client(Endpoint endpoint, std::string model, const SamplingFlags& sampling);

  // Asks for exactly `tokens` tokens, and throws Error if fewer come. `keep_going` is asked after each arrival.
  Timeline complete(const std::vector<Token>& prompt, int tokens,
                    const std::function<bool(const Timeline&)>& keep_going = {}) const;

  // One whose replies must match a JSON schema.
  Client with_schema(std::string schema) const;

  // One that fills Timeline::reply. The server then sends the prompt's ids too, with the first token, and reading those
  // of a long prompt makes the next tokens seem to come in a burst.
  Client with_token_ids() const;

  // The value of a series at /metrics.
  double metric(std::string_view name) const;

 private:
  Endpoint endpoint_;
  std::string model_;
  SamplingParams sampling_;
  std::string schema_;
  bool token_ids_ = false;
};

}  // namespace sluice::cli::bench
