#pragma once

#include <condition_variable>
#include <memory>
#include <mutex>
#include <optional>
#include <string>

#include "base/error.h"
#include "cli/loading.h"
#include "server/router.h"

// The server without its network. Requests take the same way as over HTTP, so they have the same fields and limits.
namespace sluice::capi {

class Busy : public Error {
 public:
  using Error::Error;
};

class Cancelled : public Error {
 public:
  Cancelled() : Error("the reply was cancelled") {}
};

class Service {
 public:
  explicit Service(const cli::Serve& flags);

  http::Handler& handler() { return router_; }
  const Model& model() { return loaded_.engine().model(); }
  const chat::TextModel& text() const { return loaded_.text(); }

 private:
  server::ServerOptions options_;
  server::Access access_;
  cli::Loaded loaded_;
  server::Router router_;
};

// One request and its response.
class Exchange {
 public:
  // Throws BadRequest, Busy or Error.
  Exchange(std::shared_ptr<Service> service, const http::Request& request);

  // Waits for a stream's next event or for the whole body, and gives nothing after the last. Throws Cancelled or Error.
  std::optional<server::Field> next();

  // From any thread.
  void cancel();

 private:
  void wake();
  void await_wake();
  std::optional<server::Field> take_event();

  std::shared_ptr<Service> service_;

  std::mutex wake_mutex_;  // the engine's thread takes it, so it is never held while calling the engine
  std::condition_variable wakes_;
  bool woken_ = false;

  std::mutex mutex_;  // guards the rest
  bool cancelled_ = false;
  size_t taken_ = 0;         // bytes of the body
  http::Response response_;  // last, since its source may wake until it is destroyed
};

}  // namespace sluice::capi
