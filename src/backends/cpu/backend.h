#pragma once

#include <memory>
#include <optional>

#include "runtime/backend.h"

namespace sluice::cpu {

// From the slowest to the fastest.
enum class InstructionSet : uint8_t { portable, avx2, avx512 };

bool supports(InstructionSet instruction_set);

struct Options {
  int threads = 0;                                // 0 takes every core that the affinity mask and the cgroup allow
  std::optional<InstructionSet> instruction_set;  // the fastest, unless a test wants another
};

std::unique_ptr<Backend> make_backend(const Options& options = {});

}  // namespace sluice::cpu
