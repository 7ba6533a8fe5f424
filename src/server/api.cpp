#include "server/api.h"

#include <algorithm>
#include <utility>

#include "base/error.h"
#include "base/log.h"
#include "image/loader.h"

namespace sluice::server {
namespace {

bool is_request_id(std::string_view id) {
  return !id.empty() && id.size() <= 128 && std::ranges::all_of(id, [](char c) { return c > ' ' && c <= '~'; });
}

bool lists(std::string_view methods, std::string_view method) {
  return sluice::format(" {},", methods).find(sluice::format(" {},", method)) != std::string::npos;
}

}  // namespace

Api::Api(const ServerOptions& options, const Access& access)
    : options_(options),
      access_(access),
      names_(options.served_model_names.empty() ? std::vector{options.model} : options.served_model_names),
      started_(unix_time()) {}

std::optional<http::Response> Api::screen(const http::Request& request) {
  std::optional<http::Response> response;
  if (const std::optional<Failure> failure = admit(request)) {
    response = failed(request, *failure);
  } else {
    response = request.method == "OPTIONS" ? http::Response() : answer_at_once(request);
  }
  if (!response) return std::nullopt;
  return with_headers(std::move(*response), request, request_id(request));
}

http::Response Api::refuse(const http::Request& request, int status, const std::string& reason) {
  return with_headers(failed(request, {status, reason}), request, request_id(request));
}

std::optional<Failure> Api::admit(const http::Request& request) const {
  if (auto failure = access_.check_source(request)) return failure;
  if (request.method == "OPTIONS") return std::nullopt;  // a browser's preflight carries no key
  const std::optional<Terms> terms = terms_of(request);
  if (auto failure = access_.check_key(request); failure && (!terms || terms->needs_key)) return failure;
  if (!terms) return Failure{404, sluice::format("there is no endpoint {}", request.path)};
  if (lists(terms->methods, request.method)) return std::nullopt;
  return Failure{405, sluice::format("{} takes {}, not {}", path_of(request), terms->methods, request.method)};
}

std::string_view Api::path_of(const http::Request& request) const {
  std::string_view root = options_.root_path, path = request.path;
  if (root.ends_with('/')) root.remove_suffix(1);
  if (path.starts_with(root) && path.substr(root.size()).starts_with('/')) path.remove_prefix(root.size());
  if (path != "/" && path.ends_with('/')) path.remove_suffix(1);
  return path;
}

std::string Api::request_id(const http::Request& request) {
  const std::string_view given = request.header("x-request-id");
  return is_request_id(given) ? std::string(given) : random_id("");
}

std::string Api::request_id(const Field& given) {
  if (!is_request_id(given.string())) given.reject("must have 1 to 128 visible ASCII characters");
  return given.string();
}

http::Response Api::guarded(const http::Request& request, const std::string& id,
                            const std::function<http::Response()>& work) const {
  http::Response response;
  try {
    response = work();
  } catch (const BadRequest& error) {
    response = failed(request, {400, error.what(), error.field()});
  } catch (const image::NoRoom& error) {
    response = failed(request, too_busy(error.what()));
  } catch (const std::exception& error) {
    log::error("request {} to {} failed: {}", id, request.path, error.what());
    response = failed(request, {500, error.what()});
  }
  if (response.later) return response;
  return with_headers(std::move(response), request, id);
}

http::Response Api::failed(const http::Request& request, const Failure& failure) const {
  const Terms terms = terms_of(request).value_or(Terms());
  http::Response response = json_response(terms.write_error(failure));
  response.status = failure.status;
  if (failure.status == 401) response.headers.emplace_back("WWW-Authenticate", "Bearer");
  if (failure.status == 405) response.headers.emplace_back("Allow", terms.methods);
  if (failure.status == 429) response.headers.emplace_back("Retry-After", "1");
  return response;
}

http::Response Api::with_headers(http::Response response, const http::Request& request, std::string id) const {
  log::write(options_.enable_log_requests && request.method == "POST" ? log::Level::info : log::Level::debug,
             sluice::format("request {}: {} {} {}", id, request.method, request.path, response.status));
  response.headers.emplace_back("X-Request-Id", std::move(id));
  for (auto& header : access_.cors_headers(request)) response.headers.push_back(std::move(header));
  return response;
}

std::optional<Failure> Api::check_model(std::string_view name) const {
  if (name.empty() || std::ranges::count(names_, name) > 0) return std::nullopt;
  return Failure{404, sluice::format("The model `{:.256}` does not exist. This server has `{}`.", name, model_name()),
                 "model"};
}

http::Response Api::list_models(std::optional<int> max_model_len) const {
  JsonText cards = array();
  for (const std::string& name : names_) {
    cards.push(object({{"id", name},
                       {"object", "model"},
                       {"created", started_},
                       {"owned_by", "sluice"},
                       {"root", options_.model},
                       {"parent", nullptr},
                       {"max_model_len", max_model_len}}));
  }
  return json_response(object({{"object", "list"}, {"data", cards}}));
}

http::Response Api::version() const { return json_response(object({{"version", SLUICE_VERSION}})); }

}  // namespace sluice::server
