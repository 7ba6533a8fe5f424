#include "models/tower.h"

#include <algorithm>
#include <cmath>

#include "runtime/whole_sequence.h"
#include "tensor/rows.h"

namespace sluice {
namespace {

// Writes [channel, frame, y, x], and returns its end.
float* write_pixels(const Tower& tower, const Tower::Image& image, int top, int left, float* out) {
  for (int channel = 0; channel < 3; ++channel) {
    const float gain = 1 / (255 * tower.deviation[channel]), offset = tower.mean[channel] / tower.deviation[channel];
    for (int line = 0; line < tower.frames * tower.patch_side; ++line) {
      const uint8_t* pixel = &image.rgb[(int64_t{top + line % tower.patch_side} * image.width + left) * 3 + channel];
      for (int x = 0; x < tower.patch_side; ++x, pixel += 3) *out++ = static_cast<float>(*pixel) * gain - offset;
    }
  }
  return out;
}

// Bilinear interpolation in a square grid of embeddings, whose corners lie on those of the image.
class PositionGrid {
 public:
  PositionGrid(const Matrix& table, int height, int width)
      : table_(table), side_(static_cast<int>(std::lround(std::sqrt(table.rows)))), height_(height), width_(width) {
    rows_.resize(table.rows);
  }

  void add(int y, int x, float* out) {
    for (const auto& [row, row_share] : taps(y, height_)) {
      for (const auto& [column, column_share] : taps(x, width_)) {
        std::vector<float>& embedding = rows_[row * side_ + column];
        if (embedding.empty()) embedding = dense_row(table_, row * side_ + column);
        const float share = row_share * column_share;
        for (size_t i = 0; i < embedding.size(); ++i) out[i] += share * embedding[i];
      }
    }
  }

 private:
  std::array<std::pair<int, float>, 2> taps(int index, int count) const {
    const float place = static_cast<float>(index * (side_ - 1)) / static_cast<float>(std::max(count - 1, 1));
    const int below = static_cast<int>(place);
    const float beyond = place - static_cast<float>(below);
    return {{{below, 1 - beyond}, {std::min(below + 1, side_ - 1), beyond}}};
  }

  const Matrix& table_;
  int side_, height_, width_;
  std::vector<std::vector<float>> rows_;
};

// Within each token, from [patch, part, width] to [part, patch, width].
void gather_parts(std::vector<float>& rows, int64_t patches, int64_t parts, int64_t width) {
  std::vector<float> token(patches * parts * width);
  for (auto first = rows.begin(); parts > 1 && first != rows.end(); first += std::ssize(token)) {
    for (int64_t run = 0; run < patches * parts; ++run) {
      std::copy_n(first + run * width, width, token.begin() + (run % parts * patches + run / parts) * width);
    }
    std::ranges::copy(token, first);
  }
}

}  // namespace

Capacity Tower::blocks_capacity(int tokens) const { return one_sequence(tokens * merge * merge); }
Capacity Tower::merger_capacity(int tokens) const { return one_sequence(tokens); }

std::vector<float> Tower::encode(Executor& on_blocks, Executor& on_merger, const Image& image) const {
  const int height = image.height / patch_side, width = image.width / patch_side, per_token = merge * merge;
  PositionGrid grid(positions, height, width);
  std::vector<float> patches(int64_t{height} * width * blocks.feature_width);
  std::vector<Step::Shift> shifts;
  for (int row = 0; row < height * width; ++row) {
    const int token = row / per_token, within = row % per_token;
    const int y = token / (width / merge) * merge + within / merge;
    const int x = token % (width / merge) * merge + within % merge;
    float* features = &patches[int64_t{row} * blocks.feature_width];
    grid.add(y, x, write_pixels(*this, image, y * patch_side, x * patch_side, features));
    shifts.push_back({0, y - row, x - row});
  }
  Step step = whole_step(std::move(patches), blocks.feature_width);
  step.shifts = std::move(shifts);
  std::vector<float> encoded = run_whole(on_blocks, step);
  gather_parts(encoded, per_token, blocks.pooled_width() / positions.cols, positions.cols);
  return run_whole(on_merger, whole_step(std::move(encoded), merger.feature_width));
}

}  // namespace sluice
