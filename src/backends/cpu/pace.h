#pragma once

#include "backends/cpu/coded_panels.h"

// How each kind of processor reads weights fastest.
namespace sluice::cpu {

enum class Processor : uint8_t { intel, wide_zen, other };  // a wide Zen has AVX-512

inline Processor this_processor() {
#ifdef __x86_64__
  if (__builtin_cpu_is("intel")) return Processor::intel;
  if (__builtin_cpu_supports("avx512f")) return Processor::wide_zen;
#endif
  return Processor::other;
}

// Zen 5 multiplies integer levels two panels at a time, and loses a tenth if a task goes on to two other streams.
inline int streams_for(WeightFormat format) {
  return has_integer_levels(format) && this_processor() == Processor::wide_zen ? 2 : kGroupPanels;
}

// How far ahead a single pass prefetches the weights. For one row, another processor's choice costs a tenth on Sapphire
// Rapids and Zen 3, and up to a third on Zen 5.
inline int64_t lead_bytes(int rows, bool coded) {
  switch (this_processor()) {
    case Processor::intel: return 2048;
    case Processor::wide_zen: return rows > 1 ? 3072 : coded ? 4096 : 2048;
    default: return rows == 1 ? 512 : 1536;
  }
}

}  // namespace sluice::cpu
