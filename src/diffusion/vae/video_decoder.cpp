// A step decodes one tile of one chunk, together with the first latents of the next chunk, into which it fades.
#include <algorithm>

#include "base/error.h"
#include "diffusion/vae/shapes.h"
#include "diffusion/vae/steps.h"
#include "diffusion/vae/tiling.h"
#include "diffusion/vae/vae.h"

namespace sluice::diffusion::vae {
namespace {

// A ring of the frames that tiles are being added to, and of those that wait to leave.
class Canvas {
 public:
  Canvas(const VideoShape& shape, const VideoLatents& latents)
      : shape_(shape),
        frames_(shape.frames_of(latents.frames)),
        bitmap_{latents.width * shape.side, latents.height * shape.side},
        area_(int64_t{bitmap_.width} * bitmap_.height),
        ring_(std::min(frames_, 2 * shape.chunk_frames + shape.tail_frames)) {}

  // `blocks` are [latent frames, lines, columns], each [channels, depth, side, side].
  void add(int chunk, const Tile& tile, const std::vector<float>& blocks) {
    const std::vector<float> shares = tile.shares(shape_.side);
    const int first = chunk * shape_.chunk_frames, tail = shape_.tail_frames;
    const bool last = first + shape_.chunk_frames + tail == frames_;
    const int lead = shape_.chunk_latents * shape_.depth - shape_.chunk_frames;  // of a chunk, which nothing shows
    const auto fade = [&](int done) { return static_cast<float>(done) / static_cast<float>(tail); };
    for (int t = 0; t < shape_.chunk_frames + tail; ++t) {
      const int beyond = t - shape_.chunk_frames;
      const float share = beyond >= 0 ? (last ? 1 : 1 - fade(beyond)) : (chunk > 0 && t < tail ? fade(t) : 1);
      const int decoded = t + (beyond >= 0 ? 2 : 1) * lead;
      for (int channel = 0; channel < image::kChannels; ++channel)
        add_plane(tile, shares, share, &blocks[offset_of(tile, decoded, channel)], plane(first + t, channel));
    }
  }

  int emitted() const { return emitted_; }
  int frames() const { return frames_; }

  const image::Bitmap& take_next() {
    for (int channel = 0; channel < image::kChannels; ++channel) {
      float* sums = plane(emitted_, channel);
      uint8_t* bytes = &bitmap_.bytes[channel];
      const float deviation = kPixelDeviation[channel], mean = kPixelMean[channel] + 0.5F;  // to round
      for (int64_t i = 0, area = area_; i < area; ++i)
        bytes[i * image::kChannels] =
            static_cast<uint8_t>(std::min(std::max(0.0F, sums[i] * deviation + mean), 255.0F));
      std::fill_n(sums, area_, 0.0F);
    }
    ++emitted_;
    return bitmap_;
  }

 private:
  float* plane(int frame, int channel) {
    std::vector<float>& planes = ring_[frame % ring_.size()];
    planes.resize(image::kChannels * area_);
    return &planes[channel * area_];
  }

  int64_t block_size() const { return int64_t{image::kChannels} * shape_.depth * shape_.side * shape_.side; }

  int64_t offset_of(const Tile& tile, int frame, int channel) const {
    return frame / shape_.depth * block_size() * tile.down.size * tile.across.size +
           int64_t{channel * shape_.depth + frame % shape_.depth} * shape_.side * shape_.side;
  }

  void add_plane(const Tile& tile, const std::vector<float>& shares, float share, const float* blocks,
                 float* plane) const {
    const int64_t side = shape_.side;
    const float* weights = shares.data();
    for (int64_t y = 0; y < tile.down.size * side; ++y) {
      const float* run = blocks + y / side * tile.across.size * block_size() + y % side * side;
      float* sums = plane + (tile.down.start * side + y) * bitmap_.width + tile.across.start * side;
      for (int column = 0; column < tile.across.size; ++column, run += block_size(), sums += side, weights += side) {
        for (int x = 0; x < side; ++x) sums[x] += share * weights[x] * run[x];
      }
    }
  }

  VideoShape shape_;
  int frames_;
  image::Bitmap bitmap_;
  int64_t area_;
  std::vector<std::vector<float>> ring_;
  int emitted_ = 0;
};

}  // namespace

// The registers follow the latents, and then one row of zeros. They all lie at the centre.
Step VideoDecoder::step_of(const VideoLatents& latents, int first_frame, const Tile& tile) const {
  const int frames = shape_.chunk_latents + shape_.tail_latents, lines = tile.down.size, columns = tile.across.size;
  const int points = frames * lines * columns, rows = points + registers_ + 1;
  const int64_t width = program_.feature_width, channels = shape_.channels;
  const auto place = [](int index, int count) {
    return static_cast<float>(2 * index + 1) / static_cast<float>(count) - 1;
  };
  std::vector<float> features(rows * width);
  std::vector<std::array<float, 3>> coordinates(rows);
  for (int row = 0; row < points; ++row) {
    const int t = row / (lines * columns), y = row / columns % lines, x = row % columns;
    const int64_t point =
        (int64_t{first_frame + t} * latents.height + tile.down.start + y) * latents.width + tile.across.start + x;
    for (int c = 0; c < channels; ++c) features[row * width + c] = scale_.own(latents.values[point * channels + c], c);
    features[row * width + channels] = 1;
    coordinates[row] = {place(t, frames), place(y, lines), place(x, columns)};
  }
  for (int r = 0; r < registers_; ++r) features[(points + r) * width + channels + 1 + r] = 1;
  Step step = whole_step(std::move(features), program_.feature_width);
  step.pools.front().rows = points;
  step.coordinates = std::move(coordinates);
  step.conditions = gates_;
  return step;
}

void VideoDecoder::decode(const Runner& runner, const VideoLatents& latents,
                          const std::function<void(const image::Bitmap&)>& emit,
                          const std::function<void(int done, int total)>& report) const {
  const int chunks = (latents.frames - shape_.tail_latents) / shape_.chunk_latents;
  if (chunks < 1 || latents.frames != chunks * shape_.chunk_latents + shape_.tail_latents)
    fail("a video has {}n + {} frames of latents, not {}", shape_.chunk_latents, shape_.tail_latents, latents.frames);
  if (std::min(latents.height, latents.width) < 1 ||
      std::ssize(latents.values) != int64_t{latents.frames} * latents.height * latents.width * shape_.channels)
    fail("{} numbers are not the latents of this video", latents.values.size());

  const std::vector<Tile> tiles = tiles_of(latents.height, latents.width, shape_.side);
  const auto count = static_cast<int>(tiles.size());
  Canvas canvas(shape_, latents);
  const auto make = [&](int index) {
    return step_of(latents, index / count * shape_.chunk_latents, tiles[index % count]);
  };
  // A chunk's frames leave a few after each tile of the next, so that the device need not wait for them.
  const auto use = [&](int index, const std::vector<float>& blocks) {
    canvas.add(index / count, tiles[index % count], blocks);
    const int due = index + 1 == chunks * count ? canvas.frames() : (index + 1 - count) * shape_.chunk_frames / count;
    while (canvas.emitted() < due) emit(canvas.take_next());
    report(index + 1, chunks * count);
  };
  run(runner, program_, {chunks * count, make, use});
}

}  // namespace sluice::diffusion::vae
