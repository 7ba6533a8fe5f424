#include "backends/cuda/plan/gemm_tiling.h"

#include <algorithm>
#include <bit>
#include <cmath>
#include <map>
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

int residents(const Gpu& gpu, const GemmTiling& tiling) { return gpu.hopper && !tiling.wgmma ? 2 : 1; }

// Stands for the most splits at which no block has pieces of two outputs.
constexpr int kEvenSplits = 100;

// Sets the outputs whose K is split. False if the tiling cannot split as it says.
bool settle_splits(const GemmProblem& problem, GemmTiling& tiling) {
  if (tiling.splits == 1) return true;
  const int64_t outputs = output_items(problem, tiling);
  if (tiling.wgmma) {
    tiling.split_outputs = tiling.split_outputs_of(static_cast<int>(outputs / (tiling.paired ? 2 : 1)));
    if (tiling.split_outputs == 0 || problem.group_tokens > 0) return false;
    if (tiling.splits == kEvenSplits) tiling.splits = std::min(tiling.teams / tiling.split_outputs, 8);
    return tiling.splits > 1;
  }
  tiling.split_outputs = static_cast<int>(outputs % tiling.blocks());
  return tiling.split_outputs > 0 && problem.group_tokens == 0 &&
         tiling.splits * tiling.stage_tiles <= problem.segments.front().k_tiles &&
         tiling.split_outputs * tiling.splits <= tiling.blocks();
}

// Fills in the number of stages, if the tiling can run.
std::optional<GemmTiling> completed(const Gpu& gpu, const GemmProblem& problem, GemmTiling tiling) {
  const int k_tiles = problem.segments.front().k_tiles;
  tiling.tensor_maps = gpu.hopper;
  tiling.teams = gpu.multiprocessors / tiling.team_size();
  if (tiling.joined > 1) {
    // One wave of clusters. Those of more than two leave gaps in the groups of multiprocessors that they must lie in.
    tiling.teams = static_cast<int>(output_items(problem, tiling));
    const int room = tiling.joined == 2 ? gpu.multiprocessors : gpu.multiprocessors * 5 / 6;
    if (tiling.blocks() > room || tiling.joined * tiling.stage_tiles > k_tiles || problem.group_tokens > 0 ||
        tiling.tokens > kMostJoinedTokens)
      return std::nullopt;
  }
  if (tiling.wgmma && k_tiles % tiling.stage_tiles != 0) return std::nullopt;
  tiling.stage_tiles = std::min(tiling.stage_tiles, k_tiles);
  if (!settle_splits(problem, tiling)) return std::nullopt;

  int weight_bytes = 0;  // for each tile along K
  for (const PackedMatrix& segment : problem.segments) {
    weight_bytes = std::max(weight_bytes, item_strips(problem, tiling, segment) * tile_bytes(segment.packing));
  }
  tiling.stage_bytes = round_up(tiling.stage_input_bytes() + tiling.stage_tiles * weight_bytes, 1024);
  tiling.stages = 0;
  const int room = gpu.shared_bytes_per_block(residents(gpu, tiling)) - kSharedGranule - tiling.shared_bytes();
  tiling.stages = std::min(room / tiling.stage_bytes, kMaxGemmStages);
  const bool one_stage_in_all = tiling.stage_tiles == k_tiles && output_items(problem, tiling) <= tiling.blocks();
  const bool smallest_stage = !tiling.wgmma && tiling.stage_tiles * tiling.strip_warps() <= kGemmWarps;
  if (tiling.stages < (one_stage_in_all ? 1 : smallest_stage ? 2 : 3)) return std::nullopt;
  const int window = static_cast<int>(std::lround(kBytesInFlight / (tiling.stage_tiles * weight_bytes)));
  tiling.window =
      tiling.tensor_maps && tiling.tokens <= 64 ? std::min(std::max(window, 2), tiling.stages) : tiling.stages;
  return tiling;
}

void add_mma_outlines(const GemmProblem& problem, std::vector<GemmTiling>& outlines) {
  const int whole =
      static_cast<int>(std::bit_ceil<unsigned>(problem.group_tokens > 0 ? problem.group_tokens : problem.rows));
  const int tokens = problem.group_tokens > 0 ? whole : std::min(whole, 64);
  for (int strips = 1; !problem.fp8 && mma_exists(tokens, strips); ++strips) {
    for (int bits = 0; 1 << bits <= kGemmWarps; ++bits) {
      for (const int splits : {1, 2, 3, 4, 5, 6, 8}) {
        for (const int rounds : {1, 2, 3, 4}) {
          outlines.push_back({.tokens = tokens,
                              .warp_strips = strips,
                              .strip_warp_bits = bits,
                              .splits = splits,
                              .stage_tiles = rounds * kGemmWarps >> bits});
        }
      }
    }
  }
}

void add_wgmma_outlines(const GemmProblem& problem, std::vector<GemmTiling>& outlines) {
  for (const WgmmaShape& shape : kWgmmaShapes) {
    const bool fits = problem.group_tokens > 0
                          ? shape.tokens >= problem.group_tokens && shape.tokens < 2 * problem.group_tokens
                          : shape.tokens <= 2 * problem.rows && shape.tokens >= std::min(problem.rows, 64);
    if (shape.fp8 != problem.fp8 || !fits || (problem.gathers && shape.tokens > kMostGatheredTokens)) continue;
    for (const int stage_tiles : {1, 2, 4}) {
      if (shape.fp8 ? stage_tiles != 2 : shape.warpgroups == 4 && stage_tiles == 1) continue;
      GemmTiling outline{.wgmma = true,
                         .fp8 = shape.fp8,
                         .tokens = shape.tokens,
                         .warp_strips = shape.warp_strips,
                         .strip_warp_bits = std::countr_zero(4U * shape.warpgroups),
                         .stage_tiles = stage_tiles};
      for (const int joined : {2, 4}) outlines.emplace_back(outline).joined = joined;
      for (const int splits : {1, kEvenSplits, 16}) {
        outline.splits = splits;
        outlines.push_back(outline);
        if (!problem.gathers && shape.fp8 && shape.warpgroups == 2) outlines.emplace_back(outline).paired = true;
      }
    }
  }
}

GemmTiling drawn_tiling(const std::vector<GemmTiling>& tilings, int seed) {
  std::map<std::array<int, 3>, std::vector<GemmTiling>> by_kernel;
  for (const GemmTiling& tiling : tilings)
    by_kernel[{tiling.wgmma ? tiling.warpgroups() : 0, tiling.tokens, tiling.warp_strips}].push_back(tiling);
  const std::vector<GemmTiling>& drawn = std::next(by_kernel.begin(), seed % std::ssize(by_kernel))->second;
  return drawn[random_bits(seed, tilings.size()) % drawn.size()];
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
  return round_up(items, tiling.paired ? 2 : 1) *
         (problem.group_tokens > 0 ? problem.groups : ceil_div(problem.rows, tiling.tokens));
}

int expert_group_tokens(const Gpu& gpu, int rows, double mean, bool fp8) {
  // Two deviations above the mean: few experts then need one group more.
  const int most = std::min(rows, std::max(fp8 ? 64 : 8, static_cast<int>(mean + 2 * std::sqrt(mean))));
  if (most <= 32 || !gpu.hopper) return std::min(static_cast<int>(std::bit_ceil(static_cast<unsigned>(most))), 64);
  // Decoding an expert's weights for one more group costs as much as multiplying them by this many tokens.
  constexpr int kGroupCost = 24;
  const auto cost = [&](int tokens) { return ceil_div(most, tokens) * (tokens + kGroupCost); };
  int best = 64;
  for (const WgmmaShape& shape : kWgmmaShapes) {
    const bool widest = shape.warp_strips * shape.warpgroups == 4;
    if (shape.fp8 == fp8 && widest && cost(shape.tokens) < cost(best)) best = shape.tokens;
  }
  return best;
}

std::vector<GemmTiling> candidate_tilings(const Gpu& gpu, const GemmProblem& problem) {
  std::vector<GemmTiling> outlines, tilings;
  add_mma_outlines(problem, outlines);
  if (gpu.hopper && problem.rows > kMostOverlappedRows) add_wgmma_outlines(problem, outlines);
  for (const GemmTiling& outline : outlines) {
    if (const auto tiling = completed(gpu, problem, outline)) tilings.push_back(*tiling);
  }
  return tilings;
}

GemmTiling choose_tiling(const Gpu& gpu, const GemmProblem& problem) {
  const std::vector<GemmTiling> tilings = candidate_tilings(gpu, problem);
  if (tilings.empty()) fail("this GPU has too little shared memory for Sluice's GEMM; use --device cpu");
  if (gpu.tiling_seed) return drawn_tiling(tilings, *gpu.tiling_seed);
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

void fit_experts(const Gpu& gpu, Experts& experts, Gemm* previous) {
  constexpr int kWindow = 3;  // about kBytesInFlight
  for (const ExpertsPhase& phase : experts.phases) {
    const int inputs = Experts::kGroupRows * phase.stage_tiles * kTileCols * 2;
    experts.stage_bytes = std::max(experts.stage_bytes, round_up(Experts::kBriefBytes + inputs + phase.box_bytes, 128));
  }
  const bool few = experts.table_rows == Experts::kOverlappedRows;
  const bool overlaps = few && previous != nullptr && previous->reserved_bytes > 0;
  if (overlaps) previous->idle_cycles = static_cast<int>(kLaunchSeconds * gpu.clock_hz);
  const bool alone = !few || (previous != nullptr && previous->tiling.wgmma);
  experts.shared_bytes = alone ? gpu.shared_bytes_per_block(1)
                               : gpu.shared_bytes_per_block(2) + (overlaps ? -kSharedGranule : kSharedGranule);
  experts.blocks = gpu.multiprocessors;
  const double round_bytes = 1.0 * experts.blocks * experts.phases[ExpertsPhase::kUp].box_bytes;
  experts.stage_cycles = static_cast<int>(round_bytes / gpu.bytes_per_second * gpu.clock_hz);
  experts.stages = std::min((experts.shared_bytes - Experts::table_bytes(experts.table_rows)) / experts.stage_bytes,
                            Experts::kMostStages);
  experts.window = std::min(kWindow, experts.stages);
}

Prefetch prefetch_of(const Gpu& gpu, const GemmProblem& next, int blocks) {
  constexpr double kRoundGap = 1.15;  // leaves slower blocks some of the bandwidth
  constexpr double kGapSeconds = 2.5e-6;
  // Segments are packed one after the other.
  const PackedMatrix& last = next.segments.back();
  const int64_t bytes = last.tiles + last.bytes() - next.segments.front().tiles;
  const int64_t round_bytes = int64_t{Prefetch::kPieceBytes} * gpu.multiprocessors;
  if (!gpu.hopper || next.group_tokens > 0 || 2 * bytes < Prefetch::kPieces * round_bytes) return {};
  return {.weights = next.segments.front().tiles,
          .spacing = static_cast<int>(bytes / (int64_t{Prefetch::kPieces} * blocks) / 128 * 128),
          .piece_cycles =
              static_cast<int>(kRoundGap * static_cast<double>(round_bytes) / gpu.bytes_per_second * gpu.clock_hz),
          .gap_cycles = static_cast<int>(kGapSeconds * gpu.clock_hz)};
}

int cycles_per_stage(const Gpu& gpu, const Gemm& gemm) {
  const GemmTiling& tiling = gemm.tiling;
  const int bytes =
      std::min(gemm.items * tiling.splits, tiling.blocks()) * (tiling.stage_bytes - tiling.stage_input_bytes());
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
  gemm.runs = Divisor(ceil_div(gemm.items, tiling.paired ? 2 : 1));
  gemm.stages = Divisor(ceil_div(problem.segments.front().k_tiles, tiling.stage_tiles));
  gemm.splits = Divisor(tiling.splits);
  gemm.tokens = Divisor(tiling.tokens);
  gemm.deal = Deal::of(tiling, gemm.runs.value(), gemm.stages.value());
}

}  // namespace sluice::cuda
