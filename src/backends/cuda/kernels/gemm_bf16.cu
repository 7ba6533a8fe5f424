#include "backends/cuda/kernels/wgmma/gemm.cuh"

namespace sluice::cuda {

void launch_bf16_gemm(const Gemm& gemm, const Queue& queue) { launch_wgmma_gemm<false>(gemm, queue); }

}  // namespace sluice::cuda
