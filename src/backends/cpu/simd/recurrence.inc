// The delta rule on a checkpoint S and a log of the updates since (ReplaySSM, Dao AI Lab, 2026). With w_j the product
// of the decays after entry j, and W that of all, both diagonal:
//
//   u = step (v - S W k - sum of (k_j . w_j k) u_j),   y = S W q + sum of (k_j . w_j q) u_j + (k . q) u
//
// Mamba-2 has u = step v. So several rows share one read of S, and several updates one write. S lies in strips of
// [key_dim, kStrip].

constexpr int kStripVectors = 2;
constexpr int64_t kStrip = int64_t{kStripVectors} * kLanes;
static_assert(kWidestStrip % kStrip == 0);

// A probe is a vector that S is multiplied by: a row's W q or W k.
constexpr int kMostProbes = (kRegisters - 4) / kStripVectors >= 2 * kFoldRows ? 2 * kFoldRows : kFoldRows;

struct LogEntry {
  float *u, *k, *decays;
  int64_t decay_step;  // 0 if a vector of equal decays serves all columns

  SLUICE_INLINE Floats decay(int col) const { return load(decays + col * decay_step); }
};

SLUICE_INLINE LogEntry entry_of(const Recurrence& r, int index) {
  float* u = r.log + index * r.head.entry_floats();
  float* k = u + r.head.padded_values();
  return {u, k, k + r.head.key_dim, r.head.decays_by_column() ? 1 : 0};
}

// Applies `count` entries, at most kMost, to S.
template <int kMost>
void fold(const Recurrence& r, int first_entry, int count) {
  if constexpr (kMost > 1) {
    if (count < kMost) return fold<kMost - 1>(r, first_entry, count);
  }
  const int64_t key_dim = r.head.key_dim;
  LogEntry entries[kMost];
  SLUICE_UNROLL for (int e = 0; e < kMost; ++e) entries[e] = entry_of(r, first_entry + e);
  float* decays = r.scratch;
  for (int j = 0; j < key_dim; j += kLanes) {
    Floats decay = splat(1);
    SLUICE_UNROLL for (int e = kMost - 1; e >= 0; --e) {
      store(entries[e].k + j, load(entries[e].k + j) * decay);
      decay *= entries[e].decay(j);
    }
    store(decays + j, decay);
  }

  float* state = r.state;
  for (int first = 0; first < r.head.value_dim; first += kStrip) {
    Floats updates[kMost][kStripVectors];
    SLUICE_UNROLL for (int64_t i = 0; i < kMost * kStripVectors; ++i) {
      updates[i / kStripVectors][i % kStripVectors] = load(entries[i / kStripVectors].u + first + i % kStripVectors * kLanes);
    }
    for (int j = 0; j < key_dim; ++j, state += kStrip) {
      __builtin_prefetch(state + 512, 1);
      const Floats decay = splat(decays[j]);
      Floats sums[kStripVectors];
      SLUICE_UNROLL for (int64_t v = 0; v < kStripVectors; ++v) sums[v] = load(state + v * kLanes) * decay;
      SLUICE_UNROLL for (int e = 0; e < kMost; ++e) {
        const Floats key = splat(entries[e].k[j]);
        SLUICE_UNROLL for (int v = 0; v < kStripVectors; ++v) accumulate(sums[v], key, updates[e][v]);
      }
      SLUICE_UNROLL for (int64_t v = 0; v < kStripVectors; ++v) store(state + v * kLanes, sums[v]);
    }
  }
}

// Multiplies S by `count` probes, at most kMost.
template <int kMost>
void recall(const Recurrence& r, const float* probes, int count, float* results) {
  if constexpr (kMost > 1) {
    if (count < kMost) return recall<kMost - 1>(r, probes, count, results);
  }
  const int64_t key_dim = r.head.key_dim;
  const int64_t stride = r.head.padded_values();
  const float* state = r.state;
  for (int first = 0; first < r.head.value_dim; first += kStrip) {
    Floats sums[kMost][kStripVectors];
    SLUICE_UNROLL for (int i = 0; i < kMost; ++i) {
      SLUICE_UNROLL for (int v = 0; v < kStripVectors; ++v) sums[i][v] = Floats{};
    }
    for (int j = 0; j < key_dim; ++j, state += kStrip) {
      __builtin_prefetch(state + 512);
      Floats column[kStripVectors];
      SLUICE_UNROLL for (int64_t v = 0; v < kStripVectors; ++v) column[v] = load(state + v * kLanes);
      SLUICE_UNROLL for (int i = 0; i < kMost; ++i) {
        const Floats probe = splat(probes[i * key_dim + j]);
        SLUICE_UNROLL for (int v = 0; v < kStripVectors; ++v) accumulate(sums[i][v], probe, column[v]);
      }
    }
    SLUICE_UNROLL for (int i = 0; i < kMost; ++i) {
      SLUICE_UNROLL for (int64_t v = 0; v < kStripVectors; ++v) store(results + i * stride + first + v * kLanes, sums[i][v]);
    }
  }
}

// Writes a row's k and decays into its entry.
void open_entry(const Recurrence& r, int64_t row, const LogEntry& entry) {
  const int key_dim = r.head.key_dim;
  memcpy(entry.k, r.k + row * key_dim, sizeof(float) * key_dim);
  const float* a = r.a + row * r.a_stride;
  const auto decay = [&](Floats x) SLUICE_LAMBDA { return exp(softplus(x) * -r.decay_rate); };
  if (entry.decay_step == 0) return store(entry.decays, decay(splat(*a + *r.dt_bias)));
  for (int j = 0; j < key_dim; j += kLanes) store(entry.decays + j, decay(load(a + j) + load(r.dt_bias + j)));
}

// A row's q and, under a delta rule, its k.
template <int kSides>
struct RowProbes {
  float overlaps[kFoldRows + kMaxDrafts][kSides];  // with each entry's k

  // Takes them back through the log from the row's entry, and leaves them in `probes` as S meets them.
  void trace(const Recurrence& recurrence, int64_t row, int index, float* probes) {
    const Recurrence r = recurrence;
    const int64_t key_dim = r.head.key_dim;
    const float* from[]{r.q + row * key_dim, r.k + row * key_dim};
    for (int e = index; e >= 0; --e) {
      const LogEntry entry = entry_of(r, e);
      Floats sums[kSides]{};
      for (int j = 0; j < key_dim; j += kLanes) {
        const Floats key = load(entry.k + j);
        const Floats decay = entry.decay(j);
        SLUICE_UNROLL for (int side = 0; side < kSides; ++side) {
          const Floats probe = load(from[side] + j);
          sums[side] = fma(key, probe, sums[side]);
          store(probes + side * key_dim + j, probe * decay);
        }
      }
      SLUICE_UNROLL for (int side = 0; side < kSides; ++side) {
        overlaps[e][side] = reduce<add>(sums[side]);
        from[side] = probes + side * key_dim;
      }
    }
  }

  // Completes the row's entry and its y, given what S made of the probes.
  void finish(const Recurrence& recurrence, int64_t row, int index, const float* recalled) const {
    const Recurrence r = recurrence;
    const int64_t entry_floats = r.head.entry_floats();
    for (int i = 0; i < r.head.value_dim; i += kLanes) {
      Floats sums[kSides];
      SLUICE_UNROLL for (int side = 0; side < kSides; ++side) sums[side] = load(recalled + side * r.head.padded_values() + i);
      for (int e = 0; e < index; ++e) {
        const Floats u = load(r.log + e * entry_floats + i);
        SLUICE_UNROLL for (int side = 0; side < kSides; ++side) sums[side] = fma(u, splat(overlaps[e][side]), sums[side]);
      }
      Floats u = load(r.v + row * r.head.value_dim + i);
      if constexpr (kSides == 2) u -= sums[1];
      u *= r.steps[row];
      store(r.log + index * entry_floats + i, u);
      store(r.y + row * r.stride + i, fma(u, splat(overlaps[index][0]), sums[0]));
    }
  }
};

template <int kSides>
int recur_rows(const Recurrence& r) {
  constexpr int kMostRows = std::min(kMostProbes / kSides, kFoldRows);
  const int64_t probes_floats = int64_t{kSides} * r.head.key_dim;
  float* recalled = r.scratch + kMostRows * probes_floats;
  const int first_draft = r.rows - r.drafts;
  int logged = r.logged;
  for (int row = 0; row < r.rows;) {
    const int count = std::min(kMostRows, r.rows - row);
    if (row < first_draft && logged + std::min(count, first_draft - row) > kFoldRows) {
      for (int e = 0; e < logged; e += kFoldRows) fold<kFoldRows>(r, e, logged - e);
      logged = 0;
    }
    RowProbes<kSides> rows[kMostRows];
    for (int i = 0; i < count; ++i) open_entry(r, row + i, entry_of(r, logged + i));
    for (int i = 0; i < count; ++i) rows[i].trace(r, row + i, logged + i, r.scratch + i * probes_floats);
    recall<kMostProbes>(r, r.scratch, count * kSides, recalled);
    for (int i = 0; i < count; ++i) rows[i].finish(r, row++, logged++, recalled + r.head.padded_values() * kSides * i);
  }
  return logged - r.drafts;
}

int recur(const Recurrence& r) { return r.head.rule == op::GatedDelta::Rule::mamba2 ? recur_rows<1>(r) : recur_rows<2>(r); }
