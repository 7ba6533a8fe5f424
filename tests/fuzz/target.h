#pragma once

#include <filesystem>
#include <string_view>

namespace sluice::fuzz {

// Each target defines it. It may throw Error, and anything else is a fault.
void run(std::string_view input);

// Aborts unless `holds`.
void check(bool holds, const char* claim);

// Writes a file into a folder of this process, and returns its path.
std::filesystem::path file_with(std::string_view name, std::string_view bytes);

}  // namespace sluice::fuzz
