#include "ranks/nccl.h"

#include <array>
#include <cstddef>

#include "base/error.h"
#include "base/library.h"

namespace sluice::ranks {
namespace {

// The part of the binary interface of NCCL 2 that Sluice uses. Declaring it here keeps NCCL out of the build.
struct Nccl {
  using Id = std::array<char, 128>;
  enum Type : int { bytes = 0, f32 = 7, bf16 = 9 };
  static constexpr int kSum = 0;

  Library library{"libnccl.so.2",
                  "several GPUs need NCCL: apt install libnccl2, or put the lib folder of PyPI's nvidia-nccl-cu13 on "
                  "LD_LIBRARY_PATH"};
  int (*make_id)(Id*) = library["ncclGetUniqueId"];
  int (*join)(void**, int, Id, int) = library["ncclCommInitRank"];
  int (*all_reduce)(const void*, void*, size_t, Type, int, void*, void*) = library["ncclAllReduce"];
  int (*broadcast)(const void*, void*, size_t, Type, int, void*, void*) = library["ncclBroadcast"];
  int (*all_gather)(const void*, void*, size_t, Type, void*, void*) = library["ncclAllGather"];
  const char* (*describe)(int) = library["ncclGetErrorString"];
  const char* (*last_error)(void*) = library["ncclGetLastError"];

  void check(int result) const {
    if (result != 0) fail("NCCL failed: {}. {}", describe(result), last_error(nullptr));
  }
};

// It lasts as long as the process: to destroy a communicator, NCCL waits for its peers and for every graph that uses
// it.
class GpuGroup final : public Group {
 public:
  explicit GpuGroup(Group& hosts) : Group(hosts.rank, hosts.size) {
    Nccl::Id id{};
    if (rank == 0) nccl_.check(nccl_.make_id(&id));
    hosts.broadcast(id.data(), sizeof id, 0, nullptr);
    nccl_.check(nccl_.join(&handle_, size, id, rank));
  }

  void sum(const void* input, void* output, int64_t count, DType dtype, void* stream) override {
    if (dtype != DType::f32 && dtype != DType::bf16) fail("NCCL cannot add {}", name_of(dtype));
    const Nccl::Type type = dtype == DType::f32 ? Nccl::f32 : Nccl::bf16;
    nccl_.check(nccl_.all_reduce(input, output, count, type, Nccl::kSum, handle_, stream));
  }

  void broadcast(void* data, int64_t bytes, int root, void* stream) override {
    nccl_.check(nccl_.broadcast(data, data, bytes, Nccl::bytes, root, handle_, stream));
  }

  void gather(void* all, int64_t bytes, void* stream) override {
    const std::byte* own = static_cast<std::byte*>(all) + rank * bytes;
    nccl_.check(nccl_.all_gather(own, all, bytes, Nccl::bytes, handle_, stream));
  }

 private:
  Nccl nccl_;
  void* handle_ = nullptr;
};

}  // namespace

std::shared_ptr<Group> join_gpus(Group& hosts) { return std::make_shared<GpuGroup>(hosts); }

}  // namespace sluice::ranks
