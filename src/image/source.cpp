#include "image/source.h"

#include <netinet/in.h>
#include <sys/socket.h>

#include <algorithm>
#include <fstream>
#include <memory>

#include "base/ascii.h"
#include "base/base64.h"
#include "base/error.h"
#include "checkpoint/hub/curl.h"
#include "image/address.h"

namespace sluice::image {
namespace {

namespace fs = std::filesystem;
using hub::curl;

constexpr int kMaxRedirects = 5;

[[noreturn]] void refuse_size() { fail("it is larger than {}", human_bytes(kMaxFileBytes)); }

// libcurl's reading of a URL. What is checked here is what it connects to, since it gets these parts and no text.
class Url {
 public:
  explicit Url(const std::string& text) {
    if (curl().url_set(handle(), CURLUPART_URL, text.c_str(), 0) != CURLUE_OK) fail("its URL is malformed");
  }

  std::string part(CURLUPart which, unsigned flags = 0) const {
    char* text = nullptr;
    curl().url_get(handle(), which, &text, flags);
    const std::unique_ptr<char, decltype(curl().free)> owner(text, curl().free);
    return text != nullptr ? text : "";
  }

  CURLU* handle() const { return handle_.get(); }

 private:
  std::unique_ptr<CURLU, decltype(curl().url_cleanup)> handle_{curl().url(), curl().url_cleanup};
};

// RFC 2397. The media type is not needed, since a file's first bytes tell it.
std::string read_data(std::string_view url) {
  constexpr std::string_view kMark = ";base64,";
  const size_t comma = url.find(',');
  if (comma == std::string_view::npos || !lower_case(url.substr(0, comma + 1)).ends_with(kMark)) {
    fail("its data: URL must have '{}' before the data", kMark);
  }
  std::optional<std::string> bytes = from_base64(url.substr(comma + 1));
  if (!bytes) fail("its data is not base64");
  return std::move(*bytes);
}

// A file outside the folder gets the answer of one that does not exist.
std::string read_file(const Url& url, const fs::path& folder) {
  if (folder.empty()) fail("a file: URL needs the server's flag --allowed-local-media-path");
  std::error_code error;
  const fs::path root = fs::canonical(folder), file = fs::canonical(url.part(CURLUPART_PATH, CURLU_URLDECODE), error);
  if (error || std::mismatch(root.begin(), root.end(), file.begin(), file.end()).first != root.end() ||
      !fs::is_regular_file(file, error)) {
    fail("it is no file under --allowed-local-media-path");
  }
  const uintmax_t size = fs::file_size(file, error);
  if (size > kMaxFileBytes) refuse_size();
  std::string bytes(size, '\0');
  if (!std::ifstream(file, std::ios::binary).read(bytes.data(), std::ssize(bytes))) fail("its file cannot be read");
  return bytes;
}

// One hop of a download.
class Transfer {
 public:
  Transfer(const Url& url, const SourceOptions& options, const std::stop_token& stop) : stop_(stop) {
    const std::string scheme = url.part(CURLUPART_SCHEME), host = lower_case(url.part(CURLUPART_HOST));
    if (scheme != "http" && scheme != "https") fail("it redirects to a URL that is not http: or https:");
    const std::string with_port = host + ":" + url.part(CURLUPART_PORT, CURLU_DEFAULT_PORT);
    const auto names_it = [&](const std::string& entry) {
      return lower_case(entry) == host || lower_case(entry) == with_port;
    };
    if (options.allowed_media_domains.empty()) {
      set(CURLOPT_PROXY, "");  // which would hide the address
      set(CURLOPT_OPENSOCKETFUNCTION, open_if_public);
    } else if (std::ranges::none_of(options.allowed_media_domains, names_it)) {
      fail("its host is not among the server's --allowed-media-domains");
    }
    hub::set_common_options(handle_.get(), hub::Settings::from_environment());
    set(CURLOPT_CURLU, url.handle());
    set(CURLOPT_NOPROGRESS, 0L);
    set(CURLOPT_XFERINFOFUNCTION, on_progress);
    set(CURLOPT_WRITEFUNCTION, on_body);
    for (const CURLoption data : {CURLOPT_OPENSOCKETDATA, CURLOPT_XFERINFODATA, CURLOPT_WRITEDATA}) set(data, this);
  }

  // Returns where the answer redirects to, or null.
  const char* run(std::chrono::milliseconds time) {
    set(CURLOPT_TIMEOUT_MS, std::max<long>(time.count(), 1));
    const CURLcode result = curl().perform(handle_.get());
    if (result == CURLE_COULDNT_CONNECT && met_private_address_) {
      fail("its host is not at a public address. To allow it, start the server with --allowed-media-domains");
    }
    if (result == CURLE_WRITE_ERROR) refuse_size();
    if (result == CURLE_OPERATION_TIMEDOUT) fail("its download took longer than VLLM_IMAGE_FETCH_TIMEOUT allows");
    if (result == CURLE_HTTP_RETURNED_ERROR) fail("its server answered {}", info<long>(CURLINFO_RESPONSE_CODE));
    if (result != CURLE_OK) fail("its download failed: {}", curl().describe(result));
    return info<const char*>(CURLINFO_REDIRECT_URL);
  }

  std::string take_body() { return std::move(body_); }

 private:
  // The address is judged as the socket is opened, so a name cannot resolve to another in between.
  static curl_socket_t open_if_public(Transfer* self, curlsocktype /*purpose*/, curl_sockaddr* peer) {
    const auto bytes_of = [](const auto& ip) { return std::span(reinterpret_cast<const uint8_t*>(&ip), sizeof ip); };
    const void* address = &peer->addr;
    if (is_public(peer->family == AF_INET6 ? bytes_of(static_cast<const sockaddr_in6*>(address)->sin6_addr)
                                           : bytes_of(static_cast<const sockaddr_in*>(address)->sin_addr))) {
      return socket(peer->family, peer->socktype | SOCK_CLOEXEC, peer->protocol);
    }
    self->met_private_address_ = true;
    return CURL_SOCKET_BAD;
  }

  static int on_progress(Transfer* self, curl_off_t, curl_off_t, curl_off_t, curl_off_t) {
    return self->stop_.stop_requested() ? 1 : 0;
  }

  static size_t on_body(char* data, size_t, size_t size, Transfer* self) {
    if (self->body_.size() + size > kMaxFileBytes) return 0;
    self->body_.append(data, size);
    return size;
  }

  template <typename Value>
  void set(CURLoption option, Value value) {
    curl().set(handle_.get(), option, value);
  }

  template <typename Value>
  Value info(CURLINFO which) const {
    Value value{};
    curl().info(handle_.get(), which, &value);
    return value;
  }

  const std::stop_token& stop_;
  std::unique_ptr<CURL, decltype(curl().cleanup)> handle_{curl().init(), curl().cleanup};
  std::string body_;
  bool met_private_address_ = false;
};

// Redirects are followed here, so that each hop is checked like the first.
std::string download(std::string text, const SourceOptions& options, const std::stop_token& stop) {
  using Clock = std::chrono::steady_clock;
  const Clock::time_point deadline = Clock::now() + options.timeout;
  for (int hop = 0; hop <= kMaxRedirects; ++hop) {
    const Url url(text);
    Transfer transfer(url, options, stop);
    const char* next = transfer.run(std::chrono::ceil<std::chrono::milliseconds>(deadline - Clock::now()));
    if (next == nullptr) return transfer.take_body();
    text = next;
  }
  fail("it redirects more than {} times", kMaxRedirects);
}

}  // namespace

std::string read_url(const std::string& url, const SourceOptions& options, const std::stop_token& stop) {
  const std::string start = lower_case(std::string_view(url).substr(0, 8));
  if (start.starts_with("data:")) return read_data(url);
  if (start.starts_with("file:")) return read_file(Url(url), options.allowed_local_media_path);
  if (start.starts_with("http://") || start.starts_with("https://")) return download(url, options, stop);
  fail("its URL must start with data:, https://, http:// or file:");
}

}  // namespace sluice::image
