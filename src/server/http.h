#pragma once

#include <chrono>
#include <cstddef>
#include <functional>
#include <memory>
#include <optional>
#include <string>
#include <string_view>
#include <utility>
#include <vector>

#include "server/tls.h"

// An HTTP/1.1 server behind a plain interface. One network thread does all reading and writing, and a few workers do
// whatever could take long. All of them sleep while there is nothing to do.
namespace sluice::http {

using Headers = std::vector<std::pair<std::string, std::string>>;

struct Request {
  std::string method;  // HEAD arrives as GET
  std::string path;    // without the query
  Headers headers;     // names in lower case
  std::string body;
  std::string query;

  // Empty if absent.
  std::string_view header(std::string_view name) const;
};

struct Response;

// Completes a response over time. It is destroyed as soon as the client leaves.
class Source {
 public:
  virtual ~Source() = default;

  // Called after each Wake, and returns true when the response is complete. Of a streamed response it can only extend
  // the body, which is then sent and emptied.
  virtual bool pull(Response& response) = 0;

  // Whether the next pull() could take long, and belongs on a worker.
  virtual bool busy() const = 0;
};

struct Response {
  int status = 200;
  std::string content_type = "application/json";
  Headers headers;
  std::string body;
  std::unique_ptr<Source> source;
  bool streamed = false;  // the body is server-sent events

  // If set, the response is not known yet. It is asked for, on a worker, after the next Wake or else at `later_by`. The
  // function is destroyed as soon as the client leaves.
  std::function<Response()> later;
  std::chrono::steady_clock::time_point later_by;
};

// Asks for a pull(). It is quick, and any thread may call it until the Source or `later` is destroyed.
using Wake = std::function<void()>;

class Handler {
 public:
  virtual ~Handler() = default;

  // On the network thread, before the body is read. A response here ends the request.
  virtual std::optional<Response> screen(const Request& request) = 0;

  // On a worker.
  virtual Response handle(const Request& request, Wake wake) = 0;

  // The answer to a request that is malformed or too large. `request` holds as much as could be read.
  virtual Response refuse(const Request& request, int status, const std::string& reason) = 0;
};

struct Limits {
  size_t head_bytes = size_t{64} << 10;
  size_t body_bytes = size_t{32} << 20;
  std::chrono::milliseconds read = std::chrono::seconds(120);      // for a head, with the wait for it; and for a body
  std::chrono::milliseconds write = std::chrono::seconds(60);      // for the client to take any more of a response
  std::chrono::milliseconds heartbeat = std::chrono::seconds(15);  // between comments on a silent stream
  std::chrono::milliseconds drain = std::chrono::seconds(30);      // for running requests after a signal
};

class Server {
 public:
  // Starts listening. Throws Error if it cannot.
  Server(const std::string& host, int port, const Limits& limits, const TlsOptions& tls = {});
  ~Server();

  int port() const;
  std::string url() const;
  bool on_loopback() const;

  // Makes the calling thread the network thread. The first SIGINT or SIGTERM lets running requests finish, and a second
  // one ends them.
  void run(Handler& handler);

 private:
  class Impl;
  std::unique_ptr<Impl> impl_;
};

}  // namespace sluice::http
