#pragma once

#include <algorithm>
#include <memory>
#include <span>
#include <type_traits>

#include "backends/cuda/kernels/launch.h"

// Owners of CUDA's resources.
namespace sluice::cuda {

template <auto kRelease>
struct Release {
  void operator()(auto* handle) const { kRelease(handle); }
};

template <typename Pointer, auto kRelease>
using Handle = std::unique_ptr<std::remove_pointer_t<Pointer>, Release<kRelease>>;

using Stream = Handle<cudaStream_t, cudaStreamDestroy>;
using Event = Handle<cudaEvent_t, cudaEventDestroy>;
using Graph = Handle<cudaGraphExec_t, cudaGraphExecDestroy>;
template <typename T>
using DeviceArray = Handle<T*, cudaFree>;
template <typename T>
using PinnedArray = Handle<T*, cudaFreeHost>;

inline Stream make_stream() {
  cudaStream_t stream = nullptr;
  check(cudaStreamCreateWithFlags(&stream, cudaStreamNonBlocking), "creating a stream");
  return Stream(stream);
}

inline Event make_event(unsigned flags = 0) {
  cudaEvent_t event = nullptr;
  check(cudaEventCreateWithFlags(&event, cudaEventDisableTiming | flags), "creating an event");
  return Event(event);
}

template <typename T>
DeviceArray<T> allocate_device(size_t count) {
  T* array = nullptr;
  check(cudaMalloc(&array, count * sizeof(T)), "allocating GPU memory");
  return DeviceArray<T>(array);
}

template <typename T>
PinnedArray<T> allocate_pinned(size_t count) {
  T* array = nullptr;
  check(cudaMallocHost(&array, count * sizeof(T)), "allocating pinned memory");
  return PinnedArray<T>(array);
}

// Pinned memory that grows to hold what it is given. The device must be done with what it held.
template <typename T>
class PinnedBuffer {
 public:
  T* room_for(size_t count) {
    if (count > capacity_) {
      capacity_ = std::max({count, 2 * capacity_, size_t{1} << 16});
      array_ = allocate_pinned<T>(capacity_);
    }
    return array_.get();
  }

  const T* hold(std::span<const T> values) {
    std::ranges::copy(values, room_for(values.size()));
    return array_.get();
  }

 private:
  PinnedArray<T> array_;
  size_t capacity_ = 0;
};

// Records the launches that `enqueue_all` makes on `stream`.
template <typename Body>
Graph capture(cudaStream_t stream, Body enqueue_all) {
  check(cudaStreamBeginCapture(stream, cudaStreamCaptureModeRelaxed), "capturing a graph");
  enqueue_all();
  cudaGraph_t graph = nullptr;
  check(cudaStreamEndCapture(stream, &graph), "capturing a graph");
  const Handle<cudaGraph_t, cudaGraphDestroy> owner(graph);
  cudaGraphExec_t executable = nullptr;
  check(cudaGraphInstantiate(&executable, graph), "instantiating a graph");
  return Graph(executable);
}

}  // namespace sluice::cuda
