#include "checkpoint/hub/http.h"

#include <strings.h>

#include <algorithm>
#include <array>
#include <cctype>
#include <charconv>
#include <chrono>
#include <exception>
#include <thread>

#include "base/log.h"
#include "checkpoint/hub/curl.h"

namespace sluice::hub {
namespace {

constexpr size_t kLargestPage = size_t{64} << 20;
constexpr int kTooManyRequests = 429;
constexpr int kMostWaits = 5;
constexpr int kLongestWait = 310;  // seconds; the hub counts requests in windows of five minutes

// The number after `label`, or 0.
int number_after(std::string_view line, std::string_view label) {
  int number = 0;
  const size_t start = line.find(label);
  if (start == std::string_view::npos) return 0;
  line.remove_prefix(std::min(line.find_first_not_of(' ', start + label.size()), line.size()));
  std::from_chars(line.data(), line.data() + line.size(), number);
  return number;
}

// What libcurl's callbacks share during one request.
struct Transfer {
  long status() const {
    long code = 0;
    curl().info(handle, CURLINFO_RESPONSE_CODE, &code);
    return code;
  }

  static size_t on_header(char* data, size_t, size_t size, Transfer* self) {
    const std::string_view line(data, size);
    const auto is = [&](std::string_view name) {
      return size > name.size() && strncasecmp(data, name.data(), name.size()) == 0;
    };
    if (is("x-error-code:")) self->error_code = line;
    if (is("retry-after:")) self->wait = number_after(line, ":");
    if (is("ratelimit:"))
      self->wait = number_after(line, "t=");  // "api";r=0;t=55 (draft-ietf-httpapi-ratelimit-headers)
    if (const size_t next = line.find("rel=\"next\""); is("link:") && next != std::string_view::npos) {
      // Only the query is taken, since a mirror's links may name the host that it mirrors.
      const std::string_view url = line.substr(0, line.rfind('>', next));
      self->next_query = url.substr(std::min(url.rfind('?'), url.size()));
    }
    return size;
  }

  static size_t on_body(char* data, size_t, size_t size, Transfer* self) {
    std::string_view chunk(data, size);
    if (self->status() != 206) {  // the server ignored the range
      const size_t unwanted = std::min<size_t>(self->offset, size);
      chunk.remove_prefix(unwanted);
      self->offset -= static_cast<int64_t>(unwanted);
    }
    try {
      self->on_data(chunk);
      return size;
    } catch (...) {
      self->exception = std::current_exception();
      return 0;
    }
  }

  void* handle;
  int64_t offset;
  const std::function<void(std::string_view)>& on_data;
  std::string error_code, next_query;
  int wait = 0;  // seconds until a rate limit passes, if the hub says
  std::exception_ptr exception;
};

HttpError refusal(long status, std::string_view error_code, bool has_token) {
  using enum HttpError::Kind;
  const auto says = [&](std::string_view code) { return error_code.find(code) != std::string_view::npos; };
  const char* remedy = has_token ? "check that your token may read it" : "set HF_TOKEN";
  if (says("GatedRepo")) return {format("the model is gated; accept its terms on its page and {}", remedy), lasting};
  if (says("RevisionNotFound")) return {"the hub has no such revision; check --revision", lasting};
  if (status == 401 || status == 403 || status == 404) {
    return {format("the hub answered {}; check the name, and for a private model {}", status, remedy), unknown};
  }
  if (status == kTooManyRequests) {
    return {format("the hub limits the rate of requests; try again later{}", has_token ? "" : ", or set HF_TOKEN"),
            lasting};
  }
  return {format("the hub answered {}; try again later", status), status >= 500 ? transient : lasting};
}

}  // namespace

std::string escape_url(std::string_view text, std::string_view kept) {
  std::string escaped;
  for (const char character : text) {
    const auto byte = static_cast<unsigned char>(character);
    const bool plain = std::isalnum(byte) != 0 || std::string_view("-._~").find(character) != std::string_view::npos ||
                       kept.find(character) != std::string_view::npos;
    escaped += plain ? std::string(1, character) : format("%{:02X}", byte);
  }
  return escaped;
}

Connection::Connection(const Settings& settings) : settings_(settings), handle_(curl().init(), curl().cleanup) {
  const auto set = [&](CURLoption option, auto value) { curl().set(handle_.get(), option, value); };
  set_common_options(handle_.get(), settings);
  set(CURLOPT_FOLLOWLOCATION, 1L);
  set(CURLOPT_MAXREDIRS, 10L);
  set(CURLOPT_LOW_SPEED_LIMIT, 1L);
  set(CURLOPT_BUFFERSIZE, 512L << 10);
  set(CURLOPT_HEADERFUNCTION, Transfer::on_header);
  set(CURLOPT_WRITEFUNCTION, Transfer::on_body);
  if (!settings.token.empty()) {
    set(CURLOPT_HTTPAUTH, CURLAUTH_BEARER);
    set(CURLOPT_XOAUTH2_BEARER, settings.token.c_str());
  }
}

std::string Connection::get(const Request& request, const std::function<void(std::string_view)>& on_data) {
  const auto set = [&](CURLoption option, auto value) { curl().set(handle_.get(), option, value); };
  std::array<char, CURL_ERROR_SIZE> cause{};
  set(CURLOPT_URL, (settings_.endpoint + request.route).c_str());
  set(CURLOPT_RANGE, request.offset > 0 ? format("{}-", request.offset).c_str() : nullptr);
  set(CURLOPT_CONNECTTIMEOUT, long{request.timeout});
  set(CURLOPT_LOW_SPEED_TIME, long{request.timeout});
  for (int waits = 0;; ++waits) {
    Transfer transfer{.handle = handle_.get(), .offset = request.offset, .on_data = on_data};
    set(CURLOPT_HEADERDATA, &transfer);
    set(CURLOPT_WRITEDATA, &transfer);
    set(CURLOPT_ERRORBUFFER, cause.data());
    const CURLcode result = curl().perform(handle_.get());
    set(CURLOPT_ERRORBUFFER, nullptr);

    if (transfer.exception) std::rethrow_exception(transfer.exception);
    if (result == CURLE_OK) return transfer.next_query;
    if (result == CURLE_PEER_FAILED_VERIFICATION || result == CURLE_SSL_CACERT_BADFILE) {
      throw HttpError(format("{}; set SSL_CERT_FILE to the certificates that you trust", cause.data()),
                      HttpError::Kind::lasting);
    }
    if (result != CURLE_HTTP_RETURNED_ERROR) {
      throw HttpError(format("{}; check the network and HF_ENDPOINT", cause.data()), HttpError::Kind::transient);
    }
    const int seconds = transfer.wait > 0 ? transfer.wait : 1 << waits;
    if (transfer.status() != kTooManyRequests || !request.patient || waits == kMostWaits || seconds > kLongestWait) {
      throw refusal(transfer.status(), transfer.error_code, !settings_.token.empty());
    }
    log::warning("The hub limits the rate of requests; waiting {} s", seconds);
    std::this_thread::sleep_for(std::chrono::seconds(seconds));
  }
}

Page Connection::read(const Request& request) {
  Page page;
  page.next_query = get(request, [&](std::string_view bytes) {
    if (page.body.size() + bytes.size() > kLargestPage) fail("the hub's answer is too long");
    page.body += bytes;
  });
  return page;
}

}  // namespace sluice::hub
