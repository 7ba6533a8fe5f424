#pragma once

#include "backends/cuda/kernels/pipeline.cuh"

// bf16 products with f32 sums. With g = lane / 4 and t = lane % 4, a lane holds
//
//   of A (16 x 16): rows g, g + 8, g, g + 8 at columns 2t, 2t, 2t + 8, 2t + 8, each with the next column
//   of C (16 x 8):  (g, 2t), (g, 2t + 1), (g + 8, 2t), (g + 8, 2t + 1)
//
// for `mma` and `wgmma` alike. B lies in shared memory as panels: rows of 64 values under the 128-byte swizzle.
namespace sluice::cuda {

using Fragment = uint32_t[4];

constexpr int kPanelRowBytes = 128;

// The offset in a panel of a row's `piece`th 16 bytes.
__device__ __forceinline__ int panel_offset(int row, int piece) {
  return row * kPanelRowBytes + ((piece ^ row) & 7) * 16;
}

// The same from the plain address, in memory that is aligned to 1 KiB. It also serves panels of fewer than eight rows.
__device__ __forceinline__ uint32_t swizzled(uint32_t address) { return address ^ (address >> 3 & 0x70); }

// Two neighbouring C tiles, as the A of the next product.
__device__ __forceinline__ void to_fragment(Fragment& a, const float (&left)[4], const float (&right)[4]) {
  a[0] = pack_bf16(left[0], left[1]);
  a[1] = pack_bf16(left[2], left[3]);
  a[2] = pack_bf16(right[0], right[1]);
  a[3] = pack_bf16(right[2], right[3]);
}

__device__ __forceinline__ void mma(float (&c)[4], const Fragment& a, uint32_t b0, uint32_t b1) {
  asm("mma.sync.aligned.m16n8k16.row.col.f32.bf16.bf16.f32 {%0,%1,%2,%3}, {%4,%5,%6,%7}, {%8,%9}, {%0,%1,%2,%3};"
      : "+f"(c[0]), "+f"(c[1]), "+f"(c[2]), "+f"(c[3])
      : "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "r"(b0), "r"(b1));
}

template <bool kTransposed = false>
__device__ __forceinline__ void load_matrices(Fragment& out, uint32_t row_address) {
  if constexpr (kTransposed) {
    asm volatile("ldmatrix.sync.aligned.m8n8.x4.trans.shared.b16 {%0,%1,%2,%3}, [%4];"
                 : "=r"(out[0]), "=r"(out[1]), "=r"(out[2]), "=r"(out[3])
                 : "r"(row_address));
  } else {
    asm volatile("ldmatrix.sync.aligned.m8n8.x4.shared.b16 {%0,%1,%2,%3}, [%4];"
                 : "=r"(out[0]), "=r"(out[1]), "=r"(out[2]), "=r"(out[3])
                 : "r"(row_address));
  }
}

// Transposes an 8 x 8 matrix of which each lane holds one pair.
__device__ __forceinline__ uint32_t transpose(uint32_t pair) {
  asm volatile("movmatrix.sync.aligned.m8n8.trans.b16 %0, %0;" : "+r"(pair));
  return pair;
}

// Undoes load_matrices<true>.
__device__ __forceinline__ void store_transposed(uint32_t row_address, const Fragment& in) {
#if __CUDA_ARCH__ >= 900
  asm volatile("stmatrix.sync.aligned.m8n8.x4.trans.shared.b16 [%0], {%1,%2,%3,%4};" ::"r"(row_address), "r"(in[0]),
               "r"(in[1]), "r"(in[2]), "r"(in[3])
               : "memory");
#else
#pragma unroll
  for (int i = 0; i < 4; ++i) {
    *at_shared<uint32_t>(__shfl_sync(kAllLanes, row_address, 8 * i + lane_index() / 4) + lane_index() % 4 * 4) =
        transpose(in[i]);
  }
#endif
}

// Rows [row, row + 16) of a panel at its `step`th 16 columns, as A.
__device__ __forceinline__ void load_fragment(Fragment& a, uint32_t panel, int row, int step) {
  load_matrices(a, panel + panel_offset(row + lane_index() % 16, 2 * step + lane_index() / 16));
}

// The `mma` core: one warp, done when the call returns. Unless a product `adds`, it replaces c.
struct WarpCore {
  template <int kTiles>
  static __device__ __forceinline__ void clear(float (*c)[4]) {
#pragma unroll
    for (int i = 0; i < 4 * kTiles; ++i) c[i / 4][i % 4] = 0;
  }

  // c += a * panel[8 * kTiles rows][the step-th 16 columns]^T
  template <int kTiles>
  static __device__ __forceinline__ void multiply(float (*c)[4], const Fragment& a, uint32_t panel, int step,
                                                  bool adds = true) {
    const int lane = lane_index();
    if (!adds) clear<kTiles>(c);
#pragma unroll
    for (int tile = 0; tile < kTiles; tile += 2) {
      Fragment b;
      load_matrices(b, panel + panel_offset(lane / 16 * 8 + lane % 8, 2 * step + lane / 8 % 2) + tile * 1024);
      mma(c[tile], a, b[0], b[1]);
      mma(c[tile + 1], a, b[2], b[3]);
    }
  }

  // c += a * panel[the step-th 16 rows][8 * kTiles columns], which may go on in the next panels of 64 rows
  template <int kTiles>
  static __device__ __forceinline__ void multiply_rows(float (*c)[4], const Fragment& a, uint32_t panel, int step,
                                                       bool adds = true) {
    const int lane = lane_index();
    if (!adds) clear<kTiles>(c);
#pragma unroll
    for (int tile = 0; tile < kTiles; tile += 2) {
      Fragment b;
      load_matrices<true>(b, panel + panel_offset(lane % 16, tile % 8 + lane / 16) + step * 2048 + tile / 8 * 8192);
      mma(c[tile], a, b[0], b[1]);
      mma(c[tile + 1], a, b[2], b[3]);
    }
  }

  // c += left[this warp's 16 of 64 rows] * right[64 rows]^T, at the step-th 16 columns of both
  static __device__ __forceinline__ void multiply_panels(float (*c)[4], uint32_t left, uint32_t right, int step,
                                                         bool adds = true) {
    Fragment a;
    load_fragment(a, left, threadIdx.x / 32 % 4 * 16, step);
    multiply<8>(c, a, right, step, adds);
  }

  static __device__ __forceinline__ void see_shared_writes() {}
  static __device__ __forceinline__ void begin() {}
  static __device__ __forceinline__ void commit() {}
  template <int kPendingGroups>
  static __device__ __forceinline__ void await() {}
  template <typename Registers>
  static __device__ __forceinline__ void settle(Registers&) {}
};

#ifdef __CUDA_ARCH_FEAT_SM90_ALL

#define SLUICE_TILE(i) "+f"(c[i][0]), "+f"(c[i][1]), "+f"(c[i][2]), "+f"(c[i][3])
#define SLUICE_2_TILES(i) SLUICE_TILE(i), SLUICE_TILE(i + 1)
#define SLUICE_4_TILES(i) SLUICE_2_TILES(i), SLUICE_2_TILES(i + 2)
#define SLUICE_A "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3])

// The sums of a product with N columns, as operands and as their names.
#define SLUICE_SUMS_32 SLUICE_4_TILES(0)
#define SLUICE_SUMS_48 SLUICE_SUMS_32, SLUICE_2_TILES(4)
#define SLUICE_SUMS_64 SLUICE_SUMS_48, SLUICE_2_TILES(6)
#define SLUICE_SUMS_96 SLUICE_SUMS_64, SLUICE_4_TILES(8)
#define SLUICE_SUMS_128 SLUICE_SUMS_96, SLUICE_4_TILES(12)
#define SLUICE_SUMS_144 SLUICE_SUMS_128, SLUICE_2_TILES(16)
#define SLUICE_SUMS_176 SLUICE_SUMS_144, SLUICE_4_TILES(18)
#define SLUICE_SUMS_208 SLUICE_SUMS_176, SLUICE_4_TILES(22)
#define SLUICE_SUMS_256 SLUICE_SUMS_208, SLUICE_4_TILES(26), SLUICE_2_TILES(30)
#define SLUICE_NAMES_32 "%0,%1,%2,%3,%4,%5,%6,%7,%8,%9,%10,%11,%12,%13,%14,%15"
#define SLUICE_NAMES_48 SLUICE_NAMES_32 ",%16,%17,%18,%19,%20,%21,%22,%23"
#define SLUICE_NAMES_64 SLUICE_NAMES_48 ",%24,%25,%26,%27,%28,%29,%30,%31"
#define SLUICE_NAMES_96 SLUICE_NAMES_64 ",%32,%33,%34,%35,%36,%37,%38,%39,%40,%41,%42,%43,%44,%45,%46,%47"
#define SLUICE_NAMES_128 SLUICE_NAMES_96 ",%48,%49,%50,%51,%52,%53,%54,%55,%56,%57,%58,%59,%60,%61,%62,%63"
#define SLUICE_NAMES_144 SLUICE_NAMES_128 ",%64,%65,%66,%67,%68,%69,%70,%71"
#define SLUICE_NAMES_176 SLUICE_NAMES_144 ",%72,%73,%74,%75,%76,%77,%78,%79,%80,%81,%82,%83,%84,%85,%86,%87"
#define SLUICE_NAMES_208 SLUICE_NAMES_176 ",%88,%89,%90,%91,%92,%93,%94,%95,%96,%97,%98,%99,%100,%101,%102,%103"
#define SLUICE_NAMES_256                                                                                        \
  SLUICE_NAMES_208                                                                                              \
  ",%104,%105,%106,%107,%108,%109,%110,%111,%112,%113,%114,%115,%116,%117,%118,%119,%120,%121,%122,%123,%124,%" \
  "125,%126,%127"

// `adds` names the operand that says whether the product adds to the sums.
#define SLUICE_WGMMA(n, types, operands, adds, options)                                                                \
  "{ .reg .pred adds; setp.ne.b32 adds, " adds ", 0; wgmma.mma_async.sync.aligned.m64n" #n types " {" SLUICE_NAMES_##n \
      "}, " operands ", adds, 1, 1" options "; }"
#define SLUICE_BF16 "k16.f32.bf16.bf16"
#define SLUICE_PRODUCT(n, operands, last, transposed)                        \
  if constexpr (8 * kTiles == n && kFp8)                                     \
    asm volatile(SLUICE_WGMMA(n, "k32.f32.e4m3.e4m3", operands, last, "")    \
                 : SLUICE_SUMS_##n                                           \
                 : SLUICE_A, "l"(b), "r"(int{adds}));                        \
  if constexpr (8 * kTiles == n && !kFp8)                                    \
  asm volatile(SLUICE_WGMMA(n, SLUICE_BF16, operands, last, ", " transposed) \
               : SLUICE_SUMS_##n                                             \
               : SLUICE_A, "l"(b), "r"(int{adds}), "n"(int{kTransposed}))

// The `wgmma` core: the same products by four warps at once, asynchronously. Panels are aligned to 1 KiB. Products
// stand between begin and commit; after await, settle the sums before reading them.
struct GroupCore {
  // With kFp8, `a` and the panel hold E4M3, and a step is 32 columns.
  template <int kTiles, bool kFp8 = false>
  static __device__ __forceinline__ void multiply(float (*c)[4], const Fragment& a, uint32_t panel, int step,
                                                  bool adds = true) {
    product<kTiles, kFp8, false>(c, a, descriptor(panel, 32 * step), adds);
  }

  template <int kTiles>
  static __device__ __forceinline__ void multiply_rows(float (*c)[4], const Fragment& a, uint32_t panel, int step,
                                                       bool adds = true) {
    product<kTiles, false, true>(c, a, descriptor(panel, 2048 * step), adds);
  }

  static __device__ __forceinline__ void multiply_panels(float (*c)[4], uint32_t left, uint32_t right, int step,
                                                         bool adds = true) {
    asm volatile(SLUICE_WGMMA(64, SLUICE_BF16, "%32, %33", "%34", ", 0, 0")
                 : SLUICE_SUMS_64
                 : "l"(descriptor(left, 32 * step)), "l"(descriptor(right, 32 * step)), "r"(int{adds}));
  }

  static __device__ __forceinline__ void see_shared_writes() {
    asm volatile("fence.proxy.async.shared::cta;" ::: "memory");
  }

  static __device__ __forceinline__ void begin() { asm volatile("wgmma.fence.sync.aligned;" ::: "memory"); }
  static __device__ __forceinline__ void commit() { asm volatile("wgmma.commit_group.sync.aligned;" ::: "memory"); }

  template <int kPendingGroups>
  static __device__ __forceinline__ void await() {
    asm volatile("wgmma.wait_group.sync.aligned %0;" ::"n"(kPendingGroups) : "memory");
  }

  // Keeps the compiler from moving a use of the sums across this point.
  template <int kTiles>
  static __device__ __forceinline__ void settle(float (&c)[kTiles][4]) {
#pragma unroll
    for (int tile = 0; tile < kTiles; ++tile) asm volatile("" : SLUICE_TILE(tile)::"memory");
  }

  template <int kCount>
  static __device__ __forceinline__ void settle(Fragment (&a)[kCount]) {
#pragma unroll
    for (int i = 0; i < kCount; ++i) asm volatile("" : "+r"(a[i][0]), "+r"(a[i][1]), "+r"(a[i][2]), "+r"(a[i][3]));
  }

 private:
  template <int kTiles, bool kFp8, bool kTransposed>
  static __device__ __forceinline__ void product(float (*c)[4], const Fragment& a, uint64_t b, bool adds) {
    static_assert(kTiles == 4 || kTiles == 6 || kTiles == 8 || kTiles == 12 || kTiles == 16 || kTiles == 18 ||
                  kTiles == 22 || kTiles == 26 || kTiles == 32);
    SLUICE_PRODUCT(32, "{%16,%17,%18,%19}, %20", "%21", "%22");
    SLUICE_PRODUCT(48, "{%24,%25,%26,%27}, %28", "%29", "%30");
    SLUICE_PRODUCT(64, "{%32,%33,%34,%35}, %36", "%37", "%38");
    SLUICE_PRODUCT(96, "{%48,%49,%50,%51}, %52", "%53", "%54");
    SLUICE_PRODUCT(128, "{%64,%65,%66,%67}, %68", "%69", "%70");
    SLUICE_PRODUCT(144, "{%72,%73,%74,%75}, %76", "%77", "%78");
    SLUICE_PRODUCT(176, "{%88,%89,%90,%91}, %92", "%93", "%94");
    SLUICE_PRODUCT(208, "{%104,%105,%106,%107}, %108", "%109", "%110");
    SLUICE_PRODUCT(256, "{%128,%129,%130,%131}, %132", "%133", "%134");
  }

  // Groups of eight rows lie 1 KiB apart, under the 128-byte swizzle, and the panels of multiply_rows 8 KiB.
  static __device__ __forceinline__ uint64_t descriptor(uint32_t panel, int offset) {
    return uint64_t{1} << 62 | uint64_t{64} << 32 | ((panel >> 4) + ((512U << 16) + offset / 16));
  }
};

// In a block of three warpgroups, those that load give registers to those that multiply.
template <int kLeft = 56>
__device__ __forceinline__ void give_registers() {
  asm volatile("setmaxnreg.dec.sync.aligned.u32 %0;" ::"n"(kLeft));
}
__device__ __forceinline__ void take_registers() { asm volatile("setmaxnreg.inc.sync.aligned.u32 224;"); }

#else

// Never planned on these cards.
struct GroupCore : WarpCore {};
template <int = 0>
__device__ __forceinline__ void give_registers() {}
__device__ __forceinline__ void take_registers() {}

#endif

}  // namespace sluice::cuda
