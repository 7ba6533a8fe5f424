#pragma once

#include <cstdint>
#include <filesystem>
#include <string>

namespace sluice {

// What this process may use, within the limits of its cgroups (v1 or v2) and their ancestors.
struct Machine {
  std::string processor;
  int cores = 1;
  int64_t total_bytes = 0;
  int64_t free_bytes = 0;  // counts page cache as free
};

// `root` holds proc/ and sys/.
Machine inspect_machine(const std::filesystem::path& root = "/");

}  // namespace sluice
