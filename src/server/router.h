#pragma once

#include <atomic>
#include <functional>
#include <optional>
#include <string>
#include <vector>

#include "chat/grammars.h"
#include "chat/images.h"
#include "server/access.h"
#include "server/dialect.h"
#include "server/http.h"
#include "server/metrics.h"
#include "server/server.h"

namespace sluice::server {

// Sends each request to its endpoint, and answers those about the server itself.
class Router final : public http::Handler {
 public:
  Router(const ServerOptions& options, const Access& access, Engine& engine, const chat::TextModel& text);

  std::optional<http::Response> screen(const http::Request& request) override;
  http::Response handle(const http::Request& request, http::Wake wake) override;
  http::Response refuse(const http::Request& request, int status, const std::string& reason) override;

 private:
  struct Route;
  struct Arrival;
  struct Waiting;

  const Route* find_route(std::string_view path) const;

  std::optional<Failure> check(const http::Request& request, const Route* route) const;
  http::Response guarded(const Arrival& arrival, const std::function<http::Response()>& work) const;
  http::Response answer(Arrival& arrival);
  http::Response proceed_when_loaded(const std::shared_ptr<Waiting>& waiting);
  http::Response proceed(Job job, const Arrival& arrival);
  http::Response start_when_compiled(const std::shared_ptr<Waiting>& waiting);
  http::Response start(Job job, const Arrival& arrival);
  http::Response with_headers(http::Response response, const http::Request& request, std::string id) const;
  http::Response failed(const http::Request& request, const Failure& failure) const;

  http::Response page() const;
  http::Response health() const;
  http::Response metrics() const;
  http::Response models() const;
  http::Response tokenizer_info() const;
  http::Response reset_prefix_cache() const;
  http::Response version() const;
  http::Response load() const;

  const ServerOptions& options_;
  const Access& access_;
  Engine& engine_;
  const chat::TextModel& text_;
  std::vector<std::string> names_;
  int64_t started_;
  Metrics metrics_;
  chat::Grammars grammars_;
  std::optional<chat::Images> images_;
  std::atomic<uint64_t> seeded_ = 0;  // requests that got their seed from the server's
};

}  // namespace sluice::server
