#include "backends/cuda/kernels/gemm.cuh"

namespace sluice::cuda {

void launch(const Gemm& gemm, const Queue& queue) {
  if (gemm.tiling.wgmma) return launch_wgmma_gemm(gemm, queue);
  launch_gemm<false>(gemm, queue);
}

}  // namespace sluice::cuda
