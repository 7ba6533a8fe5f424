#include "diffusion/vae/tiling.h"

#include <algorithm>

#include "base/portable.h"

namespace sluice::diffusion::vae {
namespace {

// The fewest tiles that will do. Their overlaps are as equal as they can be, and the wider ones come first.
std::vector<TileSpan> spans_of(int length, int side) {
  const int size = std::min(kTileSide / side, length);
  const int joints = length == size ? 0 : ceil_div(length - size, size - kLeastOverlap / side);
  const int overlapping = (joints + 1) * size - length;
  std::vector<TileSpan> spans{{.size = size, .kept = size}};
  for (int i = 0; i < joints; ++i) {
    const int overlap = overlapping / joints + (i < overlapping % joints ? 1 : 0);
    spans[i].kept = size - overlap;
    spans.push_back({.start = spans[i].start + size - overlap, .size = size, .overlap = overlap, .kept = size});
  }
  for (int i = 0; i < joints; ++i) spans[i].next_kept = spans[i + 1].kept;
  return spans;
}

// A tile fades in over its predecessor, and out under what is kept of its successor.
float share_of(const TileSpan& span, int scale, int point) {
  const auto ramp = [&](int done, int latents) {
    return static_cast<float>(done) / static_cast<float>(latents * scale);
  };
  const int beyond = point - span.kept * scale;
  if (beyond >= 0) return beyond < span.next_kept * scale ? 1 - ramp(beyond, span.size - span.kept) : 0;
  return point < span.overlap * scale ? ramp(point, span.overlap) : 1;
}

}  // namespace

// The reference blends a tile with the one above and then with the one to its left, each as it was decoded. So to the
// right of what is kept a tile does not fade vertically, and the corner below that is unused.
std::vector<float> Tile::shares(int scale) const {
  std::vector<float> columns(int64_t{across.size} * scale), all;
  for (int x = 0; x < std::ssize(columns); ++x) columns[x] = share_of(across, scale, x);
  all.reserve(columns.size() * down.size * scale);
  for (int y = 0; y < down.size * scale; ++y) {
    const float own = share_of(down, scale, y), beside = y < down.kept * scale ? 1 : 0;
    for (int x = 0; x < std::ssize(columns); ++x) all.push_back(columns[x] * (x < across.kept * scale ? own : beside));
  }
  return all;
}

std::vector<Tile> tiles_of(int height, int width, int side) {
  std::vector<Tile> tiles;
  for (const TileSpan& down : spans_of(height, side)) {
    for (const TileSpan& across : spans_of(width, side)) tiles.push_back({down, across});
  }
  return tiles;
}

}  // namespace sluice::diffusion::vae
