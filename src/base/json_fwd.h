#pragma once

#include <nlohmann/json_fwd.hpp>

namespace sluice {

// Keeps key order, which chat templates depend on. A lookup is linear in the number of keys.
using Json = nlohmann::ordered_json;

}  // namespace sluice
