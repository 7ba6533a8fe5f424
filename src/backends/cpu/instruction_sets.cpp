#ifdef __x86_64__
#include <asm/prctl.h>
#include <cpuid.h>
#include <sys/syscall.h>
#include <unistd.h>
#elif defined(__aarch64__)
#include <sys/auxv.h>
#endif

#include <map>

#include "backends/cpu/simd/tables.h"

namespace sluice::cpu {
namespace {

using enum InstructionSet;
using Available = std::map<InstructionSet, Kernels>;

#ifdef __x86_64__

// The bit numbers are those of the CPUID tables in Intel's manual.
bool has_avx_vnni() {
  unsigned eax = 0, ebx = 0, ecx = 0, edx = 0;
  return __get_cpuid_count(7, 1, &eax, &ebx, &ecx, &edx) != 0 && (eax >> 4 & 1) != 0;
}

// Linux grants the tile registers only on request, and only where they exist.
bool claim_amx() {
  constexpr int kTileData = 18;
  return syscall(SYS_arch_prctl, ARCH_REQ_XCOMP_PERM, kTileData) == 0;
}

void add_native(Available& sets) {
  // Every processor with these has F16C too.
  if (!__builtin_cpu_supports("avx2") || !__builtin_cpu_supports("fma")) return;
  sets[avx2] = avx2_kernels();
  if (has_avx_vnni()) (sets[avx_vnni] = sets[avx2]).integers = &avx_vnni_integers();
  if (!__builtin_cpu_supports("avx512bw")) return;
  sets[avx512] = avx512_kernels();
  if (!__builtin_cpu_supports("avx512vnni")) return;
  (sets[avx512_vnni] = sets[avx512]).integers = &avx512_vnni_integers();
  if (!__builtin_cpu_supports("avx512bf16")) return;
  (sets[avx512_bf16] = sets[avx512_vnni]).bf16 = &avx512_bf16_kernels();
  if (claim_amx()) (sets[amx] = sets[avx512_vnni]).bf16 = &amx_kernels();
}

#elif defined(__aarch64__)

void add_native(Available& sets) {
  if ((getauxval(AT_HWCAP) & HWCAP_ASIMDDP) != 0) sets[neon] = neon_kernels();
}

#else

void add_native(Available& /*sets*/) {}

#endif

const Available& available() {
  static const Available all = [] {
    Available sets{{portable, portable_kernels()}};
    add_native(sets);
    for (auto& [set, kernels] : sets) kernels.name = name_of(set);
    return sets;
  }();
  return all;
}

}  // namespace

std::string_view name_of(InstructionSet instruction_set) {
  constexpr std::array kNames{"portable", "neon", "avx2", "avx_vnni", "avx512", "avx512_vnni", "avx512_bf16", "amx"};
  return kNames[static_cast<size_t>(instruction_set)];
}

std::vector<InstructionSet> instruction_sets() {
  std::vector<InstructionSet> sets;
  for (const auto& [set, kernels] : available()) sets.push_back(set);
  return sets;
}

const Kernels* kernels_for(InstructionSet instruction_set) {
  const auto found = available().find(instruction_set);
  return found != available().end() ? &found->second : nullptr;
}

}  // namespace sluice::cpu
