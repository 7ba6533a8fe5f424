// Functions of one row.

constexpr float kMinusInfinity = -std::numeric_limits<float>::infinity();

// 2^n times a series in the remainder r = x - n ln 2, to two units in the last place. Exactly 0 below -88.
SLUICE_INLINE Floats exp(Floats x) {
  constexpr float kRounder = 0x1.8p23F + 127;  // adding it leaves n's exponent field at the end of the mantissa
  x = min(splat(88), max(splat(-88), x));
  const Floats rounded = fma(x, splat(1.44269504F), splat(kRounder));
  const Floats n = rounded - kRounder;
  const Floats r =
      fma(n, splat(2.12194440e-4F), fma(n, splat(-0.693359375F), x));  // ln 2 in two parts (Cody and Waite)
  Floats series = fma(r, splat(1.0F / 720), splat(1.0F / 120));
  series = fma(r, fma(r, series, splat(1.0F / 24)), splat(1.0F / 6));
  series = fma(r, fma(r, fma(r, series, splat(0.5F)), splat(1)), splat(1));
  return series * as<Floats>(as<Words>(rounded) << 23);
}

SLUICE_INLINE Floats sigmoid(Floats x) { return 1.0F / (1.0F + exp(-x)); }
SLUICE_INLINE Floats silu(Floats x) { return x / (1.0F + exp(-x)); }

SLUICE_INLINE Floats tanh(Floats x) { return 1.0F - 2.0F / (1.0F + exp(x + x)); }
SLUICE_INLINE Floats relu(Floats x) { return max(Floats{}, x); }

// The first coefficient is that of the highest power.
template <typename... Rest>
SLUICE_INLINE Floats polynomial(Floats x, float first, Rest... rest) {
  Floats sum = splat(first);
  ((sum = fma(sum, x, splat(rest))), ...);
  return sum;
}

// With erfc from Abramowitz and Stegun, 7.1.26, which is within 1.5e-7.
SLUICE_INLINE Floats gelu(Floats x) {
  const Floats t = 1.0F / fma(abs(x), splat(0.3275911F * 0.70710678F), splat(1));
  const Floats series = polynomial(t, 1.061405429F, -1.453152027F, 1.421413741F, -0.284496736F, 0.254829592F);
  return fma(abs(x) * -0.5F * t, series * exp(x * x * -0.5F), relu(x));
}

// ln(1 + t) is 2 atanh(t / (2 + t)).
SLUICE_INLINE Floats softplus(Floats x) {
  const Floats t = exp(-abs(x));
  const Floats s = t / (2.0F + t);
  return fma(s + s, polynomial(s * s, 1.0F / 13, 1.0F / 11, 1.0F / 9, 1.0F / 7, 1.0F / 5, 1.0F / 3, 1.0F), relu(x));
}

template <Activation kActivation>
SLUICE_INLINE Floats gated(Floats x, Floats factor) {
  using enum Activation;
  if constexpr (kActivation == clamped_swiglu) {
    x = min(splat(kSwigluLimit), x);
    return x * sigmoid(x * kSwigluSlope) * (1.0F + min(splat(kSwigluLimit), max(splat(-kSwigluLimit), factor)));
  }
  if constexpr (kActivation == silu) x = cpu::silu(x);
  if constexpr (kActivation == gelu) x = cpu::gelu(x);
  if constexpr (kActivation == gelu_tanh) x *= sigmoid(x * polynomial(x * x, 1.59576912F * 0.044715F, 1.59576912F));
  if constexpr (kActivation == relu) x = cpu::relu(x);
  if constexpr (kActivation == relu2) x *= cpu::relu(x);
  if constexpr (kActivation == tanh) x = cpu::tanh(x);
  return x * factor;
}

// Where a vector lies in a row. The last one may have fewer elements than lanes, and reads as zero beyond them.
template <bool kWhole>
struct Place {
  int first;
  int count;

  SLUICE_INLINE Floats of(const float* row) const {
    Floats x{};
    __builtin_memcpy(&x, row + first, kWhole ? sizeof x : sizeof(float) * count);
    return x;
  }

  SLUICE_INLINE Floats of(const float* row, float otherwise) const { return row != nullptr ? of(row) : splat(otherwise); }
  SLUICE_INLINE Floats only(Floats x) const { return kWhole ? x : lane_indices() < count ? x : Floats{}; }

  SLUICE_INLINE void set(float* row, Floats x) const {
    __builtin_memcpy(row + first, &x, kWhole ? sizeof x : sizeof(float) * count);
  }
};

template <typename Body>
SLUICE_INLINE void for_each_vector(int count, const Body& body) {
  int first = 0;
  for (; first + kLanes <= count; first += kLanes) body(Place<true>{first, kLanes});
  if (first < count) [[unlikely]] body(Place<false>{first, (count - first) & (kLanes - 1)});
}

void standardise(const float* x, const Standardisation& standardisation, float* y) {
  const Standardisation how = standardisation;
  const auto count = static_cast<float>(how.count);
  Floats sum{};
  if (how.centred) for_each_vector(how.count, [&](auto at) SLUICE_LAMBDA { sum += at.of(x); });
  const float mean = reduce<add>(sum) / count;
  Floats squares{};
  for_each_vector(how.count, [&](auto at) SLUICE_LAMBDA {
    const Floats deviation = at.only(at.of(x) - mean);
    squares = fma(deviation, deviation, squares);
  });
  const float factor = 1 / std::sqrt(reduce<add>(squares) / count + how.eps);
  for_each_vector(how.count, [&](auto at) SLUICE_LAMBDA {
    at.set(y, fma((at.of(x) - mean) * factor, at.of(how.scales), at.of(how.biases, 0)));
  });
}

template <Activation kActivation>
void activate_rows(const Gating& gating) {
  const Gating g = gating;
  for (int row = 0; row < g.rows; ++row) {
    const float* factors = g.factors != nullptr ? g.factors + row * g.stride : nullptr;
    for_each_vector(g.cols, [&](auto at) SLUICE_LAMBDA {
      at.set(g.y + row * g.y_stride, gated<kActivation>(at.of(g.x + row * g.stride), at.of(factors, 1)));
    });
  }
}

void activate(const Gating& gating) {
  using enum Activation;
  switch (gating.activation) {
    case none: return activate_rows<none>(gating);
    case silu: return activate_rows<silu>(gating);
    case gelu: return activate_rows<gelu>(gating);
    case gelu_tanh: return activate_rows<gelu_tanh>(gating);
    case relu: return activate_rows<relu>(gating);
    case relu2: return activate_rows<relu2>(gating);
    case tanh: return activate_rows<tanh>(gating);
    case clamped_swiglu: return activate_rows<clamped_swiglu>(gating);
  }
}

void gate_with_sigmoid(const float* x, const float* gates, int count, float* y) {
  for_each_vector(count, [&](auto at) SLUICE_LAMBDA { at.set(y, at.of(x) * sigmoid(at.of(gates))); });
}

void soft_cap(float* x, float cap, int count) {
  for_each_vector(count, [&](auto at) SLUICE_LAMBDA { at.set(x, tanh(at.of(x) * (1 / cap)) * cap); });
}

void scale(const float* x, float factor, int count, float* y) {
  for_each_vector(count, [&](auto at) SLUICE_LAMBDA { at.set(y, at.of(x) * factor); });
}

void add_scaled(const float* x, float factor, int count, float* y) {
  for_each_vector(count, [&](auto at) SLUICE_LAMBDA { at.set(y, fma(at.of(x), splat(factor), at.of(y))); });
}

template <typename T>
SLUICE_INLINE void rotate_pair(float* first, float* second, T cosine, T sine) {
  const T a = load<T>(first);
  const T b = load<T>(second);
  store(first, a * cosine - b * sine);
  store(second, b * cosine + a * sine);
}

void rotate(float* x, const float* cosines, const float* sines, int pairs, bool interleaved) {
  int64_t i = 0;
  for (; interleaved && i < pairs; ++i) rotate_pair(x + 2 * i, x + 2 * i + 1, cosines[i], sines[i]);
  for (; i + kLanes <= pairs; i += kLanes) rotate_pair(x + i, x + pairs + i, load(cosines + i), load(sines + i));
  for (; i < pairs; ++i) rotate_pair(x + i, x + pairs + i, cosines[i], sines[i]);
}

void to_f16(const float* x, int count, uint16_t* y) {
  constexpr float kLargestF16 = 65504;
  for (int i = 0; i < count; i += kLanes)
    store_f16(y + i, min(max(load(x + i), splat(-kLargestF16)), splat(kLargestF16)));
}

float largest(const float* x, int count) {
  Floats best = splat(kMinusInfinity);
  for (int i = 0; i < count; i += kLanes) best = max(load(x + i), best);
  return reduce<max>(best);
}

double exponentiate(const float* x, float shift, float factor, int count, float* y) {
  constexpr int kRun = 64 * kLanes;  // short enough to add up in floats
  double total = 0;
  for (int first = 0; first < count; first += kRun) {
    Floats sum{};
    for (int i = first; i < std::min(first + kRun, count); i += kLanes) {
      const Floats power = exp((load(x + i) - shift) * factor);
      store(y + i, power);
      sum += power;
    }
    total += reduce<add>(sum);
  }
  return total;
}
