#pragma once

#include <memory>

#include "runtime/backend.h"

namespace sluice::cpu {

struct Options {
  int threads = 0;  // 0 takes every core that the affinity mask and the cgroup allow
};

std::unique_ptr<Backend> make_backend(const Options& options = {});

}  // namespace sluice::cpu
