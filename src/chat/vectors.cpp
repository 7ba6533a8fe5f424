#include "chat/vectors.h"

#include <algorithm>
#include <cmath>
#include <mutex>
#include <numeric>
#include <utility>

#include "base/error.h"

namespace sluice::chat {
namespace {

constexpr int64_t kMaxValues = int64_t{1} << 24;  // of all of a request's vectors

Pooled rows_of(const Pooling& pooling, const VectorOptions& options) {
  if (options.per_token) return Pooled::each;
  if (pooling.rows == Pooling::Rows::mean) return Pooled::mean;
  return pooling.rows == Pooling::Rows::first ? Pooled::first : Pooled::last;
}

void check_dimensions(const Pooling& pooling, int dimensions) {
  if (dimensions == pooling.width) return;
  if (!pooling.truncatable) {
    reject("dimensions",
           "dimensions must be {}, since the model does not say that it was trained for fewer. If it was, start the "
           "server with --hf-overrides '{{\"is_matryoshka\": true}}'",
           pooling.width);
  }
  if (dimensions > pooling.width) reject("dimensions", "dimensions may be at most {}", pooling.width);
}

void check_length(const Prompt& input, size_t index, int context) {
  const auto length = std::ssize(input.tokens);
  if (length == 0) reject("input", "input {} is empty", index);
  if (length <= context) return;
  refuse_long_prompt(
      "input", context,
      sluice::format("input {} contains {} input tokens, and truncate_prompt_tokens does not cut it", index, length),
      length, context);
}

void to_probabilities(Vectors::Vector& logits, bool independent) {
  if (independent || logits.size() == 1) {
    for (float& value : logits) value = 1 / (1 + std::exp(-value));
    return;
  }
  const float largest = std::ranges::max(logits);
  float sum = 0;
  for (float& value : logits) sum += value = std::exp(value - largest);
  for (float& value : logits) value /= sum;
}

}  // namespace

// The listeners share it, since they may outlive the Vectors.
struct Vectors::Shared {
  std::mutex mutex;
  std::vector<Update> updates;
  size_t unfinished = 0;
  std::function<void()> wake;
};

Vectors::Vectors(Engine& engine, std::vector<Prompt> inputs, const VectorOptions& options, std::function<void()> wake)
    : engine_(engine),
      pooling_(engine.model().pooling.value()),
      options_(options),
      shared_(new Shared{
          .updates = std::vector<Update>(inputs.size()), .unfinished = inputs.size(), .wake = std::move(wake)}) {
  if (options.dimensions) check_dimensions(pooling_, *options.dimensions);
  std::vector<std::pair<Request, Listener>> requests;
  for (Prompt& input : inputs) {
    const size_t index = requests.size();
    check_length(input, index, engine.capacity().context);
    tokens_ += lengths_.emplace_back(input.tokens.size());
    Request request{.prompt = std::move(input.tokens),
                    .priority = options.priority,
                    .cache_salt = options.cache_salt,
                    .pooled = rows_of(pooling_, options),
                    .types = std::move(input.types)};
    requests.emplace_back(std::move(request), [shared = shared_, index](Update update) {
      const std::lock_guard lock(shared->mutex);
      shared->updates[index] = std::move(update);
      if (--shared->unfinished == 0 && shared->wake) shared->wake();
    });
  }
  if ((options.per_token ? tokens_ : std::ssize(inputs)) * engine.model().program.pooled_width() > kMaxValues) {
    reject("input", "a request's vectors may have {} values in all. Split the request.", kMaxValues);
  }
  ids_ = engine.submit(std::move(requests));
}

Vectors::~Vectors() {
  {
    const std::lock_guard lock(shared_->mutex);
    shared_->wake = nullptr;
    if (shared_->unfinished == 0) return;
  }
  for (const RequestId id : ids_) engine_.cancel(id);
}

bool Vectors::finished() const {
  const std::lock_guard lock(shared_->mutex);
  return shared_->unfinished == 0;
}

std::vector<Vectors::Result> Vectors::take() {
  const int width = engine_.model().program.pooled_width();
  std::vector<Result> results;
  for (const Update& update : std::exchange(shared_->updates, {})) {
    if (update.finish != FinishReason::stop) fail("{}", update.error.empty() ? "the engine has stopped" : update.error);
    Result result{.tokens = lengths_[results.size()],
                  .cached_tokens = update.cached_tokens,
                  .timing = {update.queue_seconds, update.prefill_seconds}};
    for (auto row = update.vectors.begin(); row != update.vectors.end(); row += width) {
      result.vectors.push_back(finish({row, row + width}));
    }
    results.push_back(std::move(result));
  }
  return results;
}

Vectors::Vector Vectors::finish(Vector pooled) const {
  Vector vector = pooling_.project(std::move(pooled));
  vector.resize(options_.dimensions.value_or(pooling_.width));
  if (pooling_.labels.empty()) {
    if (options_.activated.value_or(pooling_.normalised)) scale_to_unit(vector);
  } else if (options_.activated.value_or(!pooling_.raw_scores)) {
    to_probabilities(vector, pooling_.independent);
  }
  return vector;
}

void scale_to_unit(Vectors::Vector& vector) {
  const double length = std::sqrt(std::inner_product(vector.begin(), vector.end(), vector.begin(), 0.0));
  for (float& value : vector) value = static_cast<float>(value / std::max(length, 1e-12));
}

}  // namespace sluice::chat
