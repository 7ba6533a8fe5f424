#pragma once

#include <functional>
#include <optional>
#include <string>
#include <string_view>
#include <vector>

#include "server/access.h"
#include "server/dialect.h"
#include "server/http.h"
#include "server/server.h"

namespace sluice::server {

// What a server does for every request, whatever kind of model it has: it decides who may call, gives the request an
// id, and turns what is thrown into an error in the endpoint's dialect. A subclass has the endpoints.
class Api : public http::Handler {
 public:
  std::optional<http::Response> screen(const http::Request& request) final;
  http::Response refuse(const http::Request& request, int status, const std::string& reason) final;

  // False for good once the model can serve nothing more. Any thread may ask.
  virtual bool healthy() const = 0;

 protected:
  struct Terms {
    std::string_view methods;  // as the header Allow lists them
    bool needs_key = true;
    ErrorWriter write_error = openai_error;
  };

  Api(const ServerOptions& options, const Access& access);

  // Empty if there is no such endpoint.
  virtual std::optional<Terms> terms_of(const http::Request& request) const = 0;

  // On the network thread: the response to an admitted request, if that needs no body.
  virtual std::optional<http::Response> answer_at_once(const http::Request& request) = 0;

  // Without the root path and a last slash.
  std::string_view path_of(const http::Request& request) const;

  static std::string request_id(const http::Request& request);
  static std::string request_id(const Field& given);

  // Runs `work`, and completes the headers unless the response comes later. `id` is read afterwards.
  http::Response guarded(const http::Request& request, const std::string& id,
                         const std::function<http::Response()>& work) const;
  http::Response failed(const http::Request& request, const Failure& failure) const;

  const ServerOptions& options() const { return options_; }
  const std::string& model_name() const { return names_.front(); }
  std::optional<Failure> check_model(std::string_view name) const;

  http::Response list_models(std::optional<int> max_model_len) const;
  http::Response version() const;
  http::Response health() const { return {.status = healthy() ? 200 : 503, .content_type = "text/plain"}; }

 private:
  std::optional<Failure> admit(const http::Request& request) const;
  http::Response with_headers(http::Response response, const http::Request& request, std::string id) const;

  const ServerOptions& options_;
  const Access& access_;
  std::vector<std::string> names_;
  int64_t started_;
};

inline http::Response json_response(const JsonText& json) { return {.body = json.text()}; }

}  // namespace sluice::server
