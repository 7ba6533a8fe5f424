#include "backends/cuda/kernels/wgmma/gemm.cuh"

namespace sluice::cuda {

void launch_fp8_gemm(const Gemm& gemm, const Queue& queue) { launch_wgmma_gemm<true>(gemm, queue); }

}  // namespace sluice::cuda
