#pragma once

#include <string>
#include <vector>

namespace sluice::cli {

// Makes a pasted `vllm serve` command line ours. Underscores in flags become dashes, and the flags that Sluice has no
// use for are dropped with a notice. Throws Error for a value of one that would have changed the replies.
std::vector<std::string> translate_vllm_flags(const std::vector<std::string>& arguments);

}  // namespace sluice::cli
