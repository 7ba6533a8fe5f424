#pragma once

#include <cstddef>
#include <cstdint>

namespace sluice::cpu {

constexpr int64_t kCacheLineBytes = 64;

// Zeroed address space that takes memory, in huge pages, only where it is touched.
class Reservation {
 public:
  explicit Reservation(int64_t bytes);
  Reservation(const Reservation&) = delete;
  Reservation& operator=(const Reservation&) = delete;
  ~Reservation();

  std::byte* data() const { return data_; }

 private:
  size_t mapped_bytes_;
  void* mapping_;
  std::byte* data_;
};

}  // namespace sluice::cpu
