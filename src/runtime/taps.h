#pragma once

namespace sluice {

// How a convolution reads along one axis.
struct Taps {
  static constexpr int kZero = -1;

  int count = 1;
  int before = 0;  // padding
  int stride = 1;
  int dilation = 1;
  bool mirrored = false;  // pads with a mirror image about the outermost points, in place of zeros

  // Which of the input's `size` points an output point meets at a tap, or kZero.
  constexpr int source(int point, int tap, int size) const {
    int at = point * stride + tap * dilation - before;
    if (mirrored) at = at < 0 ? -at : at < size ? at : 2 * (size - 1) - at;
    return at >= 0 && at < size ? at : kZero;
  }
};

}  // namespace sluice
