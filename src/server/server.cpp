#include "server/server.h"

#include <unistd.h>

#include <condition_variable>
#include <csignal>
#include <thread>
#include <utility>

#include "base/error.h"
#include "base/log.h"
#include "server/access.h"
#include "server/http.h"
#include "server/router.h"
#include "server/videos/router.h"

namespace sluice::server {
namespace {

http::Limits limits_of(const ServerOptions& options) {
  const int interval = options.sse_keep_alive_interval;
  return {.heartbeat = std::chrono::seconds(interval > 0 ? interval : INT32_MAX),
          .drain = std::chrono::seconds(options.shutdown_timeout)};
}

// A failed device stays failed until the process ends, so the server shuts down, and a supervisor can start another.
void shut_down_on_failure(const std::stop_token& stop, const Api& api) {
  std::mutex mutex;
  std::unique_lock lock(mutex);
  std::condition_variable_any sleep;
  while (!sleep.wait_for(lock, stop, std::chrono::seconds(1), [&] { return stop.stop_requested(); })) {
    if (api.healthy()) continue;
    kill(getpid(), SIGTERM);
    return;
  }
}

}  // namespace

struct Server::Impl {
  explicit Impl(ServerOptions given)
      : options(std::move(given)),
        http(options.host, options.port, limits_of(options), options.tls),
        access(options, http.on_loopback()) {}

  void run(Api& api) {
    log::info("Serving {} at {}", options.model, http.url());
    if (http.on_loopback()) {
      log::info("Only this machine can connect. To serve others, pass --host 0.0.0.0, and an --api-key.");
    } else if (options.api_keys.empty()) {
      log::warning("Anyone who can reach this address can use the model. To restrict that, pass an --api-key.");
    }
    const std::jthread watcher(shut_down_on_failure, std::cref(api));
    http.run(api);
    if (!api.healthy()) fail("the engine has failed, for the reason logged above");
    log::info("Stopped.");
  }

  ServerOptions options;
  http::Server http;
  Access access;
};

Server::Server(ServerOptions options) : impl_(std::make_unique<Impl>(std::move(options))) {}

Server::~Server() = default;

void Server::run(Engine& engine, const chat::TextModel& text) {
  Router router(impl_->options, impl_->access, engine, text);
  impl_->run(router);
}

void Server::run(const diffusion::Pipeline& pipeline) {
  videos::Router router(impl_->options, impl_->access, pipeline);
  impl_->run(router);
}

}  // namespace sluice::server
