#pragma once

#include <string>

#include "text/jinja/syntax.h"

namespace sluice::jinja {

// Renders a parsed template. Throws Raised, or Error with the line.
std::string interpret(const Syntax& syntax, Heap& heap, Dict& variables);

}  // namespace sluice::jinja
