#include "backends/cuda/plan/memory.h"

#include "base/error.h"

namespace sluice::cuda {

const float* DeviceMemory::floats(const std::vector<float>& values) {
  auto* target = bump_.take<float>(std::ssize(values));
  needs_.weights += std::ssize(values) * 4;
  float_uploads_.push_back({target, values});
  return target;
}

PackedMatrix DeviceMemory::pack(const std::vector<Sources>& matrices, PackOptions options) {
  const Matrix& first = *matrices.front().front();
  const bool alone = matrices.size() == 1 && matrices.front().size() == 1;
  if (const auto known = packed_alone_.find(first.name); alone && known != packed_alone_.end()) return known->second;
  if (first.cols % kTileCols != 0) {
    fail("{} has {} columns, and the GPU kernels need a multiple of {}; use --device cpu", first.name, first.cols,
         kTileCols);
  }
  PackedMatrix packed{.packing = options.widen ? Packing::bf16 : packing_of(first.format),
                      .k_tiles = first.cols / kTileCols};
  for (const Sources& sources : matrices) {
    if (sources.size() > kMaxPackSources)
      fail("{} is one of more than {} shards of one value", first.name, kMaxPackSources);
    int rows = 0;
    for (const Matrix* source : sources) {
      // A strip has one block scale for its even rows and one for its odd rows.
      const bool straddles = packed.packing == Packing::fp8_block && !options.interleave && rows % kStripRows != 0;
      if (packing_of(source->format) != packed.packing || straddles) packed.packing = Packing::bf16;
      rows += source->rows;
    }
    packed.strips = ceil_div(rows, kStripRows);
  }

  const int64_t before = bump_.size(), count = packed.count = static_cast<int>(matrices.size());
  packed.tiles = bump_.take<std::byte>(count * packed.bytes());
  packed.row_scales = bump_.take<float>(count * packed.strips * kStripRows);
  needs_.weights += bump_.size() - before;
  for (int i = 0; i < count; ++i) {
    PackJob& job = pack_jobs_.emplace_back(PackJob{.target = packed[i], .interleave = options.interleave});
    for (const Matrix* source : matrices[i]) job.sources[job.source_count++] = static_cast<const MatrixView&>(*source);
  }
  if (alone) packed_alone_[first.name] = packed;
  return packed;
}

int64_t DeviceMemory::copied_bytes(bool paged) const {
  int64_t bytes = 0;
  for (const CacheArray& array : cache_arrays_) bytes += array.paged == paged ? array.entry_bytes : 0;
  return bytes;
}

MemoryNeeds DeviceMemory::needs() const {
  MemoryNeeds needs = needs_;
  needs.workspace = size() - needs.weights - needs.per_slot * capacity_.slots - needs.per_page * capacity_.pages;
  return needs;
}

}  // namespace sluice::cuda
