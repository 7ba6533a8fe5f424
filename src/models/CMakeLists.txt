# A linker drops objects of a static library that nothing names, so families cannot register themselves.
file(GLOB families RELATIVE ${CMAKE_CURRENT_SOURCE_DIR}/families CONFIGURE_DEPENDS families/*.cpp)
list(TRANSFORM families REPLACE "\\.cpp$" "()")
list(JOIN families ", " calls)
file(CONFIGURE OUTPUT families.cpp CONTENT [[
#include "models/family.h"

namespace sluice::models {
Families @calls@;
std::vector<Families> families() { return {@calls@}; }
}  // namespace sluice::models
]])
target_sources(${LAYER} PRIVATE ${CMAKE_CURRENT_BINARY_DIR}/families.cpp)
