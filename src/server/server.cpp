#include "server/server.h"

#include <utility>

#include "base/log.h"
#include "server/access.h"
#include "server/http.h"
#include "server/router.h"

namespace sluice::server {
namespace {

http::Limits limits_of(const ServerOptions& options) {
  const int interval = options.sse_keep_alive_interval;
  return {.heartbeat = std::chrono::seconds(interval > 0 ? interval : INT32_MAX),
          .drain = std::chrono::seconds(options.shutdown_timeout)};
}

}  // namespace

struct Server::Impl {
  explicit Impl(ServerOptions given)
      : options(std::move(given)),
        http(options.host, options.port, limits_of(options), options.tls),
        access(options, http.on_loopback()) {}

  ServerOptions options;
  http::Server http;
  Access access;
};

Server::Server(ServerOptions options) : impl_(std::make_unique<Impl>(std::move(options))) {}

Server::~Server() = default;

void Server::run(Engine& engine, const chat::TextModel& text) {
  Router router(impl_->options, impl_->access, engine, text);
  log::info("Serving {} at {}", impl_->options.model, impl_->http.url());
  if (impl_->http.on_loopback()) {
    log::info("Only this machine can connect. To serve others, pass --host 0.0.0.0, and an --api-key.");
  } else if (impl_->options.api_keys.empty()) {
    log::warning("Anyone who can reach this address can use the model. To restrict that, pass an --api-key.");
  }
  impl_->http.run(router);
  log::info("Stopped.");
}

}  // namespace sluice::server
