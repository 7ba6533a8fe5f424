#include "engine/request.h"

#include <algorithm>
#include <cmath>
#include <limits>
#include <set>

#include "base/error.h"

namespace sluice {
namespace {

constexpr float kBan = -std::numeric_limits<float>::infinity();
constexpr size_t kMaxSaltBytes = 1024;

// NaN fails every comparison, and so every range.
void check_range(const char* field, double value, double low, double high) {
  if (!(value >= low && value <= high))
    reject(field, "{} must be between {} and {}, not {:g}", field, low, high, value);
}

void check_sampling(const SamplingParams& sampling) {
  if (!(sampling.temperature >= 0 && std::isfinite(sampling.temperature))) {
    reject("temperature", "temperature must be 0 or more, not {}", sampling.temperature);
  }
  if (!(sampling.repetition_penalty > 0 && std::isfinite(sampling.repetition_penalty))) {
    reject("repetition_penalty", "repetition_penalty must be above 0, not {}", sampling.repetition_penalty);
  }
  if (!(sampling.top_p > 0 && sampling.top_p <= 1)) {
    reject("top_p", "top_p must be above 0 and at most 1, not {}", sampling.top_p);
  }
  if (sampling.top_k < 0) reject("top_k", "top_k must be 0 (off) or more, not {}", sampling.top_k);
  check_range("min_p", sampling.min_p, 0, 1);
  check_range("frequency_penalty", sampling.frequency_penalty, -2, 2);
  check_range("presence_penalty", sampling.presence_penalty, -2, 2);
}

void check_token(const char* field, Token token, int vocab_size) {
  if (token < 0 || token >= vocab_size) {
    reject(field, "{} holds the token id {}, but the model's ids go from 0 to {}", field, token, vocab_size - 1);
  }
}

void check_biases(const std::vector<LogitBias>& biases, int vocab_size) {
  if (biases.size() > kMaxLogitBiases) {
    reject("logit_bias", "logit_bias, with the stop tokens that min_tokens bans, has {} entries; the limit is {}",
           biases.size(), kMaxLogitBiases);
  }
  std::set<Token> banned;
  for (const LogitBias& entry : biases) {
    check_token("logit_bias", entry.token, vocab_size);
    if (entry.bias == kBan) {
      banned.insert(entry.token);
    } else if (!std::isfinite(entry.bias)) {
      reject("logit_bias", "the bias of token {} must be finite, not {}", entry.token, entry.bias);
    }
  }
  if (std::ssize(banned) == vocab_size) reject("logit_bias", "the request bans every token");
}

void check_layout(const Request& request) {
  if (!request.types.empty() && request.types.size() != request.prompt.size()) {
    reject("prompt", "token types are for every token or none");
  }
  int end = 0;
  for (const PlacedImage& image : request.images) {
    if (image.position < end || image.end() > std::ssize(request.prompt)) {
      reject("prompt", "images must be in order, and lie within the prompt");
    }
    end = image.end();
  }
}

}  // namespace

Request normalise(Request request, int vocab_size, int context) {
  if (request.prompt.empty()) reject("prompt", "the prompt must hold at least one token");
  if (request.pooled) request.max_tokens = 0;
  if (request.max_tokens < 0) reject("max_tokens", "max_tokens must be 0 or more, not {}", request.max_tokens);
  if (std::ssize(request.prompt) + std::min(request.max_tokens, 1) > context) {
    reject("prompt",
           "This model's maximum context length is {} tokens. However, the prompt has {} input tokens, which leaves "
           "no room for a reply. Please shorten it.",
           context, request.prompt.size());
  }
  for (const Token token : request.prompt) check_token("prompt", token, vocab_size);
  check_layout(request);
  if (request.cache_salt.size() > kMaxSaltBytes) {
    reject("cache_salt", "cache_salt may have {} bytes, not {}", kMaxSaltBytes, request.cache_salt.size());
  }
  check_sampling(request.sampling);
  check_range("min_tokens", request.min_tokens, 0, request.max_tokens);
  if (request.top_logprobs != kNoLogprobs) check_range("top_logprobs", request.top_logprobs, 0, kMaxTopLogprobs);
  if (request.prompt_top_logprobs != kNoLogprobs) {
    check_range("prompt_logprobs", request.prompt_top_logprobs, 0, kMaxTopLogprobs);
  }

  const int prompt_size = static_cast<int>(request.prompt.size());
  request.max_tokens = std::min(request.max_tokens, context - prompt_size);
  request.min_tokens = std::min(request.min_tokens, request.max_tokens);
  if (request.sampling.top_k >= vocab_size) request.sampling.top_k = 0;

  // A stop token outside the vocabulary is never sampled, so dropping it changes nothing.
  std::vector<Token>& stops = request.stop_tokens;
  std::erase_if(stops, [&](Token token) { return token < 0 || token >= vocab_size; });
  std::ranges::sort(stops);
  stops.erase(std::unique(stops.begin(), stops.end()), stops.end());
  if (request.min_tokens > 0) {
    for (const Token token : stops) request.biases.push_back({token, kBan, prompt_size + request.min_tokens});
  }
  check_biases(request.biases, vocab_size);
  return request;
}

}  // namespace sluice
