#include "image/loader.h"

#include <algorithm>
#include <exception>
#include <utility>

#include "image/decode.h"

namespace sluice::image {
namespace {

// Most threads only wait for downloads. A few at a time decode, which takes a core and much memory.
constexpr size_t kMostThreads = 64;
constexpr unsigned kMostDecoders = 4;
constexpr size_t kMostQueued = 1024;

constexpr int64_t kRecentBytes = int64_t{256} << 20;
constexpr int64_t kMostPictureBytes = int64_t{4} << 30;

// A request's downloads may together take this many times as long as one.
constexpr int kTimeoutsOfARequest = 12;

}  // namespace

struct Loader::Task {
  const Order order;
  std::function<void()> wake;
  std::stop_source stop;

  std::mutex mutex;  // guards the rest, and the call of `wake`
  std::optional<Loaded> result;
  std::exception_ptr failure;
};

Loader::Pending::~Pending() {
  const std::lock_guard lock(task_->mutex);
  task_->stop.request_stop();
}

std::optional<Loaded> Loader::Pending::result() const {
  const std::lock_guard lock(task_->mutex);
  if (task_->failure) std::rethrow_exception(task_->failure);
  return task_->result;
}

Loader::Loader(SourceOptions options)
    : options_(std::move(options)),
      decoders_(std::clamp(std::thread::hardware_concurrency() / 2, 1U, kMostDecoders)),
      picture_bytes_(std::make_shared<std::atomic<int64_t>>(0)),
      recent_(kRecentBytes) {}

Loader::~Loader() = default;

std::unique_ptr<Loader::Pending> Loader::load(Order order, std::function<void()> wake) {
  const std::shared_ptr<Task> task(new Task{std::move(order), std::move(wake)});
  const std::lock_guard lock(mutex_);
  if (queue_.size() >= kMostQueued) throw NoRoom(format("{} other requests wait for their images", kMostQueued));
  queue_.push_back(task);
  if (queue_.size() > idle_threads_ && threads_.size() < kMostThreads) {
    threads_.emplace_back([this](const std::stop_token& stop) { serve(stop); });
  }
  posted_.notify_one();
  return std::make_unique<Pending>(task);
}

void Loader::serve(const std::stop_token& stop) {
  while (true) {
    std::unique_lock lock(mutex_);
    ++idle_threads_;
    if (!posted_.wait(lock, stop, [&] { return !queue_.empty(); })) return;
    --idle_threads_;
    const std::shared_ptr<Task> task = queue_.front().lock();
    queue_.pop_front();
    lock.unlock();
    if (!task) continue;

    std::optional<Loaded> result;
    std::exception_ptr failure;
    try {
      result = load_all(task->order, task->stop.get_token());
    } catch (const std::exception&) {
      failure = std::current_exception();
    }
    const std::lock_guard finishing(task->mutex);
    task->result = std::move(result);
    task->failure = failure;
    if (!task->stop.stop_requested()) task->wake();
  }
}

Loaded Loader::load_all(const Order& order, const std::stop_token& stop) {
  const auto deadline = std::chrono::steady_clock::now() + kTimeoutsOfARequest * options_.timeout;
  Loaded loaded;
  int64_t tokens = 0;
  for (const Link& link : order.links) {
    if (stop.stop_requested() || tokens > order.most_tokens) break;
    if (*picture_bytes_ > kMostPictureBytes) {
      throw NoRoom(format("the images of waiting requests take {}", human_bytes(kMostPictureBytes)));
    }
    try {
      if (std::chrono::steady_clock::now() > deadline) fail("the images before it took too long to load");
      File file{link.field, read_url(link.url, options_, stop)};
      if (order.as_files) {
        loaded.files.push_back(std::move(file));
      } else {
        tokens += loaded.pictures.emplace_back(prepare(file.bytes, order))->tokens();
      }
    } catch (const Error& error) {
      refuse_image(link.field, error);
    }
  }
  return loaded;
}

std::shared_ptr<const Picture> Loader::prepare(const std::string& file, const Order& order) {
  const std::string key =
      sha256(file) + format("{} {} {}", order.bounds.min_pixels, order.bounds.max_pixels, order.salt);
  if (const std::lock_guard lock(mutex_); auto picture = recent_.find(key)) return picture;

  decoders_.acquire();
  const std::unique_ptr<std::counting_semaphore<>, decltype([](auto* held) { held->release(); })> turn(&decoders_);
  auto made = std::make_unique<const Picture>(decode(file), order.bounds, order.salt);
  *picture_bytes_ += made->bytes();
  std::shared_ptr<const Picture> picture(made.release(), [bytes = picture_bytes_](const Picture* gone) {
    *bytes -= gone->bytes();
    delete gone;
  });
  const std::lock_guard lock(mutex_);
  recent_.keep(key, picture, picture->bytes());
  return picture;
}

}  // namespace sluice::image
