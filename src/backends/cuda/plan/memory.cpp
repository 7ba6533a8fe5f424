#include "backends/cuda/plan/memory.h"

#include "backends/cuda/plan/lacks.h"
#include "base/error.h"
#include "tensor/excerpt.h"

namespace sluice::cuda {

std::byte* DeviceMemory::upload(std::span<const std::byte> bytes) {
  auto* target = bump_.take<std::byte>(std::ssize(bytes));
  needs_.weights += std::ssize(bytes);
  uploads_.push_back({target, bytes});
  return target;
}

const Matrix* DeviceMemory::as_multiplied(const Matrix* matrix, const PackOptions& options) {
  if (matrix->input_order != options.input_order) return keep(reordered(*matrix, options.input_order));
  return matrix->cols % kTileCols == 0 ? matrix : keep(columns_of(*matrix, 0, round_up(matrix->cols, kTileCols)));
}

PackedMatrix DeviceMemory::pack(const std::vector<Sources>& matrices, const PackOptions& options) {
  const Matrix& first = *matrices.front().front();
  for (const Matrix* source : matrices.front()) {
    if (source->cols % kTileCols != 0 &&
        (!options.padded || source->cols % 4 != 0 || options.input_order || source->input_order))
      lacks("matrix like {}, whose {} columns are no multiple of {}", source->name, source->cols, kTileCols);
  }
  PackedMatrix packed{.k_tiles = ceil_div(first.cols, kTileCols)};
  std::vector<const MatrixView*> views;
  bool widen = options.widen;
  for (const Sources& sources : matrices) {
    if (sources.size() > kMaxPackSources)
      fail("{} is one of more than {} shards of one value", first.name, kMaxPackSources);
    int rows = 0;
    for (const Matrix* source : sources) {
      // A strip has one block scale for its even rows and one for its odd rows.
      widen |= source->format == WeightFormat::fp8_block && !options.interleave && rows % kStripRows != 0;
      views.push_back(as_multiplied(source, options));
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

int64_t DeviceMemory::copied_bytes(CacheKind kind) const {
  int64_t bytes = 0;
  for (const CacheArray& array : cache_arrays_) bytes += array.kind == kind ? array.entry_bytes : 0;
  return bytes;
}

MemoryNeeds DeviceMemory::needs() const {
  MemoryNeeds needs = needs_;
  needs.workspace = size() - needs.weights - needs.per_slot * capacity_.slots - needs.per_page * capacity_.pages -
                    needs.per_window_page * capacity_.window_pages;
  return needs;
}

}  // namespace sluice::cuda
