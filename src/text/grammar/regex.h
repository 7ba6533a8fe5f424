#pragma once

#include <string>
#include <string_view>

namespace sluice::grammar {

// No regex matches this character, so it can mark where one ends.
constexpr char kEndMark = '\0';

// XGrammar follows a counted class, such as `.{0,200}`, with one table and a counter if the class is negated and
// excludes the literal after it. Otherwise it reads the whole vocabulary for each count. So this gives `pattern` with
// every class negated and, if `marked`, with kEndMark after each alternative. `pattern` must be valid.
std::string countable_regex(std::string_view pattern, bool marked);

}  // namespace sluice::grammar
