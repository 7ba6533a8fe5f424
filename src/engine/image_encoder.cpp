#include "engine/image_encoder.h"

#include <utility>

#include "base/log.h"

namespace sluice {
namespace {

constexpr int64_t kRecentBytes = int64_t{512} << 20;

// An executor of a tower, which touches the device only in its turns.
class Guest final : public Executor {
 public:
  Guest(const ImageEncoder::Setting& setting, const Program& program, const Capacity& capacity) : setting_(setting) {
    setting.on_device([&] { executor_ = setting.backend.load(program, setting.precision, capacity); });
  }

  void submit(const Step& step) override {
    setting_.on_device([&] {
      executor_->submit(step);
      executor_->collect();
      vectors_ = executor_->take_vectors();
    });
  }

  std::vector<ScoredToken> collect() override { return {}; }
  std::vector<float> take_vectors() override { return std::move(vectors_); }
  const Plan& last_plan() const override { return executor_->last_plan(); }
  std::vector<double> last_launch_seconds() override { return executor_->last_launch_seconds(); }
  std::vector<float> read(Value kept) override { return executor_->read(kept); }

 private:
  const ImageEncoder::Setting& setting_;
  std::unique_ptr<Executor> executor_;
  std::vector<float> vectors_;
};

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
    const std::shared_ptr<const image::Picture> picture = std::move(queue_.front());
    queue_.pop_front();
    if (const std::shared_ptr<EncodedImage> encoding = undone_[picture->digest()].lock()) {
      lock.unlock();
      run(*picture, *encoding);
      encoding->done = true;
      setting_.on_done();
      lock.lock();
      const auto bytes = static_cast<int64_t>(encoding->features.size() * sizeof(float));
      if (encoding->error.empty()) recent_.keep(picture->digest(), encoding, bytes);
    }
    undone_.erase(picture->digest());
  }
}

void ImageEncoder::run(const image::Picture& picture, EncodedImage& encoding) {
  const Tower& tower = setting_.tower;
  const image::Bitmap& bitmap = picture.bitmap();
  try {
    const int tokens = setting_.most_tokens;
    if (!blocks_) blocks_ = std::make_unique<Guest>(setting_, tower.blocks, tower.blocks_capacity(tokens));
    if (!merger_) merger_ = std::make_unique<Guest>(setting_, tower.merger, tower.merger_capacity(tokens));
    encoding.features = tower.encode(*blocks_, *merger_, {bitmap.height, bitmap.width, bitmap.bytes});
    ++encoded_;
  } catch (const std::exception& error) {
    encoding.error = format("the vision tower has failed: {}", error.what());
    log::error("{}", encoding.error);
  }
}

}  // namespace sluice
