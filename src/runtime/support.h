#pragma once

#include "base/error.h"

namespace sluice {

// A program asks for an op, an option or a shape that a back end has no kernel for.
class Unsupported : public Error {
 public:
  using Error::Error;
};

}  // namespace sluice
