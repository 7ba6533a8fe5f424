// The parts of attention and of the recurrent layers that are neither products nor recurrences.

void weigh_page(const float* scores, int visible, RunningSoftmax& softmax, const Staged& weights, int row, float* sums,
                int dim) {
  Floats masked[kPageTokens / kLanes];
  Floats best = splat(softmax.largest);
  SLUICE_UNROLL for (int i = 0; i < kPageTokens; i += kLanes) {
    masked[i / kLanes] = lane_indices() < visible - i ? load(scores + i) : splat(kMinusInfinity);
    best = max(masked[i / kLanes], best);
  }
  const float largest = reduce<max>(best);
  if (largest > softmax.largest) {
    const float shrink = exp(splat(softmax.largest - largest))[0];
    scale(sums, shrink, dim, sums);
    softmax = {largest, softmax.sum * shrink};
  }

  const StagedRow staged = locate(weights, row);
  Floats sum{};
  const int cols = weights.cols;
  SLUICE_UNROLL for (int i = 0; i < kPageTokens; i += kLanes) {
    if (i == cols) break;
    const Floats weight = exp(masked[i / kLanes] - largest);
    store(staged.at(i), weight);
    sum += weight;
  }
  softmax.sum += reduce<add>(sum);
}

// `kWidth` is the convolution's, or 0 for any.
template <int kWidth>
void convolve_rows(const Convolution& convolution) {
  const Convolution c = convolution;
  const int width = kWidth > 0 ? kWidth : c.width;
  // Row `row` of the history followed by x.
  const auto input = [&](int row) {
    return row < width - 1 ? c.history + (c.accepted + row) * c.stride : c.x + (row + 1 - width) * c.stride;
  };
  for (int row = 0; row < c.rows; ++row) {
    float* y = c.y + int64_t{row} * c.channels;
    for (int i = 0; i < c.channels; i += kLanes) {
      __builtin_prefetch(c.x + (row + 4) * c.stride + i, 0, 2);
      Floats sum = load_or_zero(c.biases, i);
      SLUICE_UNROLL for (int tap = 0; tap < width; ++tap) {
        sum = fma(load(c.taps + int64_t{tap} * c.channels + i), load(input(row + tap) + i), sum);
      }
      store(y + i, sum);
    }
    for (int i = 0; i < c.channels; i += kLanes) store(y + i, silu(load(y + i)));
    if (c.length != 0) scale(y, c.length / std::sqrt(sum_of_squares(y, c.channels) + 1e-6F), c.channels, y);
  }
  for (int row = 0; row < width - 1 + c.drafts; ++row) {
    memcpy(c.history + row * c.stride, input(c.rows - c.drafts + row), sizeof(float) * c.channels);
  }
}

void convolve(const Convolution& c) { c.width == 4 ? convolve_rows<4>(c) : convolve_rows<0>(c); }
