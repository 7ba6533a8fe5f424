#include "backends/cuda/kernels/codecs.cuh"
#include "backends/cuda/kernels/launch.cuh"
#include "backends/cuda/kernels/launch.h"
#include "tensor/unpack.h"

namespace sluice::cuda {
namespace {

constexpr int kWarps = 4;

// One warp packs one tile.
__global__ void __launch_bounds__(32 * kWarps) pack_kernel(const __grid_constant__ PackJob job, int first_strip) {
  __shared__ Chunk chunks[kWarps][32];
  const int strip = first_strip + blockIdx.x;
  const int warp = warp_index();  // a shuffle, which would hang where only some lanes have a source
  const int k_tile = blockIdx.y * kWarps + warp;
  if (k_tile >= job.target.k_tiles) return;

  const int first_row = strip * kStripRows + lane_index() / 4 * 2;
  RowPair rows{.first_col = k_tile * kTileCols, .chunks = &chunks[warp][lane_index() / 4 * 4]};
#pragma unroll
  for (int which = 0; which < 2; ++which) {
    int source = job.interleave ? which : 0;
    int row = job.interleave ? first_row / 2 : first_row + which;
    while (!job.interleave && source + 1 < job.source_count && row >= job.sources[source].rows) {
      row -= job.sources[source++].rows;
    }
    rows.source[which] = row < job.sources[source].rows ? &job.sources[source] : nullptr;
    rows.row[which] = row;
  }

  // The four lanes of a pair of rows each unpack one of its chunks.
  const bool second = lane_index() % 4 >= 2;
  if (const MatrixView* source = second ? rows.source[1] : rows.source[0];
      source != nullptr && is_coded(source->format)) {
    unpack::chunks_at(&chunks[warp][lane_index()], *source, second ? rows.row[1] : rows.row[0],
                      2 * k_tile + lane_index() % 2, 1);
  }
  __syncwarp();

  with_codec(job.target.packing, [&](auto codec) {
    codec.encode(job.target.tiles + strip * job.target.strip_bytes() + k_tile * tile_bytes(job.target.packing), rows);
    if (k_tile != 0 || lane_index() % 4 != 0) return;
    for (int which = 0; which < 2; ++which) {
      const MatrixView* source = rows.source[which];
      job.target.row_scales[first_row + which] = source ? source->row_scale(rows.row[which]) * codec.kRowScale : 0;
    }
  });
}

}  // namespace

void pack(const PackJob& job, int first_strip, int strips, cudaStream_t stream) {
  pack_kernel<<<dim3(strips, ceil_div(job.target.k_tiles, kWarps)), 32 * kWarps, 0, stream>>>(job, first_strip);
  check(cudaGetLastError(), "packing weights");
}

}  // namespace sluice::cuda
