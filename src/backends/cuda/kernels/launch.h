#pragma once

#include "backends/cuda/kernels/copy.h"
#include "backends/cuda/kernels/launches.h"
#include "backends/cuda/kernels/queue.h"

namespace sluice::cuda {

void launch(const BeginStep& arguments, const Queue& queue);
void launch(const Embed& arguments, const Queue& queue);
void launch(const Join& arguments, const Queue& queue);
void launch(const Stage& arguments, const Queue& queue);
void launch(const ReorderInputs& arguments, const Queue& queue);
void launch(const Gemm& arguments, const Queue& queue);
void launch(const RoundInputs& arguments, const Queue& queue);
void launch(const RoundWeights& arguments, const Queue& queue);
void launch(const Route& arguments, const Queue& queue);
void launch(const Combine& arguments, const Queue& queue);
void launch(const AttentionDecode& arguments, const Queue& queue);
void launch(const AttentionMerge& arguments, const Queue& queue);
void launch(const AttentionPrepare& arguments, const Queue& queue);
void launch(const AttentionPrefill& arguments, const Queue& queue);
void launch(const AttentionStore& arguments, const Queue& queue);
void launch(const GdnDecode& arguments, const Queue& queue);
void launch(const GdnPrefill& arguments, const Queue& queue);
void launch(const Sample& arguments, const Queue& queue);

// Packs strips [first_strip, first_strip + strips) from sources that are synthetic or on the device.
void pack(const PackJob& job, int first_strip, int strips, cudaStream_t stream);

void apply_patches(const Patch* patches, int count, cudaStream_t stream);
void apply_copies(const CopyBatch& batch, const CacheArray* arrays, int array_count, cudaStream_t stream);

// The architecture (90 for Hopper) of the kernels that this build has for the GPU, or 0 if it has none.
int compiled_architecture();

}  // namespace sluice::cuda
