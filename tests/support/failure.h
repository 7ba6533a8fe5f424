#pragma once

#include <gmock/gmock.h>

#include "base/error.h"

namespace sluice::test {

// Matches a callable that throws an Error whose message holds all of `parts`.
template <typename... Parts>
auto fails_with(const Parts&... parts) {
  return ::testing::ThrowsMessage<Error>(::testing::AllOf(::testing::HasSubstr(parts)...));
}

}  // namespace sluice::test
