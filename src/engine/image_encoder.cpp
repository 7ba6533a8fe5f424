#include "engine/image_encoder.h"

#include <future>
#include <utility>

#include "base/log.h"
#include "engine/clock.h"

namespace sluice {
namespace {

constexpr int64_t kRecentBytes = int64_t{512} << 20;

// How long a tower keeps a GPU from the streams, unless one launch takes longer.
constexpr double kTurnSeconds = 0.03;

// A tower that stops half way must be loaded again, so a picture that nobody wants any more still gets this long.
constexpr double kGraceSeconds = 2;

// An executor of a tower, which touches the device only in its turns.
class Guest final : public Executor {
 public:
  // `between_turns` may throw, which leaves this executor useless.
  Guest(const ImageEncoder::Setting& setting, const Program& program, const Capacity& capacity,
        std::function<void()> between_turns)
      : setting_(setting), between_turns_(std::move(between_turns)) {
    setting.on_device([&] { executor_ = setting.backend.load(program, setting.precision, capacity); });
  }

  void submit(const Step& step) override {
    executor_->submit_in_parts(step);
    for (bool more = true; more;) {
      between_turns_();
      setting_.on_device([&] {
        const double end = steady_seconds() + kTurnSeconds;
        do more = executor_->run_part();
        while (more && steady_seconds() < end);
      });
    }
  }

  std::vector<ScoredToken> collect() override { return executor_->collect(); }
  std::vector<float> take_vectors() override { return executor_->take_vectors(); }
  const Plan& last_plan() const override { return executor_->last_plan(); }
  std::vector<double> last_launch_seconds() override { return executor_->last_launch_seconds(); }
  std::vector<float> read(Value kept) override { return executor_->read(kept); }

 private:
  const ImageEncoder::Setting& setting_;
  std::function<void()> between_turns_;
  std::unique_ptr<Executor> executor_;
};

struct Abandoned {};

}  // namespace

ImageEncoder::ImageEncoder(Setting setting)
    : setting_(std::move(setting)),
      recent_(kRecentBytes),
      thread_([this](const std::stop_token& stop) { serve(stop); }) {}

ImageEncoder::~ImageEncoder() = default;

std::shared_ptr<const EncodedImage> ImageEncoder::encode(const std::shared_ptr<const image::Picture>& picture) {
  const std::lock_guard lock(mutex_);
  if (auto kept = recent_.find(picture->digest())) return kept;
  const auto [entry, is_new] = undone_.try_emplace(picture->digest());
  if (is_new) queue_.push_back(picture);
  posted_.notify_one();
  std::shared_ptr<EncodedImage> encoding = entry->second.lock();
  if (!encoding) entry->second = encoding = std::make_shared<EncodedImage>();
  return encoding;
}

void ImageEncoder::serve(const std::stop_token& stop) {
  std::unique_lock lock(mutex_);
  while (posted_.wait(lock, stop, [&] { return !queue_.empty(); }) && !stop.stop_requested()) {
    current_ = std::move(queue_.front());
    queue_.pop_front();
    const auto entry = undone_.find(current_->digest());
    if (!entry->second.expired()) {
      lock.unlock();
      std::optional<Outcome> outcome = run(stop);
      lock.lock();
      if (!outcome && !entry->second.expired()) {  // it has been asked for again
        queue_.push_front(current_);
        continue;
      }
      if (outcome) finish(entry->second.lock(), std::move(*outcome));
    }
    undone_.erase(entry);
    current_ = nullptr;
    lock.unlock();
    setting_.on_done();
    lock.lock();
  }
}

std::optional<ImageEncoder::Outcome> ImageEncoder::run(const std::stop_token& stop) {
  const Tower& tower = setting_.tower;
  const auto guest = [&](const Program& program, const Capacity& capacity) {
    return std::make_unique<Guest>(setting_, program, capacity, [this, stop] {
      const std::lock_guard lock(mutex_);
      const bool unwanted = undone_.at(current_->digest()).expired() && steady_seconds() > began_ + kGraceSeconds;
      if (unwanted || stop.stop_requested()) throw Abandoned();
    });
  };
  std::optional<Outcome> outcome;
  try {
    if (!blocks_) blocks_ = guest(tower.blocks, tower.blocks_capacity(setting_.most_tokens));
    if (!merger_) merger_ = guest(tower.merger, tower.merger_capacity(setting_.most_tokens));
    began_ = steady_seconds();
    const image::Bitmap& bitmap = current_->bitmap();
    return Outcome{tower.encode(*blocks_, *merger_, {bitmap.height, bitmap.width, bitmap.bytes})};
  } catch (const Abandoned&) {
    log::debug("An image was abandoned");
  } catch (const std::future_error&) {
    outcome = Outcome{.error = "the engine has stopped"};
  } catch (const std::exception& error) {
    outcome = Outcome{.error = format("the vision tower has failed: {}", error.what())};
    log::error("{}", outcome->error);
  }
  blocks_ = nullptr;
  merger_ = nullptr;
  return outcome;
}

// Features that nobody waits for are still kept, for a client that gave up and tries again.
void ImageEncoder::finish(std::shared_ptr<EncodedImage> image, Outcome outcome) {
  if (!image) image = std::make_shared<EncodedImage>();
  image->features = std::move(outcome.features);
  image->error = std::move(outcome.error);
  if (image->error.empty()) {
    recent_.keep(current_->digest(), image, static_cast<int64_t>(image->features.size() * sizeof(float)));
    ++encoded_;
  }
  image->done = true;
}

}  // namespace sluice
