// Dot products on x86 with VNNI, whose one instruction is add_quads(total, levels, x).

constexpr bool kPairsInt16 = false;
constexpr bool kSignedLevels = false;

struct Dot {
  Ints total;

  SLUICE_INLINE void add(Words levels, const int8_t* x, int quad, int /*run*/) {
    total = as<Ints>(add_quads(as<Native>(total), as<Native>(levels), as<Native>(splat_quad(x, quad))));
  }
};
