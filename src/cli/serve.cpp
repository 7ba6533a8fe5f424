#include "cli/commands.h"
#include "cli/loading.h"
#include "cli/output.h"

namespace sluice::cli {

void run(const Serve& command) {
  server::Server server(command.server);
  Loaded loaded(command.model);
  server.run(loaded.engine(), loaded.text());
}

void run(const Pull& command) { print(model_folder(command.model).string() + "\n"); }

}  // namespace sluice::cli
