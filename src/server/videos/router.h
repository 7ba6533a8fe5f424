#pragma once

#include <atomic>
#include <memory>
#include <optional>
#include <string_view>

#include "image/loader.h"
#include "server/api.h"
#include "server/videos/jobs.h"

namespace sluice::server::videos {

// The endpoints of a model that makes video: OpenAI's /v1/videos, and vLLM-Omni's /v1/videos/sync.
class Router final : public Api {
 public:
  Router(const ServerOptions& options, const Access& access, const diffusion::Pipeline& pipeline);

  http::Response handle(const http::Request& request, http::Wake wake) override;
  bool healthy() const override { return jobs_.healthy(); }

 private:
  struct Arrival;

  std::optional<Terms> terms_of(const http::Request& request) const override;
  std::optional<http::Response> answer_at_once(const http::Request& request) override;

  http::Response queue_when_loaded(const std::shared_ptr<Arrival>& arrival);
  http::Response list(const http::Request& request) const;
  http::Response answer_for_job(const http::Request& request, std::string_view id, bool content);
  http::Response queue_is_full(const http::Request& request) const;
  JsonText describe(const Video& video) const;
  uint64_t next_seed();

  image::Loader loader_;
  Jobs jobs_;
  std::atomic<uint64_t> seeded_ = 0;
};

}  // namespace sluice::server::videos
