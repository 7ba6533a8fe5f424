#include "cli/job.h"

#include "cli/loading.h"
#include "ranks/launch.h"
#include "ranks/world.h"

namespace sluice::cli {
namespace {

// Null if the command runs no engine.
ModelFlags* flags_of_engine(Command& command) {
  const bool runs = std::holds_alternative<Serve>(command) || std::holds_alternative<Complete>(command) ||
                    std::holds_alternative<Chat>(command);
  return runs ? std::visit([](auto& chosen) { return &chosen.model; }, command) : nullptr;
}

void run_here(const Command& command) {
  std::visit([](const auto& chosen) { run(chosen); }, command);
}

}  // namespace

int run_job(Command command, const std::vector<std::string>& arguments) {
  ModelFlags* flags = flags_of_engine(command);
  if (flags == nullptr || flags->topology.ranks() == 1) {
    run_here(command);
    return 0;
  }
  if (!ranks::launched_rank()) return ranks::launch(flags->topology.ranks(), arguments);

  ranks::become_rank();
  ranks::World world(flags->topology.ranks());
  flags->world = &world;
  try {
    if (world.rank() == 0) {
      run_here(command);
    } else {
      follow(*flags);
    }
  } catch (const std::exception& error) {
    world.abandon(error.what());
  }
  return 0;
}

}  // namespace sluice::cli
