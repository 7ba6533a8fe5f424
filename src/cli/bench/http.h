#pragma once

#include <functional>
#include <memory>
#include <string>
#include <string_view>
#include <utility>

#include "base/error.h"

namespace sluice::cli::bench {

struct Endpoint {
  std::string host;
  std::string port;
  std::string root;  // what precedes /v1
  std::string api_key;
};

// Reads http://HOST[:PORT][/ROOT][/v1].
Endpoint parse_url(const std::string& url);

class ConnectionError : public Error {
 public:
  using Error::Error;
};

// GETs `path`, or POSTs `body` if there is one, and hands the reply to `receive` as it arrives. Hangs up when that
// returns false. Throws Error, with the server's message, on any status but 200.
void exchange(const Endpoint& endpoint, std::string_view path, const std::string& body,
              const std::function<bool(std::string_view)>& receive);

// A free loopback port. It is bound but not listening, so the kernel gives it to no one else while a server that asks
// for it by number can still take it.
class ReservedPort {
 public:
  ReservedPort();
  ~ReservedPort();

  int number() const;

 private:
  struct Socket;
  std::unique_ptr<Socket> socket_;
};

}  // namespace sluice::cli::bench
