#pragma once

#include <optional>
#include <string>

namespace sluice {

// The only reader of the environment. A variable that is set but empty counts as unset.
std::optional<std::string> env(const char* name);

// For the few variables to which that means something.
bool env_is_empty(const char* name);

// All of it, to hand on to a child process.
char** whole_env();

// For libraries and child processes. Call it before any other thread has started.
void set_env(const char* name, const std::string& value);

}  // namespace sluice
