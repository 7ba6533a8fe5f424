#pragma once

#include "backends/cuda/kernels/copy.h"
#include "backends/cuda/kernels/gemm.h"
#include "backends/cuda/kernels/queue.h"

// What the host starts, beside the launches that the headers of launches.h declare.
namespace sluice::cuda {

struct Patch;

void launch(const Gemm& arguments, const Queue& queue);
void launch(const RoundInputs& arguments, const Queue& queue);
void launch(const RoundWeights& arguments, const Queue& queue);

// Packs strips [first_strip, first_strip + strips) from sources that are synthetic or on the device.
void pack(const PackJob& job, int first_strip, int strips, cudaStream_t stream);

void apply_patches(const Patch* patches, int count, cudaStream_t stream);
void apply_copies(const CopyBatch& batch, const CacheArray* arrays, int array_count, cudaStream_t stream);

// The architecture (90 for Hopper) of the kernels that this build has for the GPU, or 0 if it has none.
int compiled_architecture();

}  // namespace sluice::cuda
