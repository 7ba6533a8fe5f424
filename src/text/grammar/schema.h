#pragma once

#include "base/json_fwd.h"

namespace sluice::grammar {

// XGrammar passes over much of JSON Schema in silence. This rewrites a schema into one of which it enforces every word,
// and whose documents are all valid under the original. Throws Error, naming the keyword and its place, if it cannot.
Json enforceable_schema(Json schema);

// What `schema` stands for: itself, or the end of its chain of $ref within `root`.
const Json& resolve(const Json& schema, const Json& root);

}  // namespace sluice::grammar
