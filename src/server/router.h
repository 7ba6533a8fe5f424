#pragma once

#include <atomic>
#include <functional>
#include <memory>
#include <optional>

#include "chat/grammars.h"
#include "chat/images.h"
#include "server/api.h"
#include "server/metrics.h"

namespace sluice::server {

// The endpoints of a language model, an embedder or a reranker, and those about the server itself.
class Router final : public Api {
 public:
  Router(const ServerOptions& options, const Access& access, Engine& engine, const chat::TextModel& text);

  http::Response handle(const http::Request& request, http::Wake wake) override;
  bool healthy() const override { return engine_.healthy(); }

 private:
  struct Route;
  struct Arrival;
  struct Waiting;
  using Stage = http::Response (Router::*)(const std::shared_ptr<Waiting>&);

  std::optional<Terms> terms_of(const http::Request& request) const override;
  std::optional<http::Response> answer_at_once(const http::Request& request) override;

  const Route* find_route(const http::Request& request) const;
  std::optional<Failure> check(const Route* route) const;
  std::function<http::Response()> resume(Stage stage, const std::shared_ptr<Waiting>& waiting);
  http::Response answer(Arrival& arrival);
  http::Response proceed_when_loaded(const std::shared_ptr<Waiting>& waiting);
  http::Response proceed(Job job, const Arrival& arrival);
  http::Response start_when_compiled(const std::shared_ptr<Waiting>& waiting);
  http::Response start(Job job, const Arrival& arrival);

  http::Response page() const;
  http::Response metrics() const;
  http::Response models() const;
  http::Response tokenizer_info() const;
  http::Response reset_prefix_cache() const;
  http::Response load() const;

  Engine& engine_;
  const chat::TextModel& text_;
  Metrics metrics_;
  chat::Grammars grammars_;
  std::optional<chat::Images> images_;
  std::atomic<uint64_t> seeded_ = 0;  // requests that got their seed from the server's
};

}  // namespace sluice::server
