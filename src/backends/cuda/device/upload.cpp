#include <algorithm>
#include <atomic>
#include <future>
#include <thread>
#include <utility>

#include "backends/cuda/device/handles.h"
#include "backends/cuda/device/upload.h"
#include "base/progress.h"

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

// Calls visit(source, first_row, rows) for the rows of each source that a piece holds.
template <typename Job, typename Visit>
void for_each_part(Job& job, const Piece& piece, Visit visit) {
  const int rows_per_strip = job.interleave ? kStripRows / 2 : kStripRows;
  int begin = piece.first_strip * rows_per_strip, end = begin + piece.strips * rows_per_strip;
  for (auto& source : std::span(job.sources, job.source_count)) {
    const int first = std::max(begin, 0), last = std::min(end, source.rows);
    if (first < last && !source.synthetic()) visit(source, first, last - first);
    if (!job.interleave) begin -= source.rows, end -= source.rows;
  }
}

// The stored bytes that some rows need, as offsets into the codes and the scales.
struct Extent {
  int64_t first_code, code_bytes, first_scale, scale_bytes;

  Extent(const MatrixView& source, int first, int rows) {
    const int64_t row_codes = source.code_bytes() / source.rows;
    first_code = first * row_codes, code_bytes = rows * row_codes;
    const bool sliced = source.format == WeightFormat::nvfp4;  // the other scales are few
    const int64_t row_scales = source.scale_bytes() / source.rows;
    first_scale = sliced ? first * row_scales : 0, scale_bytes = sliced ? rows * row_scales : source.scale_bytes();
  }
};

int64_t staged_bytes(const Piece& piece) {
  int64_t bytes = 0;
  for_each_part(*piece.job, piece, [&](const MatrixView& source, int first, int rows) {
    const Extent extent(source, first, rows);
    bytes += round_up(extent.code_bytes, kArenaAlignment) + round_up(extent.scale_bytes, kArenaAlignment);
  });
  return bytes;
}

class Uploader {
 public:
  explicit Uploader(int64_t buffer_bytes)
      : host_(allocate_pinned<std::byte>(buffer_bytes)), device_(allocate_device<std::byte>(buffer_bytes)) {}

  void send(const Piece& piece) {
    PackJob job = *piece.job;
    int64_t used = 0;
    // Returns where the whole array would start on the device.
    const auto stage = [&](const std::byte* array, int64_t first, int64_t bytes) -> const std::byte* {
      if (bytes == 0) return nullptr;
      if (used == 0) check(cudaEventSynchronize(copied_.get()), "copying weights");
      memcpy(host_.get() + used, array + first, bytes);
      return device_.get() + std::exchange(used, used + round_up(bytes, kArenaAlignment)) - first;
    };
    for_each_part(job, piece, [&](MatrixView& source, int first, int rows) {
      const Extent extent(source, first, rows);
      source.codes = stage(source.codes, extent.first_code, extent.code_bytes);
      source.scales = stage(source.scales, extent.first_scale, extent.scale_bytes);
    });
    if (used > 0) {
      check(cudaMemcpyAsync(device_.get(), host_.get(), used, cudaMemcpyHostToDevice, stream_.get()),
            "copying weights");
      check(cudaEventRecord(copied_.get(), stream_.get()), "copying weights");
    }
    pack(job, piece.first_strip, piece.strips, stream_.get());
  }

  void finish() const { check(cudaStreamSynchronize(stream_.get()), "packing weights"); }

 private:
  Stream stream_ = make_stream();
  Event copied_ = make_event();
  PinnedArray<std::byte> host_;
  DeviceArray<std::byte> device_;
};

}  // namespace

void upload_weights(const DeviceMemory& memory) {
  for (const DeviceMemory::FloatUpload& upload : memory.float_uploads()) {
    check(cudaMemcpyAsync(upload.target, upload.source.data(), upload.source.size_bytes(), cudaMemcpyHostToDevice),
          "copying weights");
  }
  check(cudaDeviceSynchronize(), "copying weights");

  std::vector<Piece> pieces;
  int64_t buffer_bytes = 1, total_bytes = 0;
  for (const PackJob& job : memory.pack_jobs()) {
    const int all = job.target.strips;
    const int strips = job.sources[0].synthetic()
                           ? all
                           : static_cast<int>(std::max<int64_t>(kPieceBytes / job.target.strip_bytes(), 1));
    for (int first = 0; first < all; first += strips) {
      const int64_t bytes = staged_bytes(pieces.emplace_back(Piece{&job, first, std::min(strips, all - first)}));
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
        uploader.send(pieces[index]);
        progress.advance(staged_bytes(pieces[index]));
      }
      uploader.finish();
    }));
  }
  for (std::future<void>& worker : workers) worker.get();
}

}  // namespace sluice::cuda
