#pragma once

#include <chrono>
#include <functional>
#include <list>
#include <memory>

#include "chat/generation_options.h"
#include "chat/text_model.h"
#include "text/grammar/grammar.h"

namespace sluice::chat {

struct CompileLimits {
  size_t at_once = 16;
  std::chrono::seconds time{30};
};

// Compiles the grammars that replies must follow, and keeps the most recent. Safe to share between threads.
//
// XGrammar cannot be interrupted. So each compilation has a thread to itself, which is left to run on when its requests
// give up, and even when this object goes. A process that may have such a thread must end with std::quick_exit.
class Grammars {
  struct Compilation;
  struct Shared;

 public:
  using Clock = std::chrono::steady_clock;
  using Wake = std::function<void()>;

  // One request's wait for a compilation.
  class Pending {
   public:
    Pending(std::shared_ptr<Compilation> compilation, Wake wake);
    Pending(const Pending&) = delete;
    ~Pending();

    // Null if it is still to come. Throws BadRequest if it has failed, or the deadline has passed.
    std::shared_ptr<const grammar::Grammar> grammar() const;
    Clock::time_point deadline() const;

   private:
    std::shared_ptr<Compilation> compilation_;
    std::list<Wake>::iterator wake_;
  };

  // Does no work: the tables of the vocabulary are built with the first grammar.
  Grammars(const TextModel& text, int vocab_size, CompileLimits limits = {});

  // Sets `options.grammar` if the replies to `prompt` need one. Returns false if only compile() can give it. Throws
  // BadRequest.
  bool find(const Prompt& prompt, GenerationOptions& options);

  // Starts a compilation, or joins one of the same grammar. `wake` is called when it ends, if the result still exists.
  // Null if too many are running. Throws BadRequest.
  std::unique_ptr<Pending> compile(const Prompt& prompt, const GenerationOptions& options, Wake wake);

  const CompileLimits& limits() const { return limits_; }

 private:
  const TextModel& text_;
  int vocab_size_;
  CompileLimits limits_;
  std::shared_ptr<Shared> shared_;
};

}  // namespace sluice::chat
