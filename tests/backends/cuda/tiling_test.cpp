// Whatever its shape, a GEMM has a tiling, and every candidate fits the card and the workspace.
#include <gtest/gtest.h>

#include "backends/cuda/plan/gemm_tiling.h"
#include "base/format.h"

namespace sluice::cuda {
namespace {

GemmProblem random_problem(const Gpu& gpu, uint64_t seed) {
  uint64_t draws = 0;
  const auto below = [&](int limit) { return static_cast<int>(random_bits(seed, draws++) % limit); };
  const auto any_size = [&](int bits) { return 1 + below(1 << (1 + below(bits))); };

  constexpr std::array kPackings{Packing::bf16, Packing::fp8, Packing::fp8_block, Packing::nvfp4};
  GemmProblem problem{.rows = any_size(14), .residual = below(2) == 0, .gathers = below(4) == 0};
  const int k_tiles = any_size(9), kind = below(4);
  problem.fp8 = gpu.hopper && problem.rows > 128 && k_tiles % 2 == 0 && below(2) == 0;
  for (int i = 0; i < (kind == 0 ? 3 : 1); ++i) {
    const Packing packing = kPackings.at(problem.fp8 ? 1 + below(2) : below(4));
    problem.segments.push_back({.packing = packing, .strips = any_size(12), .k_tiles = k_tiles});
  }
  if (kind == 1) {
    const int experts = problem.segments[0].count = 8 << below(7), top_k = 1 + below(8);
    problem.group_tokens = expert_group_tokens(gpu, problem.rows, 1.0 * problem.rows * top_k / experts, problem.fp8);
    problem.rows *= top_k;
    problem.groups = std::max(ceil_div(problem.rows, problem.group_tokens), std::min(problem.rows, experts));
  }
  return problem;
}

TEST(Divisors, GiveWhatDivisionDoes) {
  for (uint64_t seed = 0; seed < 100000; ++seed) {
    const auto of_any_size = [&](int draw) {
      return static_cast<int>(random_bits(seed, draw) >> (33 + random_bits(seed, draw + 1) % 31));
    };
    const int divisor = std::max(of_any_size(0), 1), drawn = of_any_size(2), multiple = drawn / divisor * divisor;
    for (const int dividend : {drawn, multiple, std::max(multiple - 1, 0)}) {
      ASSERT_EQ(dividend / Divisor(divisor), dividend / divisor) << dividend << " / " << divisor;
      ASSERT_EQ(dividend % Divisor(divisor), dividend % divisor) << dividend << " % " << divisor;
    }
  }
}

TEST(Tilings, ExistAndFitForAnyShape) {
  const Gpu h100, h100_pcie{.multiprocessors = 114},
      ada{.multiprocessors = 128, .shared_bytes = 100 * 1024, .hopper = false};
  for (const Gpu& gpu : {h100, h100_pcie, ada}) {
    for (uint64_t seed = 0; seed < 3000; ++seed) {
      const GemmProblem problem = random_problem(gpu, seed);
      SCOPED_TRACE(format("{} multiprocessors, seed {}", gpu.multiprocessors, seed));
      const std::vector<GemmTiling> tilings = candidate_tilings(gpu, problem);
      ASSERT_FALSE(tilings.empty());
      for (const GemmTiling& tiling : tilings) {
        ASSERT_LE(tiling.shared_bytes(), gpu.shared_bytes_per_block(1));
        ASSERT_LE(tiling.blocks(), gpu.multiprocessors);  // blocks that split K wait for each other
        ASSERT_GE(tiling.tokens, problem.group_tokens);
        const int64_t sum_bytes = int64_t{tiling.blocks()} * tiling.tokens * tiling.item_strips() * kStripRows * 4;
        ASSERT_LE(tiling.wgmma ? mma_sum_bytes(gpu) + 2 * sum_bytes : sum_bytes,
                  tiling.wgmma ? split_sum_bytes(gpu) : mma_sum_bytes(gpu));
      }
    }
  }
}

}  // namespace
}  // namespace sluice::cuda
