#pragma once

#include <string_view>
#include <vector>

#include "base/json.h"

// A format is a set of texts, written in the JSON of XGrammar's structural tags. Whatever takes a user's source throws
// Error if that is too large, or has a part that XGrammar would ignore.
namespace sluice::grammar {

Json literal(std::string_view text);
Json sequence(std::vector<Json> parts);
Json either(std::vector<Json> alternatives);
Json optional(Json part);
Json repeated(Json part);  // any number of times

// Any text that holds none of `excluded`.
Json text_without(const std::vector<std::string_view>& excluded);

Json regex(std::string_view pattern);

// The same, but faster, for a regex that nothing follows. Compile the format that holds it as `marked`.
Json marked_regex(std::string_view pattern);

// EBNF with a rule `root` if the source has a `::=`, and otherwise Lark with a rule `start`.
Json rules(std::string_view source);

// `schema` comes from enforceable_schema.
Json json_value(Json schema);

// {"format": FORMAT}, or the older {"structures": [{"begin", "schema", "end"}], "triggers": [...]}.
Json structural_tag(const Json& tag);

// Throws if a regex is too large, or has a part that XGrammar would ignore.
void check_regex(std::string_view pattern);

}  // namespace sluice::grammar
