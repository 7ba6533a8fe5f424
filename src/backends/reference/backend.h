#pragma once

#include <memory>

#include "runtime/backend.h"

namespace sluice::reference {

// The oracle: scalar, wide and obvious. It computes in f32 or wider whatever the precision says.
std::unique_ptr<Backend> make_backend();

}  // namespace sluice::reference
