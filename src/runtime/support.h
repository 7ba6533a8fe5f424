#pragma once

#include <string_view>
#include <vector>

#include "base/error.h"
#include "runtime/program.h"

namespace sluice {

// A program asks for an op, an option or a shape that a back end has no kernel for.
class Unsupported : public Error {
 public:
  using Error::Error;
};

// Throws Unsupported if `program` uses one of the ops or options in `lacking`, which support.cpp names.
void refuse_lacking(const Program& program, std::string_view backend, const std::vector<std::string_view>& lacking);

}  // namespace sluice
