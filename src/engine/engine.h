#pragma once

#include <memory>
#include <optional>
#include <utility>
#include <vector>

#include "engine/options.h"
#include "engine/request.h"
#include "engine/stats.h"
#include "models/model.h"
#include "runtime/backend.h"

namespace sluice {

class ReplicaChooser;

// Serves one model, with a thread for each replica. Every method may be called from any thread.
class Engine {
 public:
  // `backend` must outlive it.
  Engine(Model model, const Backend& backend, const EngineOptions& options);
  Engine(Model model, const std::vector<const Backend*>& replicas, const EngineOptions& options);
  ~Engine();  // cancels what is unfinished

  // Throws BadRequest if the request is invalid or can never fit, and Error once the engine has failed.
  RequestId submit(Request request, Listener listener);

  // All or none, so that they can share steps from the first.
  std::vector<RequestId> submit(std::vector<std::pair<Request, Listener>> requests);

  // Does nothing if the request has finished.
  void cancel(RequestId id);

  // Requests submitted after this call find nothing that finished requests have computed.
  void reset_prefix_cache();

  const Model& model() const;
  int replicas() const { return static_cast<int>(replicas_.size()); }
  const Capacity& capacity() const;                          // of each
  const std::optional<image::Bounds>& image_bounds() const;  // empty if it takes no images
  EngineStats stats() const;                                 // of all

  // False for good once an executor has failed, which ends every request with FinishReason::error.
  bool healthy() const;

 private:
  class Impl;

  int choose_replica(const std::vector<std::pair<Request, Listener>>& requests);

  const Model model_;
  std::vector<std::unique_ptr<Impl>> replicas_;
  std::unique_ptr<ReplicaChooser> chooser_;  // if there are several
};

}  // namespace sluice
