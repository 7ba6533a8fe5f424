#include "base/env.h"

#include <unistd.h>

#include <cstdlib>

namespace sluice {

std::optional<std::string> env(const char* name) {
  const char* value = std::getenv(name);
  if (value == nullptr || *value == '\0') return std::nullopt;
  return value;
}

bool env_is_empty(const char* name) { return std::getenv(name) != nullptr && !env(name); }

char** whole_env() { return environ; }

void set_env(const char* name, const std::string& value) { setenv(name, value.c_str(), 1); }

}  // namespace sluice
