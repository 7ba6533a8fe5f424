#pragma once

#include <string>
#include <vector>

namespace sluice::cli {

// Replaces `serve`'s --config FILE by the flags that the YAML file holds, less those that are given already.
std::vector<std::string> expand_config_file(std::vector<std::string> arguments);

}  // namespace sluice::cli
