#include <chrono>
#include <csignal>
#include <cstdlib>

#include "base/log.h"
#include "cli/commands.h"
#include "cli/loading.h"
#include "cli/output.h"

namespace sluice::cli {
namespace {

void serve(const Serve& command) {
  std::signal(SIGPIPE, SIG_IGN);  // a log reader that goes away must not take the server with it
  server::Server server(command.server);
  const auto start = std::chrono::steady_clock::now();
  Loaded loaded(command.model);
  log::info("Loaded in {:.2f} s", std::chrono::duration<double>(std::chrono::steady_clock::now() - start).count());
  server.run(loaded.engine(), loaded.text());
}

}  // namespace

// A grammar may still be compiling, and XGrammar's static tables must not be destroyed under it.
void run(const Serve& command) {
  serve(command);
  std::quick_exit(0);
}

void run(const Pull& command) { print(model_folder(command.model).string() + "\n"); }

}  // namespace sluice::cli
