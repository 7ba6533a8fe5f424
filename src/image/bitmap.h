#pragma once

#include <cstddef>
#include <cstdint>
#include <vector>

namespace sluice::image {

constexpr int kChannels = 3;

// Red, green and blue bytes, row by row.
struct Bitmap {
  int width = 0;
  int height = 0;
  std::vector<uint8_t> bytes = std::vector<uint8_t>(size_t{kChannels} * width * height);

  uint8_t* at(int x, int y) { return &bytes[(int64_t{y} * width + x) * kChannels]; }
  const uint8_t* at(int x, int y) const { return &bytes[(int64_t{y} * width + x) * kChannels]; }
};

}  // namespace sluice::image
