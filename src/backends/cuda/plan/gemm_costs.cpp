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
  double crowded;     // if it needs nearly all multiprocessors, some of which the launch before still holds
};

const Costs& costs_of(const GemmProblem& problem, const GemmTiling& tiling) {
  static constexpr Costs kExperts{37, 17, 10, 7, 183, 1612, 14, 1313, 1, 0, 0, 0};
  static constexpr Costs kFewRows{40, 65, 10, 20, 26, 918, 46, 862, 0, 2228, 71, 0};
  static constexpr Costs kAfterExperts{40, 65, 10, 20, 100, 918, 46, 862, 100, 2228, 71, 2000};
  static constexpr Costs kMma{13, 10, 18, 26, 126, 745, 58, 42, 324, 803, 82, 0};
  if (problem.follows_experts && tiling.tokens <= 4) return kAfterExperts;
  return tiling.tokens > 8 ? kMma : problem.group_tokens > 0 ? kExperts : kFewRows;
}

// A maximum that still feels the smaller term, since two limits never overlap perfectly.
double soft_max(double a, double b, double power) {
  return std::pow(std::pow(a, power) + std::pow(b, power), 1 / power);
}

double weight_bytes(const GemmProblem& problem) {
  double bytes = 0;
  for (const PackedMatrix& segment : problem.segments) bytes += static_cast<double>(segment.bytes());
  return bytes * std::clamp(problem.groups, 1, problem.segments.front().count);
}

// The same for `wgmma`. A quad is a warpgroup's four tiles, and a sum one output of one item.
struct WgmmaCosts {
  double product, fp8_product;        // of a quad, per token
  double decode4, decode8, decode16;  // of a quad, by the bits of a weight
  double by_token;                    // what products add to that
  double two_groups;                  // the factor by which two warpgroups decode more slowly than four
  double two_strips;                  // and by which products of two strips by fewer tokens are slower
  double stage;
  double bytes;                             // that reach a block in a nanosecond
  double ending, ending_sum, residual_sum;  // of an item
  double part, part_sum, join;              // of splitting K through memory
  double long_join;                         // of more parts than a warp loads at once
  double cluster, cluster_block;            // and within a cluster
  double exposed;                           // of a split, what memory cannot be kept busy through
  double wide_split;                        // and what that takes more with two strips to a warp
  double start;
};

constexpr WgmmaCosts kWgmma{.product = 1.05,
                            .fp8_product = 0.66,
                            .decode4 = 60.5,
                            .decode8 = 87.8,
                            .decode16 = 98.9,
                            .by_token = 0.464,
                            .two_groups = 1.32,
                            .two_strips = 1.08,
                            .stage = 85.1,
                            .bytes = 102,
                            .ending = 90.1,
                            .ending_sum = 0.0647,
                            .residual_sum = 0.0981,
                            .part = 1630,
                            .part_sum = 0.325,
                            .join = 188,
                            .long_join = 1500,
                            .cluster = 300,
                            .cluster_block = 350,
                            .exposed = 1400,
                            .wide_split = 3000,
                            .start = 1840};

double wgmma_seconds(const Gpu& gpu, const GemmProblem& problem, const GemmTiling& tiling) {
  const WgmmaCosts& costs = kWgmma;
  const int bytes = tile_bytes(problem.largest_segment().packing), pair = tiling.paired ? 2 : 1;
  const int stages = ceil_div(problem.largest_segment().k_tiles / tiling.stage_tiles, tiling.joined);
  const double decode = bytes < 1024 ? costs.decode4 : bytes < 2048 ? costs.decode8 : costs.decode16;
  const double products = tiling.tokens * (tiling.fp8 ? costs.fp8_product : costs.product) *
                          (tiling.warp_strips == 2 ? costs.two_strips : 1);
  const double issuing = (decode + tiling.tokens * costs.by_token) * (tiling.item_strips() == 8 ? costs.two_groups : 1);
  const double quad = tiling.fp8 ? products : soft_max(products, issuing, 6);
  const double loaded = tiling.item_strips() * bytes + 1.0 * tiling.stage_input_bytes() / tiling.stage_tiles / pair;
  const double stage =
      tiling.stage_tiles * soft_max(tiling.item_strips() * quad / 4, loaded / costs.bytes, 6) + costs.stage;
  const int sums = tiling.item_strips() * kStripRows * tiling.tokens, rest = tiling.split_outputs;
  const double ending = costs.ending + sums * (costs.ending_sum + (problem.residual ? costs.residual_sum : 0));

  const auto waves = static_cast<double>(ceil_div(output_items(problem, tiling) / pair - rest, tiling.teams));
  double busy = costs.start + waves * (stages * stage + ending);
  if (rest > 0) {
    const int sharers = std::min(tiling.teams, rest * std::min(tiling.splits, stages));
    const bool even = sharers % rest == 0;
    // Uneven pieces of several groups of tokens read the same weights at different times.
    const double scattering = !even && problem.rows > tiling.tokens ? 1.2 : 1;
    busy += ceil_div(rest * stages, sharers) * stage * scattering + (even ? 1 : 2) * costs.part + costs.join +
            costs.part_sum * sums * (even ? sharers : sharers + rest) / tiling.teams;
    if (waves == 0 && sharers > 8 * rest) busy += costs.long_join;
  }
  if (tiling.warp_strips == 2 && (rest > 0 || tiling.joined > 1)) busy += costs.wide_split;
  return 1e-9 * soft_max(1e9 * weight_bytes(problem) / gpu.bytes_per_second, busy, 12) +
         1e-9 * (tiling.joined > 1 ? costs.cluster + costs.cluster_block * tiling.joined
                 : rest > 0        ? costs.exposed
                                   : 0);
}

double mma_seconds(const Gpu& gpu, const GemmProblem& problem, const GemmTiling& tiling) {
  const Costs& costs = costs_of(problem, tiling);
  const PackedMatrix& weights = problem.largest_segment();
  const int64_t outputs = output_items(problem, tiling);
  const int token_tiles = ceil_div(tiling.tokens, 8), fragments = tiling.warp_strips * token_tiles;
  const double decode = weights.packing >= Packing::nvfp4  ? costs.nvfp4
                        : weights.packing == Packing::bf16 ? costs.bf16
                                                           : costs.fp8;
  const double round = 2 * (tiling.warp_strips * decode + fragments * costs.product);  // two warps share a scheduler
  const bool preloaded = problem.group_tokens == 0 && outputs <= tiling.blocks() && tiling.splits == 1 &&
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
  const auto waves = static_cast<double>(ceil_div(outputs - tiling.split_outputs, tiling.blocks()));
  const double busy = waves * item(1) + (tiling.splits > 1 ? item(tiling.splits) : 0);

  const double memory = 1e9 * weight_bytes(problem) / gpu.bytes_per_second;
  const double drain =
      preloaded ? 0 : costs.drain * tiling.stage_tiles * tiling.item_strips() * tile_bytes(weights.packing) / 1024;
  // How many experts are reached varies, so the last wave of several is on average half empty.
  const double ragged = problem.group_tokens > 0 && outputs > 0.9 * tiling.blocks() ? 0.3 * item(1) : 0;
  const double crowded = outputs > 0.9 * tiling.blocks() ? costs.crowded : 0;
  return 1e-9 * (soft_max(memory, busy, 3) + drain + ragged + crowded);
}

}  // namespace

double estimated_seconds(const Gpu& gpu, const GemmProblem& problem, const GemmTiling& tiling) {
  // To fetch another kernel's code, and then that of the first again. Few rows have most use for four warpgroups.
  constexpr double kColdSeconds = 3.5e-6;
  const bool cold = problem.warm.tokens > 0 ? !tiling.wgmma || problem.warm != tiling.wgmma_shape()
                                            : tiling.wgmma && problem.rows <= 64 && tiling.warpgroups() < 4;
  const double switching = cold && problem.rows > kMostOverlappedRows ? kColdSeconds : 0;
  if (tiling.wgmma) return wgmma_seconds(gpu, problem, tiling) + switching;
  // Between `wgmma` launches it overlaps neither, and prefetches nothing.
  const bool among_wgmma =
      gpu.hopper && problem.group_tokens == 0 && problem.rows > kMostOverlappedRows && weight_bytes(problem) > 16e6;
  return mma_seconds(gpu, problem, tiling) + switching + (among_wgmma ? 4e-6 : 0);
}

}  // namespace sluice::cuda
