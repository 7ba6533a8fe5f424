#pragma once

#include <gmock/gmock.h>

#include "engine/scheduler.h"
#include "fake_backend.h"
#include "replies.h"
#include "runtime/traffic.h"

namespace sluice::test {

// Drives a scheduler as the engine does, a step at a time, with two in flight unless told otherwise. Time
// passes only while a step runs, for as long as `cost` says.
class Rig {
 public:
  explicit Rig(const Capacity& capacity, const SchedulingOptions& options = {}, std::unique_ptr<Executor> executor = {})
      : scheduler(capacity, completed(options)),
        capacity_(capacity),
        pools_(options.pooled_width > 0),
        executor_(std::move(executor)) {
    const bool recurrent = !options.prefix_caching || options.prefix_caching->recurrent();
    if (!executor_)
      executor_ = std::make_unique<FakeExecutor>(capacity, FakeKind{recurrent, options.window, pools_, options.causal});
  }

  RequestId add(const Request& request) {
    requests.push_back(normalise(request, kFakeVocabulary, capacity_.context));
    replies.emplace_back();
    scheduler.add(requests.size() - 1, requests.back());
    return requests.size() - 1;
  }

  RequestId add(int prompt_tokens, int max_tokens, int priority = 0) {
    return add(
        {.prompt = dice_.tokens(prompt_tokens, kFakeVocabulary), .max_tokens = max_tokens, .priority = priority});
  }

  // Returns the rows of each sequence of the step, if one was made.
  std::vector<int> advance() {
    std::vector<int> rows;
    if (!encoding_.empty() && dice_.one_in(3)) finish_an_image();
    const Step* step = scheduler.next_step();
    if (step != nullptr) {
      executor_->submit(steps.emplace_back(*step));
      for (const Step::Sequence& sequence : step->sequences) rows.push_back(sequence.rows);
      ends_.push_back((ends_.empty() ? now : std::max(now, ends_.back())) + cost(*step));
      scheduler.supply_masks(*executor_);
    }
    if (scheduler.steps_in_flight() > (step != nullptr && runs_ahead ? 1 : 0)) {
      now = std::max(now, ends_.front());
      ends_.pop_front();
      std::vector<ScoredToken> results = executor_->collect();
      scheduler.complete(std::move(results), pools_ ? executor_->take_vectors() : std::vector<float>{});
      scheduler.supply_masks(*executor_);
    }
    for (const Delivery& delivery : scheduler.take_deliveries()) extend(replies[delivery.id], delivery.update);
    return rows;
  }

  void finish() {
    for (int i = 0; i < 1'000'000 && !scheduler.idle(); ++i) advance();
    advance();
    EXPECT_TRUE(scheduler.idle());
    const EngineStats stats = scheduler.stats();
    EXPECT_THAT((std::vector{stats.running, stats.waiting, stats.used_pages}), ::testing::ElementsAre(0, 0, 0));
  }

  void finish_and_check() {
    finish();
    for (size_t id = 0; id < requests.size(); ++id) expect_same(replies[id], fake_reply(requests[id]));
  }

  // The request's prompt and its reply so far.
  std::vector<Token> transcript(RequestId id) const {
    std::vector<Token> tokens = requests[id].prompt;
    for (const ScoredToken& scored : replies[id].tokens) tokens.push_back(scored.token);
    return tokens;
  }

  // Arrivals and cancellations at random steps. Many prompts repeat, continue or part from an earlier transcript.
  void storm(Dice& dice, int count) {
    while (std::ssize(requests) < count) {
      Request request = dice.request(kFakeVocabulary, capacity_.context);
      if (!requests.empty() && !dice.one_in(4)) relate(request, dice);
      if (with_images && dice.one_in(3)) illustrate(request, dice);
      if (pools_) request = pooled(request, dice);
      if (dice.one_in(2)) request.fork_position = dice.between(0, capacity_.context);
      if (dice.one_in(10)) request.cache_salt = "pepper";
      for (int i = dice.one_in(6) ? 3 : 1; i > 0; --i, ++request.sampling.seed) add(request);
      if (dice.one_in(40)) scheduler.reset_prefix_cache();
      for (int i = dice.one_in(2) ? 0 : dice.between(1, 30); i > 0; --i) advance();
      if (dice.one_in(5)) scheduler.cancel(dice.between(0, static_cast<int>(requests.size()) - 1));
    }
  }

  FakeExecutor& fake() { return dynamic_cast<FakeExecutor&>(*executor_); }

  double now = 0;
  std::function<double(const Step&)> cost = [](const Step& /*step*/) { return 0.01; };
  Scheduler scheduler;
  bool runs_ahead = true;
  bool with_images = false;
  int encoded_images = 0;
  std::vector<Request> requests;
  std::vector<Update> replies;
  std::vector<Step> steps;

 private:
  SchedulingOptions completed(SchedulingOptions options) {
    options.vocab_size = kFakeVocabulary;
    options.clock = [this] { return now; };
    options.encode = [this](const std::shared_ptr<const image::Picture>& picture) {
      return encoding_.emplace_back(picture, std::make_shared<EncodedImage>()).second;
    };
    return options;
  }

  void finish_an_image() {
    const auto& [picture, encoded] = encoding_.front();
    for (int token = 0; token < picture->tokens(); ++token) {
      encoded->features.insert(encoded->features.end(), kFakeWidth, fake_feature(*picture, token));
    }
    encoded->done = true;
    ++encoded_images;
    encoding_.pop_front();
  }

  // Changes the pixels of the last image and no token, or adds an image.
  static void illustrate(Request& request, Dice& dice) {
    if (!request.images.empty() && dice.one_in(2)) {
      auto& picture = request.images.back().picture;
      picture = dice.picture(picture->columns(), picture->rows());
      return;
    }
    const int position = (request.images.empty() ? 0 : request.images.back().end()) + dice.between(0, 40);
    const PlacedImage image{position, dice.picture(dice.between(1, 12), dice.between(1, 8))};
    if (image.end() <= std::ssize(request.prompt)) request.images.push_back(image);
  }

  static Request pooled(const Request& request, Dice& dice) {
    Request pooled{.prompt = request.prompt,
                   .priority = request.priority,
                   .images = request.images,
                   .pooled = static_cast<Pooled>(dice.between(0, 3))};
    for (const Token token : request.prompt) pooled.types.push_back(token % 2);
    return pooled;
  }

  void relate(Request& request, Dice& dice) const {
    const int count = static_cast<int>(requests.size());
    const int earlier = dice.between(std::max(0, count - 4), count - 1);
    std::vector<Token> prompt = dice.one_in(3) ? requests[earlier].prompt : transcript(earlier);
    if (dice.one_in(3)) prompt.resize(dice.between(1, static_cast<int>(prompt.size())));
    request.images = requests[earlier].images;
    std::erase_if(request.images, [&](const PlacedImage& image) { return image.end() > std::ssize(prompt); });
    if (!dice.one_in(4)) prompt.insert(prompt.end(), request.prompt.begin(), request.prompt.end());
    prompt.resize(std::min<size_t>(prompt.size(), capacity_.context - 1));
    request.prompt = std::move(prompt);
  }

  Capacity capacity_;
  bool pools_;
  std::unique_ptr<Executor> executor_;
  std::deque<std::pair<std::shared_ptr<const image::Picture>, std::shared_ptr<EncodedImage>>> encoding_;
  std::deque<double> ends_;  // of the steps in flight
  Dice dice_{1};
};

// As in a 27B hybrid, whose state weighs as much as 36 pages.
inline SchedulingOptions caching(bool recurrent = true) {
  return {.prefix_caching = PrefixCosts{.page_bytes = 1, .state_bytes = recurrent ? 36 : 0}};
}

// Too small for the requests that it will get.
inline Capacity small_capacity(Dice& dice) {
  Capacity capacity{.slots = dice.between(1, 6), .context = dice.between(2, 330)};
  capacity.pages = ceil_div(capacity.context, kPageTokens) + dice.between(0, 5);
  capacity.rows = capacity.slots + dice.between(0, dice.one_in(3) ? 3 : 300);
  capacity.readouts = dice.between(capacity.slots, capacity.rows);
  return capacity;
}

inline std::optional<StallLimit> any_stall_limit(Dice& dice) {
  if (dice.one_in(2)) return std::nullopt;
  return StallLimit{dice.between(1, 200), dice.between(1, 200), dice.between(0, 2) * 0.01};
}

}  // namespace sluice::test
