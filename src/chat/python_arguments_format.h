#pragma once

#include "base/json_fwd.h"

namespace sluice::chat {

// Keyword arguments with JSON values, which make an object that is valid under `schema`. That comes from
// grammar::enforceable_schema. Throws Error if it limits the number of properties.
Json python_arguments_format(const Json& schema);

// Those of a tool whose schema is not enforced.
Json any_python_arguments();

}  // namespace sluice::chat
