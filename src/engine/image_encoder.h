#pragma once

#include <condition_variable>
#include <deque>
#include <functional>
#include <map>
#include <mutex>
#include <optional>
#include <thread>

#include "engine/image_rows.h"
#include "image/recent.h"
#include "models/tower.h"

namespace sluice {

// Runs a vision tower on a thread of its own, and keeps the latest results. The tower is loaded for the first picture,
// so a server that sees only text pays no time for it.
class ImageEncoder {
 public:
  struct Setting {
    const Tower& tower;
    const Backend& backend;
    Precision precision;
    int most_tokens = 0;                                          // of a picture
    std::function<void(const std::function<void()>&)> on_device;  // runs work when the device can be spared, and waits
    std::function<void()> on_done;
  };

  explicit ImageEncoder(Setting setting);
  ~ImageEncoder();

  // An Encode.
  std::shared_ptr<const EncodedImage> encode(const std::shared_ptr<const image::Picture>& picture);

  int64_t encoded() const { return encoded_; }

 private:
  struct Outcome {
    std::vector<float> features;
    std::string error;
  };

  void serve(const std::stop_token& stop);
  std::optional<Outcome> run(const std::stop_token& stop);  // empty if it was abandoned
  void finish(std::shared_ptr<EncodedImage> image, Outcome outcome);

  const Setting setting_;
  std::atomic<int64_t> encoded_ = 0;

  // The thread alone uses these.
  std::unique_ptr<Executor> blocks_, merger_;
  std::shared_ptr<const image::Picture> current_;
  double began_ = 0;

  std::mutex mutex_;  // guards the next four
  std::condition_variable_any posted_;
  std::deque<std::shared_ptr<const image::Picture>> queue_;
  std::map<std::string, std::weak_ptr<EncodedImage>> undone_;  // by digest
  image::Recent<EncodedImage> recent_;

  std::jthread thread_;
};

}  // namespace sluice
