#include <cudaTypedefs.h>

#include "backends/cuda/kernels/tensor_maps.cuh"

namespace sluice::cuda {

CUtensorMap encode(const void* base, CUtensorMapDataType type, CUtensorMapSwizzle swizzle,
                   const Dimension (&dimensions)[4]) {
  static const auto encode_tiled = [] {
    void* function = nullptr;
    check(cudaGetDriverEntryPointByVersion("cuTensorMapEncodeTiled", &function, 12000, cudaEnableDefault),
          "finding the driver");
    return reinterpret_cast<PFN_cuTensorMapEncodeTiled_v12000>(function);
  }();
  cuuint64_t sizes[4], strides[4];
  cuuint32_t box[4], steps[4] = {1, 1, 1, 1};
  for (int i = 0; i < 4; ++i)
    sizes[i] = dimensions[i].size, strides[i] = dimensions[i].stride, box[i] = dimensions[i].box;
  CUtensorMap map;
  const CUresult result = encode_tiled(&map, type, 4, const_cast<void*>(base), sizes, strides + 1, box, steps,
                                       CU_TENSOR_MAP_INTERLEAVE_NONE, swizzle, CU_TENSOR_MAP_L2_PROMOTION_L2_128B,
                                       CU_TENSOR_MAP_FLOAT_OOB_FILL_NONE);
  check(result == CUDA_SUCCESS ? cudaSuccess : cudaErrorInvalidValue, "describing a matrix");
  return map;
}

CUtensorMap map_weights(const PackedMatrix& weights, int box_tiles, int box_strips) {
  const int bytes = tile_bytes(weights.packing);
  return encode(weights.tiles, CU_TENSOR_MAP_DATA_TYPE_UINT64, CU_TENSOR_MAP_SWIZZLE_NONE,
                {{bytes / 8, 8, bytes / 8},
                 {weights.k_tiles, bytes, box_tiles},
                 {weights.strips, weights.strip_bytes(), box_strips},
                 {weights.count, weights.bytes(), 1}});
}

GemmMaps make_maps(const Gemm& gemm) {
  const GemmTiling& tiling = gemm.tiling;
  GemmMaps maps{};
  for (int i = 0; i < gemm.segment_count && tiling.tensor_maps; ++i) {
    const GemmSegment& segment = gemm.segments[i];
    maps.weights[i] = map_weights(segment.weights, tiling.stage_tiles, segment.item_strips);
    if (!gemm.maps_output(segment)) continue;
    const int box_rows = wgmma_box_tokens(tiling.tokens), columns = gemm.output_box_columns();
    const int64_t row_bytes = 2 * segment.stride;
    maps.outputs[i] = encode(segment.output - box_rows * row_bytes, CU_TENSOR_MAP_DATA_TYPE_BFLOAT16,
                             columns == 64 ? CU_TENSOR_MAP_SWIZZLE_128B : CU_TENSOR_MAP_SWIZZLE_64B,
                             {{segment.width, 2, columns},
                              {box_rows, row_bytes, box_rows},
                              {gemm.rows + 1, row_bytes, 1},
                              {1, row_bytes, 1}});
  }
  if (gemm.maps_input()) {
    const int64_t panels = gemm.input_panels(), row_bytes = panels * kTileCols * 2;
    maps.input = encode(gemm.input, CU_TENSOR_MAP_DATA_TYPE_BFLOAT16, CU_TENSOR_MAP_SWIZZLE_128B,
                        {{kTileCols, 2, kTileCols},
                         {gemm.rows, row_bytes, tiling.tokens},
                         {panels, kTileCols * 2, tiling.fp8 ? 1 : tiling.stage_tiles},
                         {1, gemm.rows * row_bytes, 1}});
  }
  return maps;
}

void launch(const Gemm& gemm, const Queue& queue) {
  (!gemm.tiling.wgmma ? launch_mma_gemm : gemm.tiling.fp8 ? launch_fp8_gemm : launch_bf16_gemm)(gemm, queue);
}

}  // namespace sluice::cuda
