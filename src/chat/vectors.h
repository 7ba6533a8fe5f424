#pragma once

#include <functional>
#include <memory>
#include <optional>
#include <string>
#include <vector>

#include "chat/generation.h"

namespace sluice::chat {

struct VectorOptions {
  bool per_token = false;
  std::optional<int> dimensions;  // the first of an embedding's
  std::optional<bool> activated;  // scaled to length 1, or turned into probabilities; unset: as the checkpoint says
  int priority = 0;
  std::string cache_salt;
};

// Inputs in, and a vector out for each: an embedding, or a classifier's scores. Use it from one thread at a time.
class Vectors {
 public:
  using Vector = std::vector<float>;

  struct Result {
    std::vector<Vector> vectors;  // one, or one for each token
    int tokens = 0;
    int cached_tokens = 0;
    Timing timing;
  };

  // The engine's model must pool. Throws BadRequest. `wake` runs on the engine's thread when all are finished, and
  // never after the destructor.
  Vectors(Engine& engine, std::vector<Prompt> inputs, const VectorOptions& options, std::function<void()> wake);
  Vectors(const Vectors&) = delete;
  ~Vectors();  // cancels what is unfinished

  int inputs() const { return static_cast<int>(ids_.size()); }
  int64_t tokens() const { return tokens_; }
  bool finished() const;

  // Once, when they are finished. Throws Error if the engine failed.
  std::vector<Result> take();

 private:
  struct Shared;

  Vector finish(Vector pooled) const;

  Engine& engine_;
  const Pooling& pooling_;
  VectorOptions options_;
  std::vector<int> lengths_;
  int64_t tokens_ = 0;
  std::shared_ptr<Shared> shared_;
  std::vector<RequestId> ids_;
};

// To length 1, unless it is all zeros.
void scale_to_unit(Vectors::Vector& vector);

}  // namespace sluice::chat
