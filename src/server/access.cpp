#include "server/access.h"

#include <algorithm>

#include "base/ascii.h"
#include "base/error.h"
#include "base/format.h"

namespace sluice::server {
namespace {

bool allows(const std::vector<std::string>& allowed, std::string_view name) {
  const std::string lower = lower_case(name);
  return std::ranges::any_of(allowed, [&](const std::string& entry) { return entry == "*" || entry == lower; });
}

std::string_view without_port(std::string_view host) {
  const size_t colon = host.rfind(':');
  return host.ends_with(']') ? host : host.substr(0, colon);
}

// Takes a time that depends on the length of `given` alone.
bool equals_secret(std::string_view given, std::string_view secret) {
  size_t difference = given.size() ^ secret.size();
  for (size_t i = 0; i < given.size(); ++i)
    difference |= static_cast<unsigned char>(given[i] ^ secret[i % secret.size()]);
  return difference == 0;
}

}  // namespace

Access::Access(const ServerOptions& options, bool on_loopback) : keys_(options.api_keys) {
  if (std::ranges::count(keys_, "") > 0) fail("--api-key must not be empty");
  for (std::string_view origin : options.allowed_origins) {
    if (origin.ends_with('/')) origin.remove_suffix(1);
    origins_.push_back(lower_case(origin));
  }
  hosts_ = {"localhost", "127.0.0.1", "[::1]", lower_case(options.host)};
  for (const std::string& host : options.allowed_hosts) hosts_.push_back(lower_case(without_port(host)));
  if (options.allowed_hosts.empty() && (!on_loopback || !keys_.empty())) hosts_.emplace_back("*");
}

std::optional<Failure> Access::check_source(const http::Request& request) const {
  const std::string_view host = without_port(request.header("host"));
  if (!host.empty() && !allows(hosts_, host)) {
    return Failure{403, sluice::format("the host name '{}' is not allowed. Add it to --allowed-hosts.", host)};
  }
  const std::string_view origin = request.header("origin");
  if (!origin.empty() && !allows(origins_, origin) && !from_own_page(request)) {
    return Failure{403, sluice::format("the origin '{}' is not allowed. Add it to --allowed-origins.", origin)};
  }
  return std::nullopt;
}

// A rebound name is its own origin too, so this takes an address, a listed name, or a key that the stranger lacks.
bool Access::from_own_page(const http::Request& request) const {
  const std::string authority(request.header("host"));
  const std::string_view origin = request.header("origin"), host = without_port(authority);
  if (origin != "http://" + authority && origin != "https://" + authority) return false;
  const bool is_address = host.starts_with('[') || host.find_first_not_of("0123456789.") == std::string_view::npos;
  return is_address || std::ranges::count(hosts_, host) > 0 || !keys_.empty();
}

std::optional<Failure> Access::check_key(const http::Request& request) const {
  constexpr std::string_view kScheme = "bearer ";
  const std::string_view authorization = request.header("authorization");
  const bool has_bearer = lower_case(authorization.substr(0, kScheme.size())) == kScheme;
  const std::string_view bearer = has_bearer ? authorization.substr(kScheme.size()) : "";
  const auto given = [&](const std::string& key) {
    return equals_secret(bearer, key) || equals_secret(request.header("x-api-key"), key);
  };
  if (keys_.empty() || std::ranges::any_of(keys_, given)) return std::nullopt;
  return Failure{401, "the API key is missing or wrong. Send it as 'Authorization: Bearer KEY' or 'x-api-key: KEY'."};
}

http::Headers Access::cors_headers(const http::Request& request) const {
  const std::string_view origin = request.header("origin");
  if (origin.empty() || !allows(origins_, origin)) return {};
  http::Headers headers{{"Access-Control-Allow-Origin", std::string(origin)},
                        {"Access-Control-Expose-Headers", "X-Request-Id"},
                        {"Vary", "Origin"}};
  if (request.method == "OPTIONS") {
    headers.emplace_back("Access-Control-Allow-Methods", "GET, POST, DELETE");
    headers.emplace_back("Access-Control-Allow-Headers", request.header("access-control-request-headers"));
    headers.emplace_back("Access-Control-Max-Age", "600");
  }
  return headers;
}

}  // namespace sluice::server
