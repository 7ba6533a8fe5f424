#include "chat/generation.h"

#include <algorithm>
#include <chrono>
#include <condition_variable>
#include <limits>
#include <mutex>
#include <random>
#include <utility>

#include "base/error.h"
#include "chat/choice_decoder.h"
#include "chat/constraints.h"

namespace sluice::chat {
namespace {

using Clock = std::chrono::steady_clock;

// Carries updates from the engine's thread. The listeners share it, since they may outlive the Generation.
class Mailbox {
 public:
  struct Letter {
    int choice;
    Update update;
    Clock::time_point posted = Clock::now();
  };

  explicit Mailbox(std::function<void()> wake) : wake_(std::move(wake)) {}

  void post(int choice, Update update) {
    const std::lock_guard lock(mutex_);
    backlog_ += weight(update.tokens) + weight(update.prompt_scores);
    letters_.push_back({choice, std::move(update)});
    if (letters_.size() > 1) return;
    arrived_.notify_one();
    if (wake_) wake_();
  }

  std::vector<Letter> take() {
    const std::lock_guard lock(mutex_);
    backlog_ = 0;
    return std::exchange(letters_, {});
  }

  void wait() {
    std::unique_lock lock(mutex_);
    arrived_.wait(lock, [&] { return !letters_.empty(); });
  }

  void silence() {
    const std::lock_guard lock(mutex_);
    wake_ = nullptr;
  }

  int64_t backlog() {
    const std::lock_guard lock(mutex_);
    return backlog_;
  }

 private:
  static int64_t weight(const std::vector<ScoredToken>& tokens) {
    return tokens.empty() ? 0 : std::ssize(tokens) * (1 + std::ssize(tokens.front().top));
  }

  std::mutex mutex_;
  std::condition_variable arrived_;
  std::function<void()> wake_;
  std::vector<Letter> letters_;
  int64_t backlog_ = 0;
};

uint64_t random_seed() {
  thread_local std::mt19937_64 generator{std::random_device{}()};
  return generator();
}

Vocabulary vocabulary_of(const Engine& engine, const TextModel& text) {
  Vocabulary vocabulary{text, engine.model().program.vocab_size(), engine.model().eos_tokens};
  if (const auto eos = text.eos_token(); eos && *eos < vocabulary.size) vocabulary.ends.push_back(*eos);
  return vocabulary;
}

// Everything but the prompt and the seed.
Request common_request(const Vocabulary& vocabulary, const ReplyFormat& format, const GenerationOptions& options) {
  const GenerationDefaults& defaults = vocabulary.text.defaults();
  constexpr int kAllThatFit = std::numeric_limits<int>::max();
  const int wanted = options.max_tokens.value_or(defaults.max_tokens.value_or(kAllThatFit));
  Request request{.sampling = options.sampling,
                  .biases = options.biases,
                  .stop_tokens = options.stop_tokens,
                  .max_tokens = std::min(wanted, defaults.token_limit.value_or(kAllThatFit)),
                  .min_tokens = options.min_tokens,
                  .top_logprobs = options.top_logprobs,
                  .prompt_top_logprobs = options.prompt_top_logprobs,
                  .priority = options.priority,
                  .cache_salt = options.cache_salt};
  request.constraint = make_constraint(vocabulary, format, options);
  if (!options.ignore_eos) {
    for (const Token end : vocabulary.ends) {
      if (std::ranges::count(request.stop_tokens, end) == 0) request.stop_tokens.push_back(end);
    }
  }
  return request;
}

void check_fits(const Prompt& prompt, const GenerationOptions& options, int context) {
  const int output = options.max_tokens.value_or(1);
  const int room = context - std::min(output, 1);
  if (std::ssize(prompt.tokens) <= room) return;
  const int64_t input = std::ssize(prompt.tokens);
  refuse_long_prompt(
      prompt.format ? "messages" : "prompt", context,
      sluice::format("you requested {} output tokens and your prompt contains {} input tokens", output, input), input,
      room);
}

// Every choice has a copy of its prompt, and of that prompt's log probabilities.
void check_fan_out(int64_t prompts, int64_t prompt_tokens, const GenerationOptions& options) {
  constexpr int64_t kMaxPromptEntries = int64_t{1} << 24;
  const int per_token = 1 + std::max(options.prompt_top_logprobs, 0);
  if (prompts * options.n <= kMaxChoices && prompt_tokens * options.n * per_token <= kMaxPromptEntries) return;
  reject(options.n > 1 ? "n" : "prompt",
         "n times the prompts may come to {} choices, and to {} prompt tokens with their alternatives. Split the "
         "request.",
         kMaxChoices, kMaxPromptEntries);
}

}  // namespace

struct Generation::Impl {
  struct Choice {
    RequestId request;
    ChoiceDecoder decoder;
    int max_tokens = 0;
    int cached_tokens = 0;
    Timing timing;
    std::optional<Clock::time_point> started;
    bool finished = false;
  };

  ~Impl() {
    mailbox->silence();
    for (const Choice& choice : choices) {
      if (!choice.finished) engine.cancel(choice.request);
    }
  }

  Engine& engine;
  std::vector<Prompt> prompts;
  GenerationOptions options;
  std::shared_ptr<Mailbox> mailbox;
  ReplyFormat plain_text;
  std::vector<Choice> choices;
  int unfinished = 0;
  Usage usage;
};

Generation::Generation(Engine& engine, const TextModel& text, std::vector<Prompt> prompts, GenerationOptions options,
                       std::function<void()> wake)
    : impl_(new Impl{engine, std::move(prompts), std::move(options), std::make_shared<Mailbox>(std::move(wake))}) {
  Impl& self = *impl_;
  for (const Prompt& prompt : self.prompts) {
    check_fits(prompt, self.options, engine.capacity().context);
    self.usage.prompt_tokens += std::ssize(prompt.tokens);
  }
  check_fan_out(std::ssize(self.prompts), self.usage.prompt_tokens, self.options);
  const bool needs_text = text.has_tokenizer() || !self.options.stop.empty();
  const Tokenizer* tokenizer = needs_text ? &text.tokenizer("stop") : nullptr;

  // Only plain prompts come several at a time.
  const ReplyFormat& format = self.prompts.front().format ? *self.prompts.front().format : self.plain_text;
  const Request common = common_request(vocabulary_of(engine, text), format, self.options);
  for (const Prompt& prompt : self.prompts) {
    const int room = engine.capacity().context - static_cast<int>(prompt.tokens.size());
    for (int i = 0; i < self.options.n; ++i) {
      Request request = common;
      request.prompt = prompt.tokens;
      request.images = prompt.images;
      // The next turn parts from this prompt where its transient tokens begin, and other choices at its last token.
      request.fork_position =
          static_cast<int>(prompt.tokens.size()) - std::max(prompt.transient_tokens, self.options.n > 1 ? 1 : 0);
      request.sampling.seed = self.options.seed ? *self.options.seed + i : random_seed();
      Listener listener = [mailbox = self.mailbox, choice = self.unfinished++](Update update) {
        mailbox->post(choice, std::move(update));
      };
      self.choices.push_back({engine.submit(std::move(request), std::move(listener)),
                              {tokenizer, format, self.options},
                              std::min(common.max_tokens, room)});
    }
  }
}

Generation::~Generation() = default;

std::vector<Event> Generation::poll() {
  std::vector<Event> events;
  for (Mailbox::Letter& letter : impl_->mailbox->take()) {
    Impl::Choice& choice = impl_->choices[letter.choice];
    if (choice.finished) continue;
    // A sound engine gives up on a request only over its constraint.
    if (letter.update.finish == FinishReason::error && impl_->engine.healthy())
      throw BadRequest("", letter.update.error);
    if (!choice.started) {
      choice.started = letter.posted;
      choice.cached_tokens = letter.update.cached_tokens;
      if (letter.choice % impl_->options.n == 0) impl_->usage.cached_tokens += choice.cached_tokens;
    }
    choice.timing = {.queued = letter.update.queue_seconds,
                     .prefill = letter.update.prefill_seconds,
                     .decode = std::chrono::duration<double>(letter.posted - *choice.started).count()};
    const bool engine_finished = letter.update.finish.has_value();
    Event& event = events.emplace_back(choice.decoder.push(std::move(letter.update)));
    event.choice = letter.choice;
    impl_->usage.completion_tokens += std::ssize(event.tokens);
    impl_->usage.reasoning_tokens += event.reasoning_tokens;
    if (!event.finish) continue;
    choice.finished = true;
    --impl_->unfinished;
    if (!engine_finished) impl_->engine.cancel(choice.request);
  }
  return events;
}

std::vector<Event> Generation::wait() {
  if (!finished()) impl_->mailbox->wait();
  return poll();
}

int64_t Generation::backlog() const { return impl_->mailbox->backlog(); }
bool Generation::finished() const { return impl_->unfinished == 0; }
const Usage& Generation::usage() const { return impl_->usage; }
const GenerationOptions& Generation::options() const { return impl_->options; }
int Generation::choices() const { return static_cast<int>(impl_->choices.size()); }
const Timing& Generation::timing(int choice) const { return impl_->choices[choice].timing; }
int Generation::cached_tokens(int choice) const { return impl_->choices[choice].cached_tokens; }
int Generation::max_tokens(int choice) const { return impl_->choices[choice].max_tokens; }

const std::vector<Token>& Generation::prompt_of(int choice) const {
  return impl_->prompts[choice / impl_->options.n].tokens;
}

}  // namespace sluice::chat
