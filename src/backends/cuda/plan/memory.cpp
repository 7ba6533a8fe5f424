#include "backends/cuda/plan/memory.h"

#include "base/error.h"
#include "tensor/excerpt.h"

namespace sluice::cuda {

std::byte* DeviceMemory::upload(std::span<const std::byte> bytes) {
  auto* target = bump_.take<std::byte>(std::ssize(bytes));
  needs_.weights += std::ssize(bytes);
  uploads_.push_back({target, bytes});
  return target;
}

const float* DeviceMemory::floats(const std::vector<float>& values) {
  return reinterpret_cast<const float*>(upload(std::as_bytes(std::span(values))));
}

const int32_t* DeviceMemory::integers(const std::vector<int32_t>& values) {
  return reinterpret_cast<const int32_t*>(upload(std::as_bytes(std::span(values))));
}

const Matrix* DeviceMemory::in_order(const Matrix* matrix, const InputOrder& order) {
  if (matrix->input_order == order) return matrix;
  return reordered_.emplace_back(std::make_shared<const Matrix>(reordered(*matrix, order))).get();
}

PackedMatrix DeviceMemory::pack(const std::vector<Sources>& matrices, const PackOptions& options) {
  const Matrix& first = *matrices.front().front();
  if (first.cols % kTileCols != 0) {
    fail("{} has {} columns, and the GPU kernels need a multiple of {}; use --device cpu", first.name, first.cols,
         kTileCols);
  }
  PackedMatrix packed{.k_tiles = first.cols / kTileCols};
  std::vector<const MatrixView*> views;
  bool widen = options.widen;
  for (const Sources& sources : matrices) {
    if (sources.size() > kMaxPackSources)
      fail("{} is one of more than {} shards of one value", first.name, kMaxPackSources);
    int rows = 0;
    for (const Matrix* source : sources) {
      // A strip has one block scale for its even rows and one for its odd rows.
      widen |= source->format == WeightFormat::fp8_block && !options.interleave && rows % kStripRows != 0;
      views.push_back(in_order(source, options.input_order));
      rows += source->rows;
    }
    packed.strips = ceil_div(rows, kStripRows);
  }
  packed.packing = widen ? Packing::bf16 : packing_of(views);

  const bool alone = views.size() == 1 && !options.input_order;
  const std::pair key{first.name, packed.packing};
  if (const auto known = packed_alone_.find(key); alone && known != packed_alone_.end()) return known->second;

  const int64_t before = bump_.size(), count = packed.count = static_cast<int>(matrices.size());
  packed.tiles = bump_.take<std::byte>(count * packed.bytes());
  packed.row_scales = bump_.take<float>(count * packed.strips * kStripRows);
  needs_.weights += bump_.size() - before;
  auto view = views.begin();
  for (int i = 0; i < count; ++i) {
    PackJob& job = pack_jobs_.emplace_back(PackJob{.target = packed[i], .interleave = options.interleave});
    while (job.source_count < std::ssize(matrices[i])) job.sources[job.source_count++] = **view++;
  }
  if (alone) packed_alone_[key] = packed;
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
