#pragma once

#include <cstdint>

#include "tensor/dtype.h"

namespace sluice {

// Some ranks that run parts of one model, as one of them sees the others. Every member makes the same calls in the same
// order. On a GPU the addresses are the device's, and a call only queues its work on `stream`.
class Group {
 public:
  Group(int rank, int size) : rank(rank), size(size) {}
  virtual ~Group() = default;

  // Every member gets the same bits. `input` may be `output`.
  virtual void sum(const void* input, void* output, int64_t count, DType dtype, void* stream) = 0;

  virtual void broadcast(void* data, int64_t bytes, int root, void* stream) = 0;

  // `all` holds `bytes` for each member, in order. This one's are there already.
  virtual void gather(void* all, int64_t bytes, void* stream) = 0;

  const int rank, size;
};

}  // namespace sluice
