#pragma once

#include <cstdint>
#include <functional>
#include <memory>
#include <optional>
#include <string>
#include <vector>

#include "engine/constraint.h"
#include "image/picture.h"
#include "runtime/step.h"

namespace sluice {

using RequestId = uint64_t;

// Stands in a prompt for as many tokens as it has.
struct PlacedImage {
  int position = 0;
  std::shared_ptr<const image::Picture> picture;

  int end() const { return position + picture->tokens(); }
};

// Which vectors of a prompt's rows are wanted.
enum class Pooled { first, mean, last, each };

// One sequence to generate or to pool, in tokens alone.
struct Request {
  std::vector<Token> prompt;
  SamplingParams sampling;
  std::vector<LogitBias> biases;
  std::vector<Token> stop_tokens;  // the model's end tokens too, unless they are to be ignored
  int max_tokens = 16;             // cut to what fits the context; 0 only scores the prompt
  int min_tokens = 0;              // stop tokens are banned until there are this many
  int top_logprobs = kNoLogprobs;
  int prompt_top_logprobs = kNoLogprobs;
  int priority = 0;        // lower goes first
  std::string cache_salt;  // only requests with the same salt share prefixes
  int fork_position = 0;   // where another prompt is known to part from this one, such as the next turn of a chat
  std::shared_ptr<const Constraint> constraint;  // before any output; the engine works on a clone
  std::vector<PlacedImage> images;               // in order
  std::optional<Pooled> pooled;                  // in place of a reply, and only of a model that pools
  std::vector<uint8_t> types;                    // of each token of the prompt, or none
};

// Checks a request against a model, and throws BadRequest naming the field at fault. In the result `max_tokens` fits
// the context, `stop_tokens` is sorted, and `biases` holds the bans that `min_tokens` stands for.
Request normalise(Request request, int vocab_size, int context);

enum class FinishReason { stop, length, cancelled, error };

// What a request has gained since its last Update.
struct Update {
  std::vector<ScoredToken> prompt_scores;  // of prompt[1..], whole, in the first update
  std::vector<ScoredToken> tokens;         // a stop token is included
  std::optional<FinishReason> finish;      // set in the last update, which every request gets
  std::string error;
  std::vector<float> vectors;  // of a pooled request, in its only update

  // These are the same in every update.
  int cached_tokens = 0;       // of the prompt, which were not computed
  double queue_seconds = 0;    // from its arrival to its first step
  double prefill_seconds = 0;  // from then to its first update
};

// Runs on the engine's thread, so it must only hand the update on, and must not throw.
using Listener = std::function<void(Update)>;

}  // namespace sluice
