#pragma once

#include <optional>
#include <string>
#include <vector>

#include "cli/commands.h"

namespace sluice::cli {

// Empty if the arguments asked for help or the version, which has then been printed. Throws Error if they are wrong.
std::optional<Command> parse_arguments(const std::vector<std::string>& arguments);

}  // namespace sluice::cli
