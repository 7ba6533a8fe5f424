#pragma once

#include <string>
#include <string_view>
#include <vector>

namespace sluice {

// " (did you mean NAME?)" for the first of the names that are most like `wrong`, or nothing if none comes close.
std::string suggestion(std::string_view wrong, const std::vector<std::string>& names);

}  // namespace sluice
