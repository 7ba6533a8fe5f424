#include "server/tls.h"

#include <openssl/err.h>
#include <openssl/ssl.h>

#include <array>
#include <cstring>
#include <new>

#include "base/error.h"

namespace sluice::http {
namespace {

// The first error is the cause of the others.
const char* take_error() {
  const unsigned long code = ERR_get_error();
  ERR_clear_error();
  const char* reason = ERR_SYSTEM_ERROR(code) ? std::strerror(ERR_GET_REASON(code)) : ERR_reason_error_string(code);
  return reason != nullptr ? reason : "an unknown error";
}

}  // namespace

std::shared_ptr<SSL_CTX> load_certificate(const TlsOptions& options) {
  if (options.certfile.empty()) {
    if (!options.keyfile.empty()) fail("--ssl-keyfile needs --ssl-certfile");
    return nullptr;
  }
  std::shared_ptr<SSL_CTX> context(SSL_CTX_new(TLS_server_method()), SSL_CTX_free);
  if (!context) fail("OpenSSL cannot start: {}", take_error());
  SSL_CTX_set_min_proto_version(context.get(), TLS1_2_VERSION);
  SSL_CTX_set_mode(context.get(), SSL_MODE_RELEASE_BUFFERS);
  SSL_CTX_set_default_passwd_cb(context.get(), [](char*, int, int, void*) { return -1; });  // not at the terminal
  if (SSL_CTX_use_certificate_chain_file(context.get(), options.certfile.c_str()) != 1) {
    fail("--ssl-certfile must be a certificate in PEM; {}: {}", options.certfile, take_error());
  }
  const std::string& key = options.keyfile.empty() ? options.certfile : options.keyfile;
  if (SSL_CTX_use_PrivateKey_file(context.get(), key.c_str(), SSL_FILETYPE_PEM) != 1 ||
      SSL_CTX_check_private_key(context.get()) != 1) {
    fail("--ssl-keyfile must be the certificate's key in PEM, without a password; {}: {}", key, take_error());
  }
  return context;
}

TlsSession::TlsSession(SSL_CTX& certificate) : ssl_(SSL_new(&certificate), SSL_free) {
  if (!ssl_) throw std::bad_alloc();
  SSL_set_bio(ssl_.get(), BIO_new(BIO_s_mem()), BIO_new(BIO_s_mem()));
  SSL_set_accept_state(ssl_.get());
}

std::optional<std::string> TlsSession::decrypt(std::string_view received) {
  ERR_clear_error();  // the queue is the thread's, which every connection shares
  size_t size = 0;
  if (BIO_write_ex(SSL_get_rbio(ssl_.get()), received.data(), received.size(), &size) != 1) return std::nullopt;
  std::string text;
  std::array<char, SSL3_RT_MAX_PLAIN_LENGTH> record;
  while (SSL_read_ex(ssl_.get(), record.data(), record.size(), &size) == 1) text.append(record.data(), size);
  if (SSL_get_error(ssl_.get(), 0) != SSL_ERROR_WANT_READ) return std::nullopt;
  return text;
}

void TlsSession::encrypt(std::string_view text) {
  size_t size = 0;
  if (text.empty() || SSL_write_ex(ssl_.get(), text.data(), text.size(), &size) == 1) return;
  fail("TLS cannot encrypt: {}", take_error());
}

void TlsSession::close() { SSL_shutdown(ssl_.get()); }

std::string TlsSession::take_output() {
  BIO* output = SSL_get_wbio(ssl_.get());
  std::string bytes(BIO_ctrl_pending(output), '\0');
  size_t size = 0;
  BIO_read_ex(output, bytes.data(), bytes.size(), &size);
  return bytes;
}

}  // namespace sluice::http
