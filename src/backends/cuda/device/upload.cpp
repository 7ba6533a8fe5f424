#include <algorithm>
#include <atomic>
#include <future>
#include <thread>
#include <utility>

#include "backends/cuda/device/handles.h"
#include "backends/cuda/device/upload.h"
#include "base/error.h"
#include "base/progress.h"
#include "tensor/rows.h"

// Threads take pieces of the mapped checkpoint in turn, and each sends its own through a pinned buffer to be packed on
// the GPU. Reading, copying and packing overlap between threads, and host memory stays at one buffer each.
namespace sluice::cuda {
namespace {

constexpr int64_t kPieceBytes = 8 << 20;
constexpr unsigned kMaxThreads = 12;

struct Piece {
  const PackJob* job;
  int first_strip, strips;
};

// The job of packing only a piece. Reads nothing.
PackJob job_of(const Piece& piece) {
  PackJob job = *piece.job;
  job.target.tiles += piece.first_strip * job.target.strip_bytes();
  job.target.row_scales += int64_t{piece.first_strip} * kStripRows;
  const int rows_per_strip = job.interleave ? kStripRows / 2 : kStripRows;
  int begin = piece.first_strip * rows_per_strip, end = begin + piece.strips * rows_per_strip;
  for (MatrixView& source : std::span(job.sources, job.source_count)) {
    const int rows = source.rows, first = std::clamp(begin, 0, rows);
    source = slice_rows(source, first, std::clamp(end, 0, rows) - first);
    if (!job.interleave) begin -= rows, end -= rows;
  }
  return job;
}

// At most. Rows that a source makes may bring a scale each.
int64_t staged_bytes(const PackJob& job) {
  int64_t bytes = 0;
  for (const MatrixView& source : std::span(job.sources, job.source_count)) {
    if (!source.synthetic()) bytes += source.bytes() + int64_t{4} * source.rows + 3 * kArenaAlignment;
  }
  return bytes;
}

class Uploader {
 public:
  explicit Uploader(int64_t buffer_bytes)
      : buffer_bytes_(buffer_bytes),
        host_(allocate_pinned<std::byte>(buffer_bytes)),
        device_(allocate_device<std::byte>(buffer_bytes)) {}

  void send(PackJob job, int strips) {
    int64_t used = 0;
    const auto stage = [&](const std::byte*& array, int64_t bytes) {
      if (bytes == 0) return;
      if (used + bytes > buffer_bytes_) fail("a source made larger rows than its matrix describes");
      if (used == 0) check(cudaEventSynchronize(copied_.get()), "copying weights");
      memcpy(host_.get() + used, array, bytes);
      array = device_.get() + std::exchange(used, used + round_up(bytes, kArenaAlignment));
    };
    for (MatrixView& source : std::span(job.sources, job.source_count)) {
      if (source.rows > 0) source = read_rows(source, 0, source.rows, rows_);
      if (source.rows == 0 || source.synthetic()) continue;
      stage(source.codes, source.code_bytes());
      stage(source.scales, source.scale_bytes());
      stage(source.zero_points, source.zero_point_bytes());
    }
    if (used > 0) {
      check(cudaMemcpyAsync(device_.get(), host_.get(), used, cudaMemcpyHostToDevice, stream_.get()),
            "copying weights");
      check(cudaEventRecord(copied_.get(), stream_.get()), "copying weights");
    }
    pack(job, 0, strips, stream_.get());
  }

  void finish() const { check(cudaStreamSynchronize(stream_.get()), "packing weights"); }

 private:
  Stream stream_ = make_stream();
  Event copied_ = make_event();
  int64_t buffer_bytes_;
  PinnedArray<std::byte> host_;
  DeviceArray<std::byte> device_;
  RowBuffer rows_;
};

}  // namespace

void upload_weights(const DeviceMemory& memory) {
  for (const DeviceMemory::Upload& upload : memory.uploads()) {
    check(cudaMemcpyAsync(upload.target, upload.source.data(), upload.source.size_bytes(), cudaMemcpyHostToDevice),
          "copying weights");
  }
  check(cudaDeviceSynchronize(), "copying weights");

  std::vector<Piece> pieces;
  int64_t buffer_bytes = 1, total_bytes = 0;
  for (const PackJob& job : memory.pack_jobs()) {
    const int all = job.target.strips;
    const int strips =
        staged_bytes(job) == 0 ? all : static_cast<int>(std::max<int64_t>(kPieceBytes / job.target.strip_bytes(), 1));
    for (int first = 0; first < all; first += strips) {
      const int64_t bytes =
          staged_bytes(job_of(pieces.emplace_back(Piece{&job, first, std::min(strips, all - first)})));
      buffer_bytes = std::max(buffer_bytes, bytes);
      total_bytes += bytes;
    }
  }

  ProgressBar progress("Loading weights", total_bytes);
  std::atomic<size_t> next = 0;
  const int64_t threads = std::clamp<int64_t>(total_bytes / (8 * kPieceBytes), 1,
                                              std::clamp(std::thread::hardware_concurrency(), 1U, kMaxThreads));
  std::vector<std::future<void>> workers;
  workers.reserve(threads);
  for (int i = 0; i < threads; ++i) {
    workers.push_back(std::async(std::launch::async, [&] {
      Uploader uploader(buffer_bytes);
      for (size_t index = next++; index < pieces.size(); index = next++) {
        const PackJob job = job_of(pieces[index]);
        uploader.send(job, pieces[index].strips);
        progress.advance(staged_bytes(job));
      }
      uploader.finish();
    }));
  }
  for (std::future<void>& worker : workers) worker.get();
}

}  // namespace sluice::cuda
