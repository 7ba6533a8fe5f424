#pragma once

#include "base/format.h"
#include "runtime/support.h"

namespace sluice::cuda {

// Refuses a shape: lacks("heads of {}", 12).
template <typename... Arguments>
[[noreturn]] void lacks(fmt::format_string<Arguments...> what, Arguments&&... arguments) {
  throw Unsupported("the GPU kernels take no " + format_erased(what, fmt::make_format_args(arguments...)) +
                    "; use --device cpu");
}

}  // namespace sluice::cuda
