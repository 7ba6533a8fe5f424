#include "backends/cuda/plan/gemm_tiling.h"

#include <algorithm>
#include <bit>
#include <cmath>
#include <optional>

#include "backends/cuda/plan/gemm_costs.h"
#include "base/error.h"

namespace sluice::cuda {

namespace {

// A segment in a wider format than the largest gets fewer strips, so that all items take equally long.
int item_strips(const GemmProblem& problem, const GemmTiling& tiling, const PackedMatrix& segment) {
  const int equal = tiling.item_strips() * tile_bytes(problem.largest_segment().packing) / tile_bytes(segment.packing);
  return std::clamp(equal, 1, tiling.item_strips());
}

// Overlapping launches each take half of a multiprocessor's shared memory, less or more this much; see keep_apart.
constexpr int kSharedGranule = 128;
constexpr double kLaunchSeconds = 1.6e-6;

// Of one block's weights. Less starves memory; more only makes every other access queue.
constexpr double kBytesInFlight = 48 * 1024;

int residents(const Gpu& gpu, const GemmTiling& tiling) {
  return gpu.hopper ? gemm_blocks_per_multiprocessor(tiling.wgmma, tiling.tokens, tiling.warp_strips) : 1;
}

// Fills in the number of stages, if the tiling can run.
std::optional<GemmTiling> completed(const Gpu& gpu, const GemmProblem& problem, GemmTiling tiling) {
  const int k_tiles = problem.segments.front().k_tiles;
  tiling.stage_tiles = std::min(tiling.stage_tiles, k_tiles);
  if (tiling.splits > 1) {
    const int64_t outputs = tiling.split_outputs = static_cast<int>(output_items(problem, tiling) % tiling.blocks);
    if (outputs == 0 || problem.group_tokens > 0 || tiling.splits * tiling.stage_tiles > k_tiles ||
        outputs * tiling.splits > tiling.blocks) {
      return std::nullopt;
    }
  }

  int weight_bytes = 0;  // for each tile along K
  for (const PackedMatrix& segment : problem.segments) {
    weight_bytes = std::max(weight_bytes, item_strips(problem, tiling, segment) * tile_bytes(segment.packing));
  }
  tiling.stage_bytes = round_up(tiling.stage_input_bytes() + tiling.stage_tiles * weight_bytes, 1024);
  tiling.buffers_sums = !tiling.wgmma || tiling.splits > 1 || problem.residual;
  tiling.stages = 0;
  const int room = gpu.shared_bytes_per_block(residents(gpu, tiling)) - kSharedGranule - tiling.shared_bytes();
  tiling.stages = std::min(room / tiling.stage_bytes, kMaxGemmStages);
  const bool one_stage_in_all = tiling.stage_tiles == k_tiles && output_items(problem, tiling) <= tiling.blocks;
  const bool smallest_stage = tiling.stage_tiles * tiling.strip_warps() <= kGemmWarps;
  if (tiling.stages < (one_stage_in_all ? 1 : smallest_stage ? 2 : 3)) return std::nullopt;
  const int window = static_cast<int>(std::lround(kBytesInFlight / (tiling.stage_tiles * weight_bytes)));
  tiling.window = tiling.tensor_maps ? std::min(std::max(window, 2), tiling.stages) : tiling.stages;
  return tiling;
}

}  // namespace

const PackedMatrix& GemmProblem::largest_segment() const {
  return *std::ranges::max_element(segments, {}, &PackedMatrix::bytes);
}

int64_t output_items(const GemmProblem& problem, const GemmTiling& tiling) {
  int64_t items = 0;
  for (const PackedMatrix& segment : problem.segments) {
    items += ceil_div(segment.strips, item_strips(problem, tiling, segment));
  }
  return items * (problem.group_tokens > 0 ? problem.groups : ceil_div(problem.rows, tiling.tokens));
}

int expert_group_tokens(const Gpu& gpu, int rows, double mean) {
  // Two deviations above the mean: few experts then need a second group.
  const int most = std::min(rows, std::max(8, static_cast<int>(mean + 2 * std::sqrt(mean))));
  return std::min(static_cast<int>(std::bit_ceil(static_cast<unsigned>(most))), gpu.hopper ? 128 : 64);
}

std::vector<GemmTiling> candidate_tilings(const Gpu& gpu, const GemmProblem& problem) {
  const int whole = static_cast<int>(std::bit_ceil(static_cast<unsigned>(problem.rows)));
  std::vector<int> token_counts{problem.group_tokens > 0 ? problem.group_tokens : std::min(whole, 64)};
  if (problem.group_tokens == 0 && whole > 64) token_counts.push_back(128);

  std::vector<GemmTiling> tilings;
  for (const bool wgmma : {false, true}) {
    for (const int tokens : token_counts) {
      for (int strips = 1; gemm_exists(wgmma, tokens, strips) && (gpu.hopper || !wgmma); ++strips) {
        for (int warps = wgmma ? kGemmWarps : 1; warps <= kGemmWarps; warps *= 2) {
          for (const int splits : {1, 2, 3, 4, 5, 6, 8}) {
            for (const int rounds : {1, 2, 3, 4}) {
              const GemmTiling outline{.wgmma = wgmma,
                                       .tensor_maps = gpu.hopper,
                                       .tokens = tokens,
                                       .warp_strips = strips,
                                       .strip_warp_bits = std::countr_zero(static_cast<unsigned>(warps)),
                                       .splits = splits,
                                       .stage_tiles = rounds * kGemmWarps / warps,
                                       .blocks = gpu.multiprocessors};
              if (const auto tiling = completed(gpu, problem, outline)) tilings.push_back(*tiling);
            }
          }
        }
      }
    }
  }
  return tilings;
}

GemmTiling choose_tiling(const Gpu& gpu, const GemmProblem& problem) {
  const std::vector<GemmTiling> tilings = candidate_tilings(gpu, problem);
  if (tilings.empty()) fail("this GPU has too little shared memory for Sluice's GEMM; use --device cpu");
  return *std::ranges::min_element(tilings, {},
                                   [&](const GemmTiling& tiling) { return estimated_seconds(gpu, problem, tiling); });
}

void keep_apart(const Gpu& gpu, Gemm& gemm, Gemm* previous) {
  if (residents(gpu, gemm.tiling) == 1) return;
  if (previous == nullptr || previous->reserved_bytes == 0) {
    gemm.reserved_bytes = gpu.shared_bytes_per_block(2) + kSharedGranule;
  } else {
    previous->idle_cycles = static_cast<int>(kLaunchSeconds * gpu.clock_hz);
  }
}

int cycles_per_stage(const Gpu& gpu, const Gemm& gemm) {
  const GemmTiling& tiling = gemm.tiling;
  const int bytes =
      std::min(gemm.items * tiling.splits, tiling.blocks) * (tiling.stage_bytes - tiling.stage_input_bytes());
  return static_cast<int>(bytes / gpu.bytes_per_second * gpu.clock_hz);
}

void apply_tiling(Gemm& gemm, const GemmProblem& problem, const GemmTiling& tiling) {
  gemm.tiling = tiling;
  gemm.rows = problem.rows;
  gemm.segment_count = 0;
  gemm.items = 0;
  for (const PackedMatrix& weights : problem.segments) {
    GemmSegment& segment = gemm.segments[gemm.segment_count++];
    segment.weights = weights;
    segment.item_strips = item_strips(problem, tiling, weights);
    segment.items = ceil_div(weights.strips, segment.item_strips);
    gemm.items += segment.items;
  }
}

}  // namespace sluice::cuda
