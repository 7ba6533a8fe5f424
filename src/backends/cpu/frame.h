#pragma once

#include <vector>

#include "backends/cpu/gemm.h"
#include "runtime/batcher.h"

namespace sluice::cpu {

// An array in the arena.
template <typename T>
struct Buffer {
  int id = 0;
};

// A layer's part of every KV page, or of every slot's state.
struct CachePart {
  int64_t offset = 0;
};

// A page holds its part of every layer, and so does a slot, so that memory is touched in the order in which it is used.
struct Cache {
  std::byte* data = nullptr;
  int64_t stride = 0;

  std::byte* at(int index, CachePart part) const { return data + index * stride + part.offset; }
};

// Everything that a running step works on.
struct Frame {
  const Kernels& kernels;
  Team& team;
  Gemm gemm;
  std::vector<std::byte*> buffers;  // a value's id is that of its buffer
  Cache pages, window_pages, states;
  Batcher batcher;

  Batch* batch = nullptr;                 // the step's, or that of one of the drafter's passes
  std::vector<float>* vectors = nullptr;  // for the Pool to fill in
  std::span<const Batch::Row> rows;
  std::span<const Batch::Sequence> sequences;
  std::vector<const PackedMatrix*> chosen_products;  // that a mixture will run next

  int row_count() const { return static_cast<int>(rows.size()); }
  int sequence_count() const { return static_cast<int>(sequences.size()); }
  int readout_count() const { return static_cast<int>(batch->readouts.size()); }

  template <typename T>
  T* operator[](Buffer<T> buffer) const {
    return reinterpret_cast<T*>(buffers[buffer.id]);
  }
  float* operator[](Value value) const { return (*this)[Buffer<float>{value.id}]; }
  float* operator[](const std::optional<Value>& value) const { return value ? (*this)[*value] : nullptr; }
};

}  // namespace sluice::cpu
