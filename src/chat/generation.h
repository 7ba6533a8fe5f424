#pragma once

#include <cstdint>
#include <functional>
#include <memory>
#include <vector>

#include "chat/event.h"
#include "chat/generation_options.h"
#include "chat/text_model.h"
#include "engine/engine.h"

namespace sluice::chat {

constexpr int64_t kMaxChoices = 4096;  // of one Generation

struct Usage {
  int64_t prompt_tokens = 0;  // each prompt counts once, whatever `n` is
  int64_t completion_tokens = 0;
  int64_t reasoning_tokens = 0;  // those of the completion that were written inside the reasoning
  int64_t cached_tokens = 0;     // those of the prompts that their first choices did not compute
};

// Of one choice so far, in seconds.
struct Timing {
  double queued = 0;
  double prefill = 0;
  double decode = 0;  // from its first token to its latest
};

// Prompts in, events out. Choice `p * n + i` is the ith of prompt p. Use it from one thread at a time:
//
//   Generation generation(engine, text, {text.prompt(conversation)}, {.sampling = text.defaults().sampling});
//   while (!generation.finished())
//     for (const Event& event : generation.wait()) print(event.joined(Piece::Kind::text));
class Generation {
 public:
  // Throws BadRequest. `wake` runs on the engine's thread when poll() has news, and never after the destructor.
  Generation(Engine& engine, const TextModel& text, std::vector<Prompt> prompts, GenerationOptions options,
             std::function<void()> wake = {});
  ~Generation();  // cancels what is unfinished

  // Decodes what the engine has produced, on the calling thread. Throws Error if the engine failed, and BadRequest if
  // the request's constraint did.
  std::vector<Event> poll();

  // poll(), once there is news.
  std::vector<Event> wait();

  // The number of tokens and log probabilities that the next poll() would return.
  int64_t backlog() const;

  bool finished() const;
  const Usage& usage() const;
  const GenerationOptions& options() const;
  int choices() const;
  const std::vector<Token>& prompt_of(int choice) const;
  const Timing& timing(int choice) const;
  int cached_tokens(int choice) const;
  int max_tokens(int choice) const;  // after every limit

 private:
  struct Impl;
  std::unique_ptr<Impl> impl_;
};

}  // namespace sluice::chat
