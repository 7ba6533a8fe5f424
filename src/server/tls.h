#pragma once

#include <openssl/types.h>

#include <memory>
#include <optional>
#include <string>
#include <string_view>

namespace sluice::http {

// Named after vLLM's flags. Both are PEM files.
struct TlsOptions {
  std::string certfile;  // the server's certificate, then its chain; empty: no TLS
  std::string keyfile;   // empty: the key is in `certfile`
};

// Null without TLS. Throws Error if the files cannot be used.
std::shared_ptr<SSL_CTX> load_certificate(const TlsOptions& options);

// The server's side of one connection. It only turns bytes into bytes, so it never waits for a socket.
class TlsSession {
 public:
  explicit TlsSession(SSL_CTX& certificate);

  // The text that `received` completes, or nothing once the client has closed or broken the session.
  std::optional<std::string> decrypt(std::string_view received);

  void encrypt(std::string_view text);
  void close();

  // What the calls above have left to send.
  std::string take_output();

 private:
  std::shared_ptr<SSL> ssl_;
};

}  // namespace sluice::http
