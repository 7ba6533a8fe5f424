#include "backends/cuda/plan/gemm_costs.h"

#include <algorithm>
#include <cmath>

namespace sluice::cuda {
namespace {

// In nanoseconds, fitted to what benchmarks/gemm_sweep measures on an H100. A fragment is one strip by eight tokens.
struct Costs {
  double nvfp4, fp8, bf16;  // for a warp to decode a tile
  double product;           // and to multiply it, per fragment
  double stage;
  double latency;     // of a stage's weights
  double drain;       // per KiB of the last stage, which nothing overlaps
  double ending;      // of an item
  double fragment;    // in the epilogue
  double join;        // of an item whose K is split
  double join_split;  // per split and fragment
};

const Costs& costs_of(const GemmTiling& tiling) {
  static constexpr Costs kFewRows{40, 65, 10, 20, 26, 918, 46, 862, 0, 2228, 71};
  static constexpr Costs kMma{13, 10, 18, 26, 126, 745, 58, 42, 324, 803, 82};
  static constexpr Costs kWgmma{31, 38, 15, 9, 147, 921, 62, 156, 121, 1551, 86};
  static constexpr Costs kManyRows{164, 175, 165, 1, 33, 1789, 0, 119, 99, 0, 197};
  if (tiling.wgmma) return tiling.tokens == 128 ? kManyRows : kWgmma;
  return tiling.tokens <= 8 ? kFewRows : kMma;
}

// A maximum that still feels the smaller term, since two limits never overlap perfectly.
double soft_max(double a, double b, double power) {
  return std::pow(std::pow(a, power) + std::pow(b, power), 1 / power);
}

}  // namespace

double estimated_seconds(const Gpu& gpu, const GemmProblem& problem, const GemmTiling& tiling) {
  const Costs& costs = costs_of(tiling);
  const PackedMatrix& weights = problem.largest_segment();
  const int64_t outputs = output_items(problem, tiling);
  const int token_tiles = ceil_div(tiling.tokens, 8), fragments = tiling.warp_strips * token_tiles;
  const double decode = weights.packing == Packing::nvfp4  ? costs.nvfp4
                        : weights.packing == Packing::bf16 ? costs.bf16
                                                           : costs.fp8;
  const double round = 2 * (tiling.warp_strips * decode + fragments * costs.product);  // two warps share a scheduler
  const bool preloaded = problem.group_tokens == 0 && outputs <= tiling.blocks && tiling.splits == 1 &&
                         tiling.stages * tiling.stage_tiles >= weights.k_tiles;
  const double stages_in_flight = std::max(std::min<double>(tiling.window, tiling.stages - 0.75), 0.5);

  const auto item = [&](int splits) {
    const int stages = ceil_div(ceil_div(weights.k_tiles, tiling.stage_tiles), splits);
    const int rounds =
        ceil_div(std::min(stages * tiling.stage_tiles, weights.k_tiles), kGemmWarps / tiling.strip_warps());
    const double loading = preloaded ? 0 : stages * costs.latency / stages_in_flight;
    const double join = splits > 1 ? costs.join + costs.join_split * splits * fragments : 0;
    return soft_max(stages * costs.stage + rounds * round, loading, 4) + costs.ending + costs.fragment * fragments +
           join;
  };
  const auto waves = static_cast<double>(ceil_div(outputs - tiling.split_outputs, tiling.blocks));
  const double busy = waves * item(1) + (tiling.splits > 1 ? item(tiling.splits) : 0);

  double bytes = 0;
  for (const PackedMatrix& segment : problem.segments) bytes += static_cast<double>(segment.bytes());
  const double memory = 1e9 * bytes * std::clamp(problem.groups, 1, weights.count) / gpu.bytes_per_second;
  const double drain =
      preloaded ? 0 : costs.drain * tiling.stage_tiles * tiling.item_strips() * tile_bytes(weights.packing) / 1024;
  // How many experts are reached varies, so the last wave of several is on average half empty.
  const double ragged = problem.group_tokens > 0 && outputs > 0.9 * tiling.blocks ? 0.3 * item(1) : 0;
  return 1e-9 * (soft_max(memory, busy, 3) + drain + ragged);
}

}  // namespace sluice::cuda
