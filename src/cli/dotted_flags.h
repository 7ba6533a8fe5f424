#pragma once

#include <string>
#include <vector>

namespace sluice::cli {

// Turns `--flag.a.b VALUE` into `--flag={"a": {"b": VALUE}}`, merged with the flag's other keys. A value is JSON if it
// can be, and otherwise text.
std::vector<std::string> gather_dotted_flags(std::vector<std::string> arguments);

}  // namespace sluice::cli
