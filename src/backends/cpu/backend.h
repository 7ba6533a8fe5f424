#pragma once

#include <memory>
#include <optional>
#include <string_view>
#include <vector>

#include "runtime/backend.h"

namespace sluice::cpu {

// From the slowest to the fastest.
enum class InstructionSet : uint8_t { portable, neon, avx2, avx_vnni, avx512, avx512_vnni, avx512_bf16, amx };

// Those that this processor has, in the same order.
std::vector<InstructionSet> instruction_sets();

std::string_view name_of(InstructionSet instruction_set);

struct Options {
  int threads = 0;                                // 0 takes every core that the affinity mask and the cgroup allow
  std::optional<InstructionSet> instruction_set;  // the fastest, unless a test wants another
};

std::unique_ptr<Backend> make_backend(const Options& options = {});

}  // namespace sluice::cpu
