#include "runtime/arena.h"

#include <gtest/gtest.h>

#include <random>

namespace sluice {
namespace {

TEST(Arena, BuffersInUseTogetherNeverOverlap) {
  std::mt19937 random(1);
  const auto below = [&](int limit) { return static_cast<int>(random() % limit); };
  for (int trial = 0; trial < 200; ++trial) {
    std::vector<Lifetime> buffers(below(30));
    for (Lifetime& buffer : buffers) {
      const int first = below(20);
      buffer = {.bytes = below(2000), .first = first, .last = first + below(6)};
    }
    const ArenaLayout layout = lay_out(buffers);
    const auto end = [&](size_t i) { return layout.offsets[i] + buffers[i].bytes; };
    for (size_t i = 0; i < buffers.size(); ++i) {
      ASSERT_EQ(layout.offsets[i] % kArenaAlignment, 0);
      ASSERT_LE(end(i), layout.bytes);
      for (size_t j = 0; j < i; ++j) {
        const bool apart_in_time = buffers[i].last < buffers[j].first || buffers[j].last < buffers[i].first;
        ASSERT_TRUE(apart_in_time || end(i) <= layout.offsets[j] || end(j) <= layout.offsets[i]) << trial;
      }
    }
  }
}

TEST(Arena, AChainOfLaunchesTakesTwoBuffers) {
  std::vector<Lifetime> buffers(100);
  for (int i = 0; i < 100; ++i) buffers[i] = {.bytes = 1024, .first = i, .last = i + 1};
  EXPECT_EQ(lay_out(buffers).bytes, 2048);
}

}  // namespace
}  // namespace sluice
