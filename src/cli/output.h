#pragma once

#include <string>
#include <string_view>
#include <vector>

namespace sluice::cli {

// Writes to standard output at once. Throws Error if it cannot.
void print(std::string_view text);

using TableRow = std::vector<std::string>;

// Lines of aligned columns. `alignment` has an 'l' or an 'r' for each.
std::string tabulate(std::string_view alignment, const std::vector<TableRow>& rows);

}  // namespace sluice::cli
