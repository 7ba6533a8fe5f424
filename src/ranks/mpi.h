#pragma once

#include <functional>
#include <memory>
#include <optional>
#include <string>

#include "runtime/group.h"

namespace sluice::ranks {

// A communicator of Open MPI, which is loaded on first use. Any thread may call it.
class Communicator final : public Group {
 public:
  // Starts MPI, and returns all the ranks.
  static std::shared_ptr<Communicator> start();

  // Every rank must call it, with no other call under way.
  static void finish();

  explicit Communicator(void* handle);

  // The members that name the same colour, or that share this one's memory. All must call.
  std::shared_ptr<Communicator> split(int colour) const;
  std::shared_ptr<Communicator> neighbours() const;

  void sum(const void* input, void* output, int64_t count, DType dtype, void* stream) override;
  void broadcast(void* data, int64_t bytes, int root, void* stream) override;
  void gather(void* all, int64_t bytes, void* stream) override;

  // A waiting call of MPI spins, and does so for ever if a peer has died. So the rest do not wait.

  // Says whether an operation has ended. Its memory is released only by saying so.
  using Progress = std::function<bool()>;

  Progress send(int to, int tag, std::string message) const;
  Progress barrier() const;
  std::optional<std::string> receive(int from, int tag) const;

 private:
  void* handle_;
};

}  // namespace sluice::ranks
