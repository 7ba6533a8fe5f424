#include <csignal>

#include "cli/commands.h"
#include "cli/loading.h"
#include "cli/output.h"

namespace sluice::cli {

void run(const Serve& command) {
  std::signal(SIGPIPE, SIG_IGN);  // a log reader that goes away must not take the server with it
  server::Server server(command.server);
  Loaded loaded(command.model);
  server.run(loaded.engine(), loaded.text());
}

void run(const Pull& command) { print(model_folder(command.model).string() + "\n"); }

}  // namespace sluice::cli
