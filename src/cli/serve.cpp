#include <chrono>
#include <csignal>

#include "base/log.h"
#include "cli/commands.h"
#include "cli/loading.h"
#include "cli/output.h"

namespace sluice::cli {

void run(const Serve& command) {
  std::signal(SIGPIPE, SIG_IGN);  // a log reader that goes away must not take the server with it
  server::Server server(command.server);
  const auto start = std::chrono::steady_clock::now();
  ModelFlags flags = command.model;
  std::optional<fleet::KvEvents> events;
  if (command.kv_events) {
    events.emplace(*command.kv_events, flags.topology.replicas);
    flags.engine.on_cache_event = [&](CacheEvent event) { events->publish(std::move(event)); };
  }
  Loaded loaded(flags);
  log::info("Loaded in {:.2f} s", std::chrono::duration<double>(std::chrono::steady_clock::now() - start).count());
  server.run(loaded.engine(), loaded.text());
}

void run(const Pull& command) { print(model_folder(command.model).string() + "\n"); }

}  // namespace sluice::cli
