#include "image/resize.h"

#include <algorithm>
#include <array>
#include <cmath>
#include <numbers>
#include <numeric>

namespace sluice::image {
namespace {

// Keys, "Cubic convolution interpolation for digital image processing", 1981, with a = -1/2.
double cubic(double x) {
  x = std::abs(x);
  if (x < 1) return (1.5 * x - 2.5) * x * x + 1;
  return x < 2 ? ((x - 5) * x + 8) * x * -0.5 + 2 : 0;
}

// With three lobes.
double lanczos(double x) {
  const auto sinc = [](double at) { return at == 0 ? 1 : std::sin(std::numbers::pi * at) / (std::numbers::pi * at); };
  return std::abs(x) < 3 ? sinc(x) * sinc(x / 3) : 0;
}

// What each position along one axis is a weighted sum of.
class Filter {
 public:
  struct Taps {
    int first = 0;
    std::vector<int> weights;
  };

  Filter(int from, int to, Kernel kernel) : taps_(to) {
    const bool is_cubic = kernel == Kernel::bicubic;
    const auto weigh = is_cubic ? cubic : lanczos;
    const double scale = static_cast<double>(from) / to, stretch = std::max(scale, 1.0);
    const double reach = (is_cubic ? 2 : 3) * stretch;
    std::vector<std::vector<double>> exact(to);
    double largest = 0;
    for (int i = 0; i < to; ++i) {
      const double centre = scale * (i + 0.5);
      taps_[i].first = std::max(static_cast<int>(std::lround(centre - reach)), 0);
      const int end = std::min(static_cast<int>(std::lround(centre + reach)), from);
      for (int j = taps_[i].first; j < end; ++j) exact[i].push_back(weigh((j - centre + 0.5) / stretch));
      const double sum = std::accumulate(exact[i].begin(), exact[i].end(), 0.0);
      for (double& weight : exact[i]) largest = std::max(largest, weight /= sum);
    }
    constexpr int kMostBits = 22;  // which leaves an int room for the sums
    while (bits_ < kMostBits && (!is_cubic || std::lround(std::ldexp(largest, bits_ + 1)) <= INT16_MAX)) ++bits_;
    for (int i = 0; i < to; ++i) {
      for (const double weight : exact[i]) {
        taps_[i].weights.push_back(static_cast<int>(std::lround(std::ldexp(weight, bits_))));
      }
    }
  }

  const Taps& operator[](int position) const { return taps_[position]; }
  int bits() const { return bits_; }

 private:
  std::vector<Taps> taps_;
  int bits_ = 0;
};

uint8_t to_byte(int sum, int bits) {
  return static_cast<uint8_t>(std::clamp((sum + (1 << (bits - 1))) >> bits, 0, 255));
}

Bitmap resize_across(const Bitmap& source, int width, Kernel kernel) {
  const Filter filter(source.width, width, kernel);
  Bitmap result{width, source.height};
  uint8_t* out = result.bytes.data();
  for (int y = 0; y < source.height; ++y) {
    for (int x = 0; x < width; ++x) {
      const uint8_t* in = source.at(filter[x].first, y);
      std::array<int, kChannels> sums{};
      for (const int weight : filter[x].weights) {
        for (int& sum : sums) sum += weight * *in++;
      }
      for (const int sum : sums) *out++ = to_byte(sum, filter.bits());
    }
  }
  return result;
}

Bitmap resize_down(const Bitmap& source, int height, Kernel kernel) {
  const Filter filter(source.height, height, kernel);
  Bitmap result{source.width, height};
  std::vector<int> sums;
  for (int y = 0; y < height; ++y) {
    sums.assign(size_t{kChannels} * source.width, 0);
    const uint8_t* in = source.at(0, filter[y].first);
    for (const int weight : filter[y].weights) {
      for (int& sum : sums) sum += weight * *in++;
    }
    std::ranges::transform(sums, result.at(0, y), [bits = filter.bits()](int sum) { return to_byte(sum, bits); });
  }
  return result;
}

}  // namespace

Bitmap resize(Bitmap source, int width, int height, Kernel kernel) {
  if (source.width != width) source = resize_across(source, width, kernel);
  if (source.height != height) source = resize_down(source, height, kernel);
  return source;
}

}  // namespace sluice::image
