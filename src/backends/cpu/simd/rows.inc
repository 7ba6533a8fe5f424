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

void normalise(const float* x, const op::RmsNorm& norm, float* y) {
  const int count = static_cast<int>(norm.scale.size());
  const InputRow input = read_input(x, &norm, count);
  for (int i = 0; i < count; i += kLanes) store(y + i, input.at(i));
}

template <Floats (*kGate)(Floats)>
void gate_with(const float* x, const float* gates, int count, float* y) {
  for (int i = 0; i < count; i += kLanes) store(y + i, load(x + i) * kGate(load(gates + i)));
}

void scale(const float* x, float factor, int count, float* y) {
  for (int i = 0; i < count; i += kLanes) store(y + i, load(x + i) * factor);
}

void add_scaled(const float* x, float factor, int count, float* y) {
  for (int i = 0; i < count; i += kLanes) store(y + i, fma(load(x + i), splat(factor), load(y + i)));
}

template <typename T>
SLUICE_INLINE void rotate_pair(float* first, float* second, T cosine, T sine) {
  const T a = load<T>(first);
  const T b = load<T>(second);
  store(first, a * cosine - b * sine);
  store(second, b * cosine + a * sine);
}

void rotate(float* x, const float* cosines, const float* sines, int pairs) {
  int i = 0;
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
