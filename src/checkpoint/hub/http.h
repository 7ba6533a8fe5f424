#pragma once

#include <cstdint>
#include <functional>
#include <memory>
#include <string>
#include <string_view>

#include "base/error.h"
#include "checkpoint/hub/settings.h"

namespace sluice::hub {

// A request that did not succeed.
class HttpError : public Error {
 public:
  enum class Kind {
    transient,  // the same request may succeed a moment later
    unknown,    // the hub knows no such model, or will not say that it does
    lasting,
  };

  HttpError(const std::string& message, Kind kind) : Error(message), kind_(kind) {}

  Kind kind() const { return kind_; }

 private:
  Kind kind_;
};

struct Request {
  std::string route;     // after the endpoint
  int64_t offset = 0;    // the first byte wanted
  int timeout;           // seconds without a byte
  bool patient = false;  // waits for a rate limit to pass
};

struct Page {
  std::string body;
  std::string next_query;  // empty on the last
};

// Percent-encodes all but unreserved characters and those in `kept`.
std::string escape_url(std::string_view text, std::string_view kept = "");

// A connection to the hub, for one thread. The token does not follow a redirect to another scheme, host or port.
class Connection {
 public:
  // Loads libcurl, which brings some thirty libraries that a model in a folder has no use for.
  explicit Connection(const Settings& settings);

  // Returns the query of the next page, if the answer has one. Throws HttpError, or what `on_data` throws.
  std::string get(const Request& request, const std::function<void(std::string_view)>& on_data);

  // The same for an answer that is small enough to hold.
  Page read(const Request& request);

 private:
  const Settings& settings_;
  std::shared_ptr<void> handle_;
};

}  // namespace sluice::hub
