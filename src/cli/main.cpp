#include <cstdio>
#include <cstdlib>
#include <exception>

#include "base/env.h"
#include "cli/arguments.h"
#include "cli/config_file.h"
#include "cli/job.h"
#include "ranks/launch.h"

int main(int argc, char** argv) {
  using namespace sluice;
  // Rank 0 speaks for the others.
  if (ranks::launched_rank() > 0 && !env("VLLM_LOGGING_LEVEL")) set_env("VLLM_LOGGING_LEVEL", "warning");
  try {
    const std::vector<std::string> arguments(argv + 1, argv + argc);
    // Not in parse_arguments, which libsluice calls too: yaml-cpp's archive cannot go into a shared library.
    const auto command = cli::parse_arguments(cli::expand_config_file(arguments));
    if (!command) return 0;
    // A grammar may still be compiling, and XGrammar's static tables must not be destroyed under it.
    std::quick_exit(cli::run_job(*command, arguments));
  } catch (const std::exception& error) {
    std::fprintf(stderr, "sluice: %s\n", error.what());
    return 1;
  }
}
