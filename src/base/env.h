#pragma once

#include <optional>
#include <string>

namespace sluice {

// The only reader of the environment. A variable that is set but empty counts as unset.
std::optional<std::string> env(const char* name);

}  // namespace sluice
