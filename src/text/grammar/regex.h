#pragma once

#include <string>
#include <string_view>

namespace sluice::grammar {

// No regex matches this character, so it can mark where one ends.
constexpr char kEndMark = '\0';

// What surrounds each alternative of a regex.
enum class Frame {
  none,
  marked,      // kEndMark after it
  json_string  // quotes. A class gives up the members that JSON must escape, unless it has no others
};

// XGrammar follows a counted class, such as `.{0,200}`, with one table and a counter if the class is negated and
// excludes the literal after it. Otherwise it reads the whole vocabulary for each count. So this gives `pattern`, which
// must be valid, in its frame and with every class negated.
std::string countable_regex(std::string_view pattern, Frame frame);

// XGrammar makes rules or one automaton of a regex. Only rules have that counter, but they read much of the vocabulary
// for each token inside a repeated group, such as `(\w+ ){0,30}`.
bool suits_an_automaton(std::string_view pattern);

}  // namespace sluice::grammar
