#pragma once

#include <cstdint>
#include <memory>
#include <optional>

#include "engine/request.h"
#include "models/model.h"
#include "runtime/backend.h"

namespace sluice {

// Named after vLLM's flags. What is left unset is sized from the device.
struct EngineOptions {
  std::optional<int> max_model_len;
  std::optional<int> max_num_seqs;
  std::optional<int> max_num_batched_tokens;
  std::optional<int64_t> kv_cache_memory_bytes;
  double gpu_memory_utilization = 0.9;
  PrecisionOverrides precision;
};

struct EngineStats {
  int running = 0;
  int waiting = 0;
  int used_pages = 0;
  int64_t prompt_tokens = 0;
  int64_t generated_tokens = 0;
  int64_t preemptions = 0;
};

using RequestId = uint64_t;

// Serves one model on a thread of its own. Every method may be called from any thread.
class Engine {
 public:
  Engine(Model model, const Backend& backend, const EngineOptions& options);
  ~Engine();  // cancels what is unfinished

  // Throws BadRequest if the request is invalid or can never fit.
  RequestId submit(Request request, Listener listener);

  // Does nothing if the request has finished.
  void cancel(RequestId id);

  const Model& model() const;
  const Capacity& capacity() const;
  EngineStats stats() const;
  bool healthy() const;

 private:
  class Impl;
  std::unique_ptr<Impl> impl_;
};

}  // namespace sluice
