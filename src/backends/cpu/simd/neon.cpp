#ifdef __aarch64__

#include <arm_neon.h>

#include "backends/cpu/simd/prelude.h"

namespace sluice::cpu {
namespace {

SLUICE_BEGIN_TARGET("arch=armv8.2-a+dotprod")

constexpr int kLanes = 4;
constexpr int kRegisters = 32;
constexpr int kTileRows = 6;

#include "backends/cpu/simd/vectors.inc"

SLUICE_INLINE Floats fma(Floats a, Floats b, Floats c) { return vfmaq_f32(c, a, b); }
SLUICE_INLINE void accumulate(Floats& sum, Floats a, Floats b) { sum = fma(a, b, sum); }
SLUICE_INLINE Floats load_f16(const std::byte* from) { return vcvt_f32_f16(load<float16x4_t>(from)); }
SLUICE_INLINE void store_f16(uint16_t* to, Floats x) { store(to, vcvt_f16_f32(x)); }

SLUICE_INLINE int16x4_t load_widened(const std::byte* from) {
  return vget_low_s16(vmovl_s8(as<int8x8_t>(vdup_n_u32(load<uint32_t>(from)))));
}

SLUICE_INLINE Ints load_int8(const std::byte* from) { return vmovl_s16(load_widened(from)); }

SLUICE_INLINE void store_int8(int8_t* to, Ints x) {
  const int16x4_t halves = vmovn_s32(x);
  store(to, vget_lane_u32(as<uint32x2_t>(vmovn_s16(vcombine_s16(halves, halves))), 0));
}

SLUICE_INLINE Floats load_e4m3(const std::byte* column, int64_t row) {
  return vcvt_f32_f16(as<float16x4_t>(vbic_s16(vshl_n_s16(load_widened(column + row), 7), vdup_n_s16(0x4000))));
}

SLUICE_INLINE Words look_up(const uint8_t* table, Words codes) {
  return as<Words>(vqtbl1q_u8(vld1q_u8(table), as<uint8x16_t>(codes)));
}

constexpr bool kPairsInt16 = false;
constexpr bool kSignedLevels = true;

struct Dot {
  Ints total;

  SLUICE_INLINE void add(Words levels, const int8_t* x, int quad, int /*run*/) {
    const auto weights = as<int8x16_t>(levels);
    const int8x16_t quads = vld1q_s8(x + quad / 4 * 16);
    switch (quad % 4) {
      case 0: total = vdotq_laneq_s32(total, weights, quads, 0); break;
      case 1: total = vdotq_laneq_s32(total, weights, quads, 1); break;
      case 2: total = vdotq_laneq_s32(total, weights, quads, 2); break;
      default: total = vdotq_laneq_s32(total, weights, quads, 3);
    }
  }
};

#include "backends/cpu/simd/kernels.inc"

SLUICE_END_TARGET

}  // namespace

const Kernels& neon_kernels() { return kKernels; }

}  // namespace sluice::cpu

#endif
