// How the GPU's steps are laid out. None of it needs a GPU.
#include <gtest/gtest.h>

#include <algorithm>
#include <random>
#include <set>

#include "backends/cuda/plan/key_ranges.h"
#include "backends/cuda/plan/layout.h"
#include "models/model.h"
#include "support/checkpoints.h"

namespace sluice::cuda {
namespace {

int between(std::mt19937& random, int low, int high) { return low + static_cast<int>(random() % (high - low + 1)); }

std::vector<Decode> random_batch(std::mt19937& random) {
  std::vector<Decode> decodes(between(random, 1, 1 << between(random, 0, 7)));
  const int most_rows = between(random, 0, 1) == 0 ? 1 : kMaxRunRows;
  int rows = 0;
  for (int slot = 0; slot < std::ssize(decodes); ++slot) {
    decodes[slot] = {{rows, between(random, 1, most_rows), slot}, 0, between(random, 0, 1 << between(random, 0, 17))};
    rows += decodes[slot].span.rows;
  }
  return decodes;
}

TEST(KeyRanges, CoverEveryKeyOnceInEvenShares) {
  std::mt19937 random(1);
  for (int round = 0; round < 300; ++round) {
    SCOPED_TRACE(round);
    const std::vector<Decode> decodes = random_batch(random);
    const int parallel = between(random, 1, 132), rows = decodes.back().span.first_row + decodes.back().span.rows;
    std::vector<KeyRange> ranges(parallel + rows);
    std::vector<RangeList> lists(rows);
    const int count = share_keys(decodes, parallel, {.key_ranges = ranges.data(), .range_lists = lists.data()});
    ASSERT_LE(count, parallel + std::ssize(decodes) + rows / kRangeRows);

    std::vector<int> covered(rows), partials_of(rows);
    std::set<int> partials;
    int64_t all_keys = 0, most_keys = 0;
    for (int share = 0; share < parallel && ranges[share].rows > 0; ++share) {
      int64_t keys = 0;
      int index = share;
      do {
        const KeyRange& range = ranges[index];
        keys += std::min(range.end, round_up(decodes[range.sequence.slot].keys, kSliceKeys)) - range.begin;
        ASSERT_EQ(range.begin % kSliceKeys, 0);
        // A block waits for its followers only after all its other work, and they for nothing.
        const int first_row = range.sequence.first_row + range.first_row, earlier = partials_of[first_row];
        ASSERT_EQ(range.leader, earlier == 0 ? KeyRange::kLeads : share - earlier);
        ASSERT_EQ(range.followers, earlier == 0 ? lists[first_row].count - 1 : 0);
        ASSERT_TRUE(range.followers > 0 ? range.next == 0 : earlier == 0 || index == share);
        for (int i = 0; i < range.rows; ++i) {
          const int row = range.sequence.first_row + range.first_row + i;
          ASSERT_EQ(std::exchange(covered[row], range.end), range.begin);
          ASSERT_EQ(range.first_partial + i, lists[row].first + partials_of[row]++ * lists[row].stride);
          ASSERT_TRUE(partials.insert(range.first_partial + i).second);
        }
        index = range.next;
      } while (index != 0);
      all_keys += keys;
      most_keys = std::max(most_keys, keys);
    }
    for (int row = 0; row < rows; ++row) {
      ASSERT_EQ(covered[row], KeyRange::kAll);
      ASSERT_EQ(partials_of[row], lists[row].count);
    }
    EXPECT_LT(*partials.rbegin(), parallel * kRangeRows + rows);
    // Going from one range to the next weighs as much as some keys.
    EXPECT_LE(most_keys, (all_keys + int64_t{150} * rows) / parallel + 64);
  }
}

TEST(Layout, LetsTheGatedNormRoundRowsForItsProjection) {
  const Program program = load_model(test::published_config("Qwen3.6-35B-A3B-FP8"), LoadFormat::dummy).program;
  const Layout layout(Gpu{}, program, resolve_precision(Device::cuda, {}), {.slots = 9, .context = 1, .rows = 8200},
                      nullptr);
  for (const int rows : {130, 8192}) {
    int rounding = 0;
    for (const Kernel& kernel : layout.schedule({.decode_rows = 8, .prefill_rows = rows}).kernels) {
      const auto* norm = std::get_if<GdnPrefill>(&kernel);
      rounding += norm != nullptr && norm->rounded.output != nullptr && !norm->has_other_readers ? 1 : 0;
    }
    EXPECT_EQ(rounding, 30) << rows;
  }
}

TEST(Layout, HasRoomForEveryStepWithDrafts) {
  const Capacity capacity{.slots = 40, .pages = 8, .context = 512, .rows = 300, .readouts = 150, .drafts = 7};
  const Program program =
      load_model(test::published_config("Qwen3.6-35B-A3B-NVFP4"), LoadFormat::dummy, {}, {.mtp = true}).program;
  const Layout layout(Gpu{}, program, resolve_precision(Device::cuda, {}), capacity, nullptr);
  const Schedule largest = layout.largest_schedule();
  std::mt19937 random(2);
  for (int round = 0; round < 20; ++round) {
    const int decodes = between(random, 1, capacity.slots);
    const int drafts = between(random, 1, std::min(decodes * capacity.drafts, capacity.readouts - decodes));
    const Schedule schedule =
        layout.schedule({.decode_rows = decodes + drafts,
                         .prefill_rows = round % 2 * between(random, 2, capacity.rows - decodes - drafts),
                         .readouts = decodes + drafts,
                         .draft_rows = drafts,
                         .drafted = between(random, 0, std::min(drafts, capacity.drafts))});
    EXPECT_LE(schedule.scratch_bytes, largest.scratch_bytes);
    EXPECT_LE(schedule.step.bytes(), layout.inbox_bytes);
    EXPECT_LE(schedule.kernels.size(), largest.kernels.size());
    const BeginStep& begin = std::get<BeginStep>(schedule.kernels.front());
    EXPECT_LE(reinterpret_cast<uintptr_t>(begin.squares + begin.square_count),
              reinterpret_cast<uintptr_t>(layout.split_sums));
  }
}

TEST(Layout, RunsFewRowsOfExpertsInFewLaunches) {
  const Capacity capacity{.slots = 300, .pages = 8, .context = 512, .rows = 300, .readouts = 300};
  const Program program =
      load_model(test::published_config("Qwen3.6-35B-A3B-NVFP4"), LoadFormat::dummy, {}, {}).program;
  const Layout layout(Gpu{}, program, resolve_precision(Device::cuda, {}), capacity, nullptr);
  const int64_t scratch = layout.largest_schedule().scratch_bytes;
  for (const auto& [rows, launches] : {std::pair{1, 3}, {2, 3}, {3, 2}, {200, 2}, {300, 5}}) {
    const Schedule schedule = layout.schedule({.decode_rows = rows, .readouts = rows});
    const auto of_experts = [](const Launch& launch) { return launch.label.starts_with("layers.7.mlp"); };
    EXPECT_EQ(std::ranges::count_if(schedule.plan.launches, of_experts), launches) << rows << " rows";
    EXPECT_LE(schedule.scratch_bytes, scratch);
  }
}

// Going from one kernel to another costs several microseconds.
TEST(Layout, KeepsToOneGemmKernelInAStepOfTensOfRows) {
  const Capacity capacity{.slots = 64, .pages = 8, .context = 512, .rows = 64, .readouts = 64};
  for (const char* name : {"Qwen3.6-27B-NVFP4", "Qwen3.6-27B-FP8", "Qwen3.6-35B-A3B-NVFP4"}) {
    const Program program = load_model(test::published_config(name), LoadFormat::dummy).program;
    const Layout layout(Gpu{}, program, resolve_precision(Device::cuda, {}), capacity, nullptr);
    for (const int rows : {32, 64}) {
      for (const Kernel& kernel : layout.schedule({.decode_rows = rows}).kernels) {
        const auto* gemm = std::get_if<Gemm>(&kernel);
        ASSERT_TRUE(gemm == nullptr || (gemm->tiling.wgmma && gemm->tiling.wgmma_shape() == WgmmaShape{rows, 1, 4}))
            << name << ", " << rows << " rows";
      }
    }
  }
}

// Another launch would keep the output projection from starting early, and pays only for a sequence of many ranges.
TEST(Layout, MergesTheKeyRangesOfABatchWhereItAttends) {
  const Program program = load_model(test::published_config("Qwen3.6-27B-NVFP4"), LoadFormat::dummy).program;
  const Layout layout(Gpu{}, program, resolve_precision(Device::cuda, {}),
                      {.slots = 32, .pages = 8, .context = 512, .rows = 32, .readouts = 32}, nullptr);
  const auto merges = [&](int rows) {
    return std::ranges::count(layout.schedule({.decode_rows = rows}).plan.launches, "attention_merge", &Launch::kernel);
  };
  EXPECT_EQ(merges(1), 16);
  EXPECT_EQ(merges(32), 0);
}

// The state and the keys are read once for a sequence, and each draft costs one pass of the drafter.
TEST(Layout, VerifiesDraftsInTheLaunchesOfAPlainStep) {
  const Capacity capacity{.slots = 2, .pages = 8, .context = 512, .rows = 8, .readouts = 8, .drafts = 3};
  const Program program =
      load_model(test::published_config("Qwen3.6-27B-NVFP4"), LoadFormat::dummy, {}, {.mtp = true}).program;
  const Layout layout(Gpu{}, program, resolve_precision(Device::cuda, {}), capacity, nullptr);
  const Plan plan = layout.schedule({.decode_rows = 4, .readouts = 4, .draft_rows = 3, .drafted = 3}).plan;
  const auto launches = [&](const char* kernel) { return std::ranges::count(plan.launches, kernel, &Launch::kernel); };
  EXPECT_EQ(launches("gdn_decode_packed"), 48);
  EXPECT_EQ(launches("attention_decode"), 16 + 3);
  EXPECT_EQ(launches("attention_prepare") + launches("gdn_convolve"), 0);
  EXPECT_EQ(launches("attention_store"), 1);
}

}  // namespace
}  // namespace sluice::cuda
