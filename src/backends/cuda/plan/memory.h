#pragma once

#include <map>
#include <memory>
#include <span>
#include <string>
#include <vector>

#include "backends/cuda/kernels/copy.h"
#include "backends/cuda/kernels/packing.h"
#include "runtime/arena.h"
#include "runtime/backend.h"

namespace sluice::cuda {

// Hands out consecutive aligned pieces of a block of memory, which need not exist.
class Bump {
 public:
  explicit Bump(const void* base) : base_(reinterpret_cast<uintptr_t>(base)) {}

  template <typename T>
  T* take(int64_t count) {
    T* start = reinterpret_cast<T*>(base_ + size_);  // NOLINT(performance-no-int-to-ptr): a device address
    size_ += round_up(count * static_cast<int64_t>(sizeof(T)), kArenaAlignment);
    return start;
  }

  int64_t size() const { return size_; }

 private:
  uintptr_t base_;
  int64_t size_ = 0;
};

// The one allocation that holds everything an executor has on the device, and what to fill it with. Nothing in it ever
// moves, so no captured graph can go stale.
class DeviceMemory {
 public:
  struct Upload {
    std::byte* target;
    std::span<const std::byte> source;
  };

  DeviceMemory(const void* base, const Capacity& capacity) : bump_(base), capacity_(capacity) {}

  template <typename T>
  T* workspace(int64_t count) {
    return bump_.take<T>(count);
  }

  template <typename T>
  T* per_slot(int64_t count) {
    needs_.per_slot += count * static_cast<int64_t>(sizeof(T));
    return bump_.take<T>(count * capacity_.slots);
  }

  // The part of a slot that Step::state_copies copy.
  template <typename T>
  T* recurrent_state(int64_t count) {
    T* base = per_slot<T>(count);
    list_cache(reinterpret_cast<std::byte*>(base), count * static_cast<int64_t>(sizeof(T)), kSlots);
    return base;
  }

  std::byte* per_page(int64_t bytes, CacheKind pool) {
    (pool == kPages ? needs_.per_page : needs_.per_window_page) += bytes;
    list_cache(bump_.take<std::byte>(bytes * (pool == kPages ? capacity_.pages : capacity_.window_pages)), bytes, pool);
    return cache_arrays_.back().base;
  }

  // Null if there are none. `values` must last until they are uploaded.
  template <typename T>
  const T* array(const std::vector<T>& values) {
    return values.empty() ? nullptr : reinterpret_cast<const T*>(upload(std::as_bytes(std::span(values))));
  }

  const float* floats(const std::vector<float>& values) { return array(values); }

  template <typename T>
  const T* copy_of(const std::vector<T>& values) {
    return array(*keep(values));
  }

  using InputOrder = decltype(Matrix::input_order);
  using Sources = std::vector<const Matrix*>;

  // Packs each list of sources into one matrix; all get one shape and packing, and lie back to back. Sources that no
  // narrower packing holds, and all sources if `widen`, become bf16. A matrix that stands alone is packed once, however
  // often its name occurs.
  struct PackOptions {
    bool interleave = false;
    bool widen = false;
    InputOrder input_order;  // that the GEMM's input will have; sources with another become bf16
    bool padded = false;     // the GEMM's input will have zeros up to a whole tile; sources that need them become bf16
  };
  PackedMatrix pack(const std::vector<Sources>& matrices, const PackOptions& options);

  int64_t size() const { return bump_.size(); }
  MemoryNeeds needs() const;
  const std::vector<CacheArray>& cache_arrays() const { return cache_arrays_; }
  int64_t copied_bytes(CacheKind kind) const;  // of one page or one slot
  const std::vector<PackJob>& pack_jobs() const { return pack_jobs_; }
  const std::vector<Upload>& uploads() const { return uploads_; }

 private:
  std::byte* upload(std::span<const std::byte> bytes);
  const Matrix* as_multiplied(const Matrix* matrix, const PackOptions& options);

  template <typename T>
  const T* keep(T source) {
    return static_cast<const T*>(kept_.emplace_back(std::make_shared<T>(std::move(source))).get());
  }

  void list_cache(std::byte* base, int64_t entry_bytes, CacheKind kind) {
    cache_arrays_.push_back({base, static_cast<int>(entry_bytes), kind, copied_bytes(kind)});
  }

  Bump bump_;
  Capacity capacity_;
  MemoryNeeds needs_;
  std::vector<CacheArray> cache_arrays_;
  std::map<std::pair<std::string, Packing>, PackedMatrix> packed_alone_;
  std::vector<std::shared_ptr<const void>> kept_;  // sources that the program does not hold
  std::vector<PackJob> pack_jobs_;
  std::vector<Upload> uploads_;
};

}  // namespace sluice::cuda
