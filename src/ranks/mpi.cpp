#include "ranks/mpi.h"

#include <algorithm>
#include <array>
#include <utility>

#include "base/error.h"
#include "base/library.h"

namespace sluice::ranks {
namespace {

// The part of Open MPI's binary interface that the library's major version, 40, fixes. Its handles are addresses, and
// its header would name them as symbols for the linker. Errors end the job, so no result needs checking.
struct OpenMpi {
  using Handle = void*;
  using Status = std::array<int64_t, 4>;

  static constexpr int kThreadMultiple = 3, kSharedMemory = 0;
  const void* const in_place = reinterpret_cast<void*>(1);  // NOLINT(performance-no-int-to-ptr)

  Library library{"libmpi.so.40", "several ranks need Open MPI: apt install openmpi-bin", /*global=*/true};
  Handle world = library["ompi_mpi_comm_world"], no_info = library["ompi_mpi_info_null"];
  Handle byte = library["ompi_mpi_byte"], f32 = library["ompi_mpi_float"], plus = library["ompi_mpi_op_sum"];

  int (*init)(int*, char***, int, int*) = library["MPI_Init_thread"];
  int (*finalize)() = library["MPI_Finalize"];
  int (*rank)(Handle, int*) = library["MPI_Comm_rank"];
  int (*size)(Handle, int*) = library["MPI_Comm_size"];
  int (*split)(Handle, int, int, Handle*) = library["MPI_Comm_split"];
  int (*split_type)(Handle, int, int, Handle, Handle*) = library["MPI_Comm_split_type"];
  int (*all_reduce)(const void*, void*, int, Handle, Handle, Handle) = library["MPI_Allreduce"];
  int (*all_gather)(const void*, int, Handle, void*, int, Handle, Handle) = library["MPI_Allgather"];
  int (*broadcast)(void*, int, Handle, int, Handle) = library["MPI_Bcast"];
  int (*start_barrier)(Handle, Handle*) = library["MPI_Ibarrier"];
  int (*start_send)(const void*, int, Handle, int, int, Handle, Handle*) = library["MPI_Isend"];
  int (*test)(Handle*, int*, Status*) = library["MPI_Test"];
  int (*probe)(int, int, Handle, int*, Status*) = library["MPI_Iprobe"];
  int (*count)(const Status*, Handle, int*) = library["MPI_Get_count"];
  int (*receive)(void*, int, Handle, int, int, Handle, Status*) = library["MPI_Recv"];
};

const OpenMpi& mpi() {
  static const auto* loaded = new OpenMpi;  // threads may still be in it as the process exits
  return *loaded;
}

int ask(int (*question)(void*, int*), void* handle) {
  int answer = 0;
  question(handle, &answer);
  return answer;
}

int as_count(int64_t count) {
  if (!std::in_range<int>(count)) fail("a step is too large for MPI: lower --max-num-batched-tokens");
  return static_cast<int>(count);
}

bool has_ended(void*& request) {
  int ended = 0;
  mpi().test(&request, &ended, nullptr);
  return ended != 0;
}

}  // namespace

std::shared_ptr<Communicator> Communicator::start() {
  int threads = 0;
  mpi().init(nullptr, nullptr, OpenMpi::kThreadMultiple, &threads);
  if (threads < OpenMpi::kThreadMultiple) fail("this Open MPI was built without MPI_THREAD_MULTIPLE");
  return std::make_shared<Communicator>(mpi().world);
}

void Communicator::finish() { mpi().finalize(); }

Communicator::Communicator(void* handle) : Group(ask(mpi().rank, handle), ask(mpi().size, handle)), handle_(handle) {}

std::shared_ptr<Communicator> Communicator::split(int colour) const {
  void* part = nullptr;
  mpi().split(handle_, colour, rank, &part);
  return std::make_shared<Communicator>(part);
}

std::shared_ptr<Communicator> Communicator::neighbours() const {
  void* part = nullptr;
  mpi().split_type(handle_, OpenMpi::kSharedMemory, rank, mpi().no_info, &part);
  return std::make_shared<Communicator>(part);
}

void Communicator::sum(const void* input, void* output, int64_t count, DType dtype, void* /*stream*/) {
  if (dtype != DType::f32) fail("MPI cannot add {}", name_of(dtype));
  mpi().all_reduce(input == output ? mpi().in_place : input, output, as_count(count), mpi().f32, mpi().plus, handle_);
}

void Communicator::broadcast(void* data, int64_t bytes, int root, void* /*stream*/) {
  mpi().broadcast(data, as_count(bytes), mpi().byte, root, handle_);
}

void Communicator::gather(void* all, int64_t bytes, void* /*stream*/) {
  mpi().all_gather(mpi().in_place, 0, mpi().byte, all, as_count(bytes), mpi().byte, handle_);
}

Communicator::Progress Communicator::send(int to, int tag, std::string message) const {
  auto* sent = new std::string(std::move(message));
  void* request = nullptr;
  mpi().start_send(sent->data(), as_count(std::ssize(*sent)), mpi().byte, to, tag, handle_, &request);
  return [request, sent]() mutable {
    if (sent != nullptr && has_ended(request)) delete std::exchange(sent, nullptr);
    return sent == nullptr;
  };
}

Communicator::Progress Communicator::barrier() const {
  void* request = nullptr;
  mpi().start_barrier(handle_, &request);
  return [request]() mutable { return has_ended(request); };
}

std::optional<std::string> Communicator::receive(int from, int tag) const {
  int arrived = 0, bytes = 0;
  OpenMpi::Status status{};
  // A probe that finds nothing reads the network only afterwards.
  for (int i = 0; i < 2 && arrived == 0; ++i) mpi().probe(from, tag, handle_, &arrived, &status);
  if (arrived == 0) return std::nullopt;
  mpi().count(&status, mpi().byte, &bytes);
  std::string message(bytes, '\0');
  mpi().receive(message.data(), bytes, mpi().byte, from, tag, handle_, nullptr);
  return message;
}

}  // namespace sluice::ranks
