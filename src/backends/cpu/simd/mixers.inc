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

void convolve(const Convolution& convolution) {
  const Convolution c = convolution;
  const int remembered = c.width - 1;
  // Row `row` of the history followed by x.
  const auto input = [&](int row) {
    return row < remembered ? c.history + (c.accepted + row) * c.stride : c.x + (row - remembered) * c.stride;
  };
  for (int row = 0; row < c.rows; ++row) {
    float* y = c.y + int64_t{row} * c.channels;
    for (int i = 0; i < c.channels; i += kLanes) {
      __builtin_prefetch(c.x + (row + 4) * c.stride + i);
      Floats sum{};
      for (int tap = 0; tap < c.width; ++tap)
        sum = fma(load(c.taps + tap * c.stride + i), load(input(row + tap) + i), sum);
      store(y + i, silu(sum));
    }
    if (c.length != 0) scale(y, c.length / std::sqrt(sum_of_squares(y, c.channels) + 1e-6F), c.channels, y);
  }
  for (int row = 0; row < remembered + c.drafts; ++row)
    memcpy(c.history + row * c.stride, input(c.rows - c.drafts + row), sizeof(float) * c.channels);
}

// Value dimensions are independent, so the state is kept in strips of [key_dim, kStrip] that stay in the first-level
// cache for all tokens. One pass over a strip updates it, reads it with q, and reads it with the next token's k.
void recur(const Recurrence& recurrence) {
  constexpr int kVectors = 2;
  constexpr int64_t kStrip = int64_t{kVectors} * kLanes;
  static_assert(kValueDimMultiple % kStrip == 0);
  const Recurrence r = recurrence;
  const int64_t entry_floats = log_entry_floats(r.key_dim, r.value_dim);
  const int first_draft = r.rows - r.drafts;
  for (int64_t first = 0; first < r.value_dim; first += kStrip) {
    float* strip = r.state + first * r.key_dim;
    for (const float* entry = r.log; entry < r.log + r.accepted * entry_floats; entry += entry_floats) {
      const float* k = entry + r.value_dim;
      const Floats decay = splat(k[r.key_dim]);
      Floats update[kVectors];
      SLUICE_UNROLL for (int64_t v = 0; v < kVectors; ++v) update[v] = load(entry + first + v * kLanes);
      for (int j = 0; j < r.key_dim; ++j) {
        SLUICE_UNROLL for (int64_t v = 0; v < kVectors; ++v) {
          float* state = strip + j * kStrip + v * kLanes;
          store(state, fma(splat(k[j]), update[v], decay * load(state)));
        }
      }
    }
    Floats recalled[kVectors]{};
    for (int j = 0; j < r.key_dim; ++j) {
      SLUICE_UNROLL for (int64_t v = 0; v < kVectors; ++v) {
        recalled[v] = fma(load(strip + j * kStrip + v * kLanes), splat(r.k[j]), recalled[v]);
      }
    }
    for (int64_t row = 0; row < r.rows; ++row) {
      const float* q = r.q + row * r.key_dim;
      const float* k = r.k + row * r.key_dim;
      const float* next_k = row + 1 < r.rows ? k + r.key_dim : k;
      const Floats decay = splat(r.decays[row]);
      Floats update[kVectors];
      Floats output[kVectors]{};
      SLUICE_UNROLL for (int64_t v = 0; v < kVectors; ++v) {
        update[v] = (load(r.v + row * r.value_dim + first + v * kLanes) - decay * recalled[v]) * r.betas[row];
        recalled[v] = Floats{};
        if (row >= first_draft) store(r.log + (row - first_draft) * entry_floats + first + v * kLanes, update[v]);
      }
      const float* from = row > first_draft ? r.spare : strip;
      float* to = row >= first_draft ? r.spare : strip;
      const float* upcoming = row + 1 < r.rows ? strip : strip + r.key_dim * kStrip;
      for (int j = 0; j < r.key_dim; ++j) {
        __builtin_prefetch(upcoming + j * kStrip, 1);
        const Floats key = splat(k[j]);
        const Floats query = splat(q[j]);
        const Floats next_key = splat(next_k[j]);
        SLUICE_UNROLL for (int64_t v = 0; v < kVectors; ++v) {
          const Floats state = fma(key, update[v], decay * load(from + j * kStrip + v * kLanes));
          store(to + j * kStrip + v * kLanes, state);
          output[v] = fma(state, query, output[v]);
          recalled[v] = fma(state, next_key, recalled[v]);
        }
      }
      SLUICE_UNROLL for (int64_t v = 0; v < kVectors; ++v) store(r.y + row * r.stride + first + v * kLanes, output[v]);
    }
  }
  for (int64_t row = first_draft; row < r.rows; ++row) {
    float* k = r.log + (row - first_draft) * entry_floats + r.value_dim;
    memcpy(k, r.k + row * r.key_dim, sizeof(float) * r.key_dim);
    k[r.key_dim] = r.decays[row];
  }
}
