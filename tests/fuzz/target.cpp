#include "target.h"

#include <sys/mman.h>
#include <unistd.h>

#include <cstdint>
#include <cstdio>
#include <cstdlib>
#include <fstream>

#include "base/error.h"

namespace sluice::fuzz {

void check(bool holds, const char* claim) {
  if (holds) return;
  std::fprintf(stderr, "It is false that %s\n", claim);
  std::abort();
}

std::filesystem::path file_with(std::string_view name, std::string_view bytes) {
  const std::filesystem::path path = std::filesystem::path("scratch") / name;
  create_directories(path.parent_path());
  std::filesystem::remove(path);
  std::ofstream(path, std::ios::binary) << bytes;
  return path;
}

}  // namespace sluice::fuzz

extern "C" {

int LLVMFuzzerTestOneInput(const uint8_t* data, size_t size) {
  try {
    sluice::fuzz::run({reinterpret_cast<const char*>(data), size});
  } catch (const sluice::Error&) {
  }
  return 0;
}

// The linker sends the mapping of files here. They go to the heap, since ASan cannot see a read past a mapping's end.
void* __real_mmap(void* address, size_t size, int protection, int flags, int descriptor, off_t offset);

void* __wrap_mmap(void* address, size_t size, int protection, int flags, int descriptor, off_t offset) {
  if (descriptor < 0) return __real_mmap(address, size, protection, flags, descriptor, offset);
  void* bytes = std::malloc(size);
  return pread(descriptor, bytes, size, offset) == static_cast<ssize_t>(size) ? bytes : MAP_FAILED;
}

int __wrap_munmap(void* address, size_t /*size*/) {
  std::free(address);
  return 0;
}

int __wrap_madvise(void* /*address*/, size_t /*size*/, int /*advice*/) { return 0; }
}
