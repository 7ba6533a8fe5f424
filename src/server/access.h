#pragma once

#include <optional>

#include "server/dialect.h"
#include "server/http.h"
#include "server/server.h"

namespace sluice::server {

// Decides who may call the server.
class Access {
 public:
  Access(const ServerOptions& options, bool on_loopback);

  // Refuses what a web page could make a visitor's browser send: a call from another origin, or one to a name that the
  // page's owner has pointed at this machine (DNS rebinding).
  std::optional<Failure> check_source(const http::Request& request) const;

  std::optional<Failure> check_key(const http::Request& request) const;

  // What tells a browser that the request's origin is allowed. Empty if it is not.
  http::Headers cors_headers(const http::Request& request) const;

 private:
  bool from_own_page(const http::Request& request) const;

  std::vector<std::string> keys_;
  std::vector<std::string> origins_;
  std::vector<std::string> hosts_;
};

}  // namespace sluice::server
