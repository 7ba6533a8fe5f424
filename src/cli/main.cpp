#include <cstdio>
#include <exception>

#include "cli/arguments.h"

int main(int argc, char** argv) {
  try {
    if (const auto command = sluice::cli::parse_arguments({argv + 1, argv + argc})) {
      std::visit([](const auto& chosen) { run(chosen); }, *command);
    }
    return 0;
  } catch (const std::exception& error) {
    std::fprintf(stderr, "sluice: %s\n", error.what());
    return 1;
  }
}
