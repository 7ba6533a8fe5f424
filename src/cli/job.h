#pragma once

#include <string>
#include <vector>

#include "cli/commands.h"

namespace sluice::cli {

// Runs a command in this process, as one of its ranks, or by starting them with `arguments`. Returns the exit status.
int run_job(Command command, const std::vector<std::string>& arguments);

}  // namespace sluice::cli
