#include "backends/cuda/kernels/gemm.cuh"

namespace sluice::cuda {

void launch_wgmma_gemm(const Gemm& gemm, const Queue& queue) { launch_gemm<true>(gemm, queue); }

}  // namespace sluice::cuda
