#include <chrono>
#include <csignal>

#include "base/error.h"
#include "base/log.h"
#include "cli/commands.h"
#include "cli/loading.h"
#include "cli/output.h"
#include "cli/video_model.h"
#include "diffusion/mp4.h"

namespace sluice::cli {
namespace {

void serve_text(const Serve& command, server::Server& server) {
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

void serve_video(const Serve& command, server::Server& server) {
  if (command.kv_events) fail("--kv-events-config is not supported for video: leave it out");
  diffusion::require_ffmpeg();
  server.run(VideoModel(command.model).pipeline());
}

}  // namespace

void run(const Serve& command) {
  std::signal(SIGPIPE, SIG_IGN);  // a log reader that goes away must not take the server with it
  server::Server server(command.server);
  try {
    serve_text(command, server);
  } catch (const MakesVideo&) {
    serve_video(command, server);
  }
}

void run(const Pull& command) { print(model_folder(command.model).string() + "\n"); }

}  // namespace sluice::cli
