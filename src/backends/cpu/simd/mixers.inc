// The parts of attention and of the delta net that are not matrix products.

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
  SLUICE_UNROLL for (int i = 0; i < kPageTokens; i += kLanes) {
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
      Floats sum{};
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

// The delta rule on a checkpoint S and a log of the updates since (ReplaySSM, Dao AI Lab, 2026). With w_j the product
// of the decays after entry j, and W that of all:
//
//   u = beta (v - W S k - sum of w_j (k_j . k) u_j),   y = W S q + sum of w_j (k_j . q) u_j + (k . q) u
//
// So several rows share one read of S, and several updates one write. S lies in strips of [key_dim, kStrip].
constexpr int kStripVectors = 2;
constexpr int64_t kStrip = int64_t{kStripVectors} * kLanes;
constexpr int kRecallRows = (kRegisters - 4) / (2 * kStripVectors) >= kFoldRows ? kFoldRows : kFoldRows / 2;
static_assert(kValueDimMultiple % kStrip == 0);

struct LogEntry {
  float *u, *k, *decay;
};

SLUICE_INLINE LogEntry entry_of(const Recurrence& r, int index) {
  float* u = r.log + index * log_entry_floats(r.key_dim, r.value_dim);
  return {u, u + r.value_dim, u + r.value_dim + r.key_dim};
}

// Applies `count` entries, at most kMost, to S.
template <int kMost>
void fold(const Recurrence& r, int first_entry, int count) {
  if constexpr (kMost > 1) {
    if (count < kMost) return fold<kMost - 1>(r, first_entry, count);
  }
  const int key_dim = r.key_dim;
  float* state = r.state;
  for (int first = 0; first < r.value_dim; first += kStrip) {
    const float* keys[kMost];
    Floats updates[kMost][kStripVectors];
    float decay = 1;
    SLUICE_UNROLL for (int e = kMost - 1; e >= 0; --e) {
      const LogEntry entry = entry_of(r, first_entry + e);
      keys[e] = entry.k;
      SLUICE_UNROLL for (int64_t v = 0; v < kStripVectors; ++v) updates[e][v] =
          load(entry.u + first + v * kLanes) * decay;
      decay *= *entry.decay;
    }
    for (int j = 0; j < key_dim; ++j, state += kStrip) {
      __builtin_prefetch(state + 512, 1);
      Floats sums[kStripVectors];
      SLUICE_UNROLL for (int64_t v = 0; v < kStripVectors; ++v) sums[v] = load(state + v * kLanes) * decay;
      SLUICE_UNROLL for (int e = 0; e < kMost; ++e) {
        const Floats key = splat(keys[e][j]);
        SLUICE_UNROLL for (int v = 0; v < kStripVectors; ++v) accumulate(sums[v], key, updates[e][v]);
      }
      SLUICE_UNROLL for (int64_t v = 0; v < kStripVectors; ++v) store(state + v * kLanes, sums[v]);
    }
  }
}

// For `count` rows, at most kMost, leaves S k in the u of their entries and S q in their y.
template <int kMost>
void recall(const Recurrence& r, int64_t first_row, int first_entry, int count) {
  if constexpr (kMost > 1) {
    if (count < kMost) return recall<kMost - 1>(r, first_row, first_entry, count);
  }
  const int64_t key_dim = r.key_dim;
  const float* inputs[]{r.k + first_row * key_dim, r.q + first_row * key_dim};
  const float* state = r.state;
  for (int first = 0; first < r.value_dim; first += kStrip) {
    Floats sums[2 * kMost][kStripVectors];
    SLUICE_UNROLL for (int i = 0; i < 2 * kMost * kStripVectors; ++i) sums[i / kStripVectors][i % kStripVectors] =
        Floats{};
    for (int j = 0; j < key_dim; ++j, state += kStrip) {
      __builtin_prefetch(state + 512);
      Floats column[kStripVectors];
      SLUICE_UNROLL for (int64_t v = 0; v < kStripVectors; ++v) column[v] = load(state + v * kLanes);
      SLUICE_UNROLL for (int i = 0; i < 2 * kMost; ++i) {
        const Floats input = splat(inputs[i % 2][i / 2 * key_dim + j]);
        SLUICE_UNROLL for (int v = 0; v < kStripVectors; ++v) accumulate(sums[i][v], input, column[v]);
      }
    }
    SLUICE_UNROLL for (int i = 0; i < 2 * kMost; ++i) {
      float* to = i % 2 == 0 ? entry_of(r, first_entry + i / 2).u : r.y + (first_row + i / 2) * r.stride;
      SLUICE_UNROLL for (int64_t v = 0; v < kStripVectors; ++v) store(to + first + v * kLanes, sums[i][v]);
    }
  }
}

// Completes a recalled row's entry and its y.
void append(const Recurrence& recurrence, int64_t row, int index) {
  const Recurrence r = recurrence;
  const LogEntry own = entry_of(r, index);
  const float* q = r.q + row * r.key_dim;
  memcpy(own.k, r.k + row * r.key_dim, sizeof(float) * r.key_dim);
  *own.decay = r.decays[row];

  float with_k[kFoldRows + kMaxDrafts];
  float with_q[kFoldRows + kMaxDrafts];
  float decay = 1;
  for (int e = index; e >= 0; --e) {
    const LogEntry entry = entry_of(r, e);
    Floats k_sum{};
    Floats q_sum{};
    for (int j = 0; j < r.key_dim; j += kLanes) {
      k_sum = fma(load(entry.k + j), load(own.k + j), k_sum);
      q_sum = fma(load(entry.k + j), load(q + j), q_sum);
    }
    with_k[e] = reduce<add>(k_sum) * decay;
    with_q[e] = reduce<add>(q_sum) * decay;
    decay *= *entry.decay;
  }

  float* y = r.y + row * r.stride;
  for (int i = 0; i < r.value_dim; i += kLanes) {
    Floats recalled = load(own.u + i) * decay;
    Floats output = load(y + i) * decay;
    for (int e = 0; e < index; ++e) {
      const Floats u = load(entry_of(r, e).u + i);
      recalled = fma(u, splat(with_k[e]), recalled);
      output = fma(u, splat(with_q[e]), output);
    }
    const Floats u = (load(r.v + row * r.value_dim + i) - recalled) * r.betas[row];
    store(own.u + i, u);
    store(y + i, fma(u, splat(with_q[index]), output));
  }
}

int recur(const Recurrence& r) {
  const int first_draft = r.rows - r.drafts;
  int logged = r.logged;
  for (int row = 0; row < r.rows;) {
    const int count = std::min(kRecallRows, r.rows - row);
    if (row < first_draft && logged + std::min(count, first_draft - row) > kFoldRows) {
      for (int e = 0; e < logged; e += kFoldRows) fold<kFoldRows>(r, e, logged - e);
      logged = 0;
    }
    recall<kRecallRows>(r, row, logged, count);
    for (int i = 0; i < count; ++i) append(r, row++, logged++);
  }
  return logged - r.drafts;
}
