#include "backends/cpu/reservation.h"

#include <sys/mman.h>

#include "base/error.h"

namespace sluice::cpu {
namespace {

constexpr size_t kHugePageBytes = 2 << 20;

}  // namespace

Reservation::Reservation(int64_t bytes)
    : mapped_bytes_(bytes + kHugePageBytes),
      mapping_(
          mmap(nullptr, mapped_bytes_, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE, -1, 0)) {
  if (mapping_ == MAP_FAILED) {
    fail("cannot reserve {} of memory; raise `ulimit -v`, or lower --max-model-len", human_bytes(bytes));
  }
  data_ = static_cast<std::byte*>(mapping_) + -reinterpret_cast<uintptr_t>(mapping_) % kHugePageBytes;
  madvise(data_, bytes, MADV_HUGEPAGE);
}

Reservation::~Reservation() { munmap(mapping_, mapped_bytes_); }

}  // namespace sluice::cpu
