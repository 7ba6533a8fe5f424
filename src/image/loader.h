#pragma once

#include <atomic>
#include <condition_variable>
#include <deque>
#include <functional>
#include <memory>
#include <mutex>
#include <optional>
#include <semaphore>
#include <thread>
#include <vector>

#include "base/error.h"
#include "image/link.h"
#include "image/picture.h"
#include "image/recent.h"
#include "image/source.h"

namespace sluice::image {

// The images of one request.
struct Order {
  std::vector<Link> links;
  Bounds bounds;
  int most_tokens = 0;    // once the pictures have more, the rest are not loaded
  std::string salt;       // only orders with the same one share work, which their timing would show
  bool as_files = false;  // they are only fetched
};

using Pictures = std::vector<std::shared_ptr<const Picture>>;

// Has one of the two, as the order asked.
struct Loaded {
  Pictures pictures;
  std::vector<File> files;
};

// Other requests' images hold the room. The same request may succeed a moment later.
class NoRoom : public Error {
 public:
  using Error::Error;
};

// Fetches, decodes and resizes images on threads of its own, and keeps the latest, which a chat sends again in every
// turn. Safe to share between threads.
class Loader {
  struct Task;

 public:
  // One request's wait. The work stops when this goes.
  class Pending {
   public:
    explicit Pending(std::shared_ptr<Task> task) : task_(std::move(task)) {}
    Pending(const Pending&) = delete;
    ~Pending();

    // Empty if they are still to come. Throws BadRequest or NoRoom.
    std::optional<Loaded> result() const;

   private:
    std::shared_ptr<Task> task_;
  };

  explicit Loader(SourceOptions options);
  ~Loader();

  // `wake` is called when the pictures have come, if the result still exists. Throws NoRoom.
  std::unique_ptr<Pending> load(Order order, std::function<void()> wake);

 private:
  void serve(const std::stop_token& stop);
  Loaded load_all(const Order& order, const std::stop_token& stop);
  std::shared_ptr<const Picture> prepare(const std::string& file, const Order& order);

  const SourceOptions options_;
  std::counting_semaphore<> decoders_;
  std::shared_ptr<std::atomic<int64_t>> picture_bytes_;  // of all that exist, which may outlive the loader

  std::mutex mutex_;  // guards the rest
  std::condition_variable_any posted_;
  std::deque<std::weak_ptr<Task>> queue_;
  Recent<Picture> recent_;
  size_t idle_threads_ = 0;
  std::vector<std::jthread> threads_;
};

}  // namespace sluice::image
