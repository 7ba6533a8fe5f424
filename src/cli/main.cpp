#include <cstdio>
#include <exception>

#include "cli/arguments.h"
#include "cli/config_file.h"

int main(int argc, char** argv) {
  try {
    // Not in parse_arguments, which libsluice calls too: yaml-cpp's archive cannot go into a shared library.
    const auto arguments = sluice::cli::expand_config_file({argv + 1, argv + argc});
    if (const auto command = sluice::cli::parse_arguments(arguments)) {
      std::visit([](const auto& chosen) { run(chosen); }, *command);
    }
    return 0;
  } catch (const std::exception& error) {
    std::fprintf(stderr, "sluice: %s\n", error.what());
    return 1;
  }
}
