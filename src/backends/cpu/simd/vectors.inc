// Vectors of kLanes elements, in the compiler's generic notation.

using Floats = float __attribute__((vector_size(4 * kLanes)));
using Ints = int32_t __attribute__((vector_size(4 * kLanes)));
using Words = uint32_t __attribute__((vector_size(4 * kLanes)));
using Halves = uint16_t __attribute__((vector_size(2 * kLanes)));

constexpr uint32_t kSignBit = 0x80000000U;

template <typename To, typename From>
SLUICE_INLINE To as(From from) {
  return __builtin_bit_cast(To, from);
}

template <typename Vector = Floats>
SLUICE_INLINE Vector load(const void* from) {
  Vector vector;
  __builtin_memcpy(&vector, from, sizeof vector);
  return vector;
}

template <typename Vector>
SLUICE_INLINE void store(void* to, Vector vector) {
  __builtin_memcpy(to, &vector, sizeof vector);
}

SLUICE_INLINE Floats splat(float x) { return x - Floats{}; }

// Both return `b` if either is NaN.
SLUICE_INLINE Floats max(Floats a, Floats b) { return a > b ? a : b; }
SLUICE_INLINE Floats min(Floats a, Floats b) { return a < b ? a : b; }

SLUICE_INLINE Floats abs(Floats x) { return as<Floats>(as<Words>(x) & ~kSignBit); }

SLUICE_INLINE Ints lane_indices() {
  constexpr int32_t kIndices[]{0, 1, 2, 3, 4, 5, 6, 7, 8, 9, 10, 11, 12, 13, 14, 15};
  return load<Ints>(kIndices);
}

// Exchanges each lane with the one whose index differs in the bit kDistance.
template <int kDistance, int... kIndices>
SLUICE_INLINE Floats swap_lanes(Floats x, std::integer_sequence<int, kIndices...> /*lanes*/) {
  return __builtin_shufflevector(x, x, (kIndices ^ kDistance)...);
}

SLUICE_INLINE Floats add(Floats a, Floats b) { return a + b; }

template <Floats (*kCombine)(Floats, Floats), int kDistance = kLanes / 2>
SLUICE_INLINE float reduce(Floats x) {
  if constexpr (kDistance == 0) {
    return x[0];
  } else {
    return reduce<kCombine, kDistance / 2>(
        kCombine(x, swap_lanes<kDistance>(x, std::make_integer_sequence<int, kLanes>())));
  }
}

template <Floats (*kCombine)(Floats, Floats), int kDistance, int... kIndices>
SLUICE_INLINE Floats merge_lanes(Floats a, Floats b, std::integer_sequence<int, kIndices...> /*lanes*/) {
  return kCombine(__builtin_shufflevector(a, b, (kIndices + (kIndices & kDistance ? kLanes : 0))...),
                  __builtin_shufflevector(a, b, ((kIndices ^ kDistance) + (kIndices & kDistance ? kLanes : 0))...));
}

// Lane i is the reduction of x[i]. It takes a third of the instructions that reducing each by itself would.
template <Floats (*kCombine)(Floats, Floats), int kCount = kLanes>
SLUICE_INLINE Floats reduce_each(const Floats* x) {
  if constexpr (kCount == 1) {
    return *x;
  } else {
    return merge_lanes<kCombine, kCount / 2>(reduce_each<kCombine, kCount / 2>(x),
                                             reduce_each<kCombine, kCount / 2>(x + kCount / 2),
                                             std::make_integer_sequence<int, kLanes>());
  }
}

// word(lane) in each lane. A gather instruction is slower than these loads on Zen 3.
template <typename Word>
SLUICE_INLINE Words gather(const Word& word) {
  return [&]<int... kIndices>(std::integer_sequence<int, kIndices...> /*lanes*/) SLUICE_LAMBDA { return Words{word(kIndices)...}; }(std::make_integer_sequence<int, kLanes>());
}

// Four bytes, in every lane.
SLUICE_INLINE Ints splat_quad(const int8_t* x, int64_t quad) { return load<int32_t>(x + 4 * quad) - Ints{}; }
