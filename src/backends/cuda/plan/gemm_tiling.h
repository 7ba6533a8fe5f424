#pragma once

#include <vector>

#include "backends/cuda/gpu.h"
#include "backends/cuda/kernels/moe.h"

// Chooses how a GEMM is cut up, from its shape and formats alone.
namespace sluice::cuda {

// What blocks that split K need to join their sums: Gemm::split_sums, the largest item's for each, then Gemm::parts.
inline int64_t mma_sum_bytes(const Gpu& gpu) { return int64_t{gpu.multiprocessors} * 64 * kGemmWarps * kStripRows * 4; }

inline int64_t split_sum_bytes(const Gpu& gpu) {
  return mma_sum_bytes(gpu) + (gpu.hopper ? int64_t{gpu.multiprocessors} * 2 * kMostWgmmaSums * 4 : 0);
}

// Up to here `mma` keeps up with memory, and its launches overlap.
constexpr int kMostOverlappedRows = 16;

struct GemmProblem {
  std::vector<PackedMatrix> segments;
  int rows = 0;
  // For experts: the rows come in about `groups` groups of up to `group_tokens`.
  int group_tokens = 0;
  int groups = 0;
  bool residual = false;
  bool gathers = false;          // the input rows are not consecutive
  bool fp8 = false;              // the inputs are
  bool follows_experts = false;  // in a step of one sequence
  WgmmaShape warm{};             // the kernel that ran last, if any, whose code the multiprocessors still hold

  const PackedMatrix& largest_segment() const;
};

// Runs of strips by groups of tokens: the work items, were K not split.
int64_t output_items(const GemmProblem& problem, const GemmTiling& tiling);

// The group size for experts that get `mean` of a step's `rows` tokens each.
int expert_group_tokens(const Gpu& gpu, int rows, double mean, bool fp8);

std::vector<GemmTiling> candidate_tilings(const Gpu& gpu, const GemmProblem& problem);
GemmTiling choose_tiling(const Gpu& gpu, const GemmProblem& problem);

// Two blocks of one launch on one multiprocessor halve its speed, and the hardware puts them there whenever both fit.
// So a GEMM reserves just over half of the shared memory. One that directly follows such a GEMM takes just under half
// instead, in order to overlap it, and finds one place on each multiprocessor because even idle blocks stay a while.
void keep_apart(const Gpu& gpu, Gemm& gemm, Gemm* previous);

// Sets the stages, and keeps the blocks apart in the same way.
void fit_experts(const Gpu& gpu, Experts& experts, Gemm* previous);

// What the `blocks` of a launch fetch of a GEMM's weights ahead of it, if they are large enough to matter.
Prefetch prefetch_of(const Gpu& gpu, const GemmProblem& next, int blocks);

// What memory takes to fill one stage of every block.
int cycles_per_stage(const Gpu& gpu, const Gemm& gemm);

// Sets the tiling and, of each segment, the weights and their cut into items.
void apply_tiling(Gemm& gemm, const GemmProblem& problem, const GemmTiling& tiling);

}  // namespace sluice::cuda
