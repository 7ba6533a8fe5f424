#pragma once

#include <stdexcept>
#include <string>
#include <utility>

#include "base/format.h"

namespace sluice {

// A failure that the user can act on. The message names the cause and, where there is one, the remedy.
class Error : public std::runtime_error {
 public:
  using std::runtime_error::runtime_error;
};

// A mistake in one request, which harms no other. `field` is the request's field at fault, or empty.
class BadRequest : public Error {
 public:
  BadRequest(std::string field, const std::string& message) : Error(message), field_(std::move(field)) {}
  const std::string& field() const { return field_; }

 private:
  std::string field_;
};

// A device has failed, and only a new process can use it again.
class DeviceError : public Error {
 public:
  using Error::Error;
};

template <typename... Args>
[[noreturn]] void fail(fmt::format_string<Args...> pattern, Args&&... args) {
  throw Error(format_erased(pattern, fmt::make_format_args(args...)));
}

template <typename... Args>
[[noreturn]] void reject(std::string field, fmt::format_string<Args...> pattern, Args&&... args) {
  throw BadRequest(std::move(field), format_erased(pattern, fmt::make_format_args(args...)));
}

}  // namespace sluice
