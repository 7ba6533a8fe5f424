// Dot products on x86 before VNNI. Widening takes a second multiply, so a run of pairs is first added up in 16 bits.

constexpr bool kPairsInt16 = true;
constexpr bool kSignedLevels = false;

struct Dot {
  Ints total;
  Native pairs;

  SLUICE_INLINE void add(Words levels, const int8_t* x, int quad, int run) {
    const Native products = multiply_pairs(as<Native>(levels), as<Native>(splat_quad(x, quad)));
    pairs = in_order(quad % run == 0 ? products : add_int16(pairs, products));
    if (quad % run == run - 1) total = in_order(total + add_pairs(pairs, as<Native>(Ints{} + 0x10001)));
  }

  SLUICE_INLINE void add_scaled(Words levels, const int8_t* x, int quad, int32_t scales) {
    const Native products = multiply_pairs(as<Native>(levels), as<Native>(splat_quad(x, quad)));
    total = in_order(total + add_pairs(products, as<Native>(scales - Ints{})));
  }

  // Keeps GCC from reassociating the sums, which spills them.
  template <typename Vector>
  static SLUICE_INLINE Vector in_order(Vector x) {
    asm volatile("" : "+v"(x));
    return x;
  }
};
