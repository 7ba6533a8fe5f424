#pragma once

#include "base/portable.h"

namespace sluice::cuda {

// A GPU divides in some twenty dependent instructions, and a launch that has just begun runs one every 2 to 4 ns. With
// a reciprocal from the host it takes four.
class Divisor {
 public:
  Divisor() = default;
  SLUICE_PORTABLE explicit Divisor(unsigned value) : value_(value), reciprocal_(0xFFFFFFFFU / value) {}

  SLUICE_PORTABLE int value() const { return static_cast<int>(value_); }

  SLUICE_PORTABLE friend int operator/(unsigned dividend, Divisor divisor) {
    const auto nearly = static_cast<unsigned>(uint64_t{dividend} * divisor.reciprocal_ >> 32);  // or one too small
    return static_cast<int>(nearly + (dividend - nearly * divisor.value_ >= divisor.value_ ? 1 : 0));
  }

  SLUICE_PORTABLE friend int operator%(unsigned dividend, Divisor divisor) {
    return static_cast<int>(dividend - dividend / divisor * divisor.value_);
  }

 private:
  unsigned value_ = 1, reciprocal_ = 0xFFFFFFFF;
};

}  // namespace sluice::cuda
