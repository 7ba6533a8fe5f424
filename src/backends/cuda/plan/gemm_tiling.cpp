#include "backends/cuda/plan/gemm_tiling.h"

#include <algorithm>
#include <bit>
#include <cmath>
#include <optional>

#include "base/env.h"
#include "base/error.h"

namespace sluice::cuda {

double knob(const char* name, double fallback) { return env(name) ? std::stod(*env(name)) : fallback; }

namespace {

const PackedMatrix& largest_segment(const GemmProblem& problem) {
  return *std::ranges::max_element(problem.segments, {}, &PackedMatrix::bytes);
}

// A segment in a wider format than the largest gets fewer strips, so that all items take equally long.
int item_strips(const GemmProblem& problem, const GemmTiling& tiling, const PackedMatrix& segment) {
  const int equal = tiling.item_strips() * tile_bytes(largest_segment(problem).packing) / tile_bytes(segment.packing);
  return std::clamp(equal, 1, tiling.item_strips());
}

int groups(const GemmProblem& problem, const GemmTiling& tiling) {
  return problem.group_tokens > 0 ? problem.groups : ceil_div(problem.rows, tiling.tokens);
}

int64_t output_items(const GemmProblem& problem, const GemmTiling& tiling) {
  int64_t items = 0;
  for (const PackedMatrix& segment : problem.segments)
    items += ceil_div(segment.strips, item_strips(problem, tiling, segment));
  return items * groups(problem, tiling);
}

// Overlapping launches each take half of a multiprocessor's shared memory, less or more this much; see keep_apart.
constexpr int kSharedGranule = 128;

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
  if (tiling.stages < (one_stage_in_all ? 1 : 2)) return std::nullopt;
  static const double window = knob("K_WIN", 48) * 1024;
  tiling.window = tiling.tensor_maps
                      ? std::clamp(static_cast<int>(std::lround(window / (tiling.stage_tiles * weight_bytes))),
                                   std::min(2, tiling.stages), tiling.stages)
                      : tiling.stages;
  return tiling;
}

}  // namespace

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

double estimated_seconds(const Gpu& gpu, const GemmProblem& problem, const GemmTiling& tiling) {
  const PackedMatrix& weights = largest_segment(problem);
  const int k_warps = kGemmWarps / tiling.strip_warps(), token_tiles = ceil_div(tiling.tokens, 8);
  const double tokens = std::min<double>(tiling.tokens, 1.0 * problem.rows / groups(problem, tiling));
  const double decode = weights.packing == Packing::nvfp4 ? 80 : weights.packing == Packing::bf16 ? 30 : 100;
  const double product = tiling.wgmma ? std::max(2.0 * tiling.tokens, 90.0) : 26.0 * token_tiles;
  const double ending = 1200 + 60.0 * tiling.warp_strips * token_tiles;
  const auto item_cycles = [&](int splits) {
    const int stages = ceil_div(ceil_div(weights.k_tiles, tiling.stage_tiles), splits);
    const int tiles = std::min(stages * tiling.stage_tiles, weights.k_tiles);
    const double compute = stages * 120 + ceil_div(tiles, k_warps) *
                                              (80 + 2 * tiling.warp_strips *
                                                        (std::max(decode, product) + 0.2 * std::min(decode, product)));
    const double intake = tiles * (tiling.item_strips() * tile_bytes(weights.packing) + tokens * 128) / 36;
    return std::max(compute, intake) + ending +
           (splits > 1 ? 1500 + splits * (100 + 40.0 * tiling.warp_strips * token_tiles) : 0);
  };
  const int64_t parts = int64_t{tiling.split_outputs} * tiling.splits;
  const double busy = ceil_div(output_items(problem, tiling) - tiling.split_outputs, tiling.blocks) * item_cycles(1) +
                      ceil_div(parts, tiling.blocks) * item_cycles(tiling.splits);
  double bytes = 0;
  for (const PackedMatrix& segment : problem.segments) bytes += static_cast<double>(segment.bytes());
  const double memory =
      bytes * std::max(problem.groups, 1) / gpu.bytes_per_second * gpu.clock_hz * (tiling.stages < 4 ? 1.04 : 1);
  if (tiling.stages == 2) return 1.05 * (std::max(memory, busy) + 0.3 * std::min(memory, busy)) / gpu.clock_hz;
  return (std::max(memory, busy) + 0.3 * std::min(memory, busy)) / gpu.clock_hz;
}

GemmTiling choose_tiling(const Gpu& gpu, const GemmProblem& problem) {
  const std::vector<GemmTiling> tilings = candidate_tilings(gpu, problem);
  if (tilings.empty()) fail("this GPU has too little shared memory for Sluice's GEMM; use --device cpu");
  // K_T="strips/k_tiles/wgmma/R/warps/splits/stage_tiles;..."
  for (const GemmTiling& t : tilings) {
    const std::string key =
        sluice::format(",{}/{}/{}/{}/{}/{}/{},", problem.segments[0].strips, problem.segments[0].k_tiles, int{t.wgmma},
                       t.warp_strips, t.strip_warps(), t.splits, t.stage_tiles);
    if (("," + env("K_T").value_or("") + ",").find(key) != std::string::npos) return t;
  }
  return *std::ranges::min_element(tilings, {},
                                   [&](const GemmTiling& tiling) { return estimated_seconds(gpu, problem, tiling); });
}

void keep_apart(const Gpu& gpu, Gemm& gemm, Gemm* previous) {
  if (residents(gpu, gemm.tiling) == 1) return;
  if (previous == nullptr || previous->reserved_bytes == 0) {
    gemm.reserved_bytes = gpu.shared_bytes_per_block(2) + kSharedGranule;
  }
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
