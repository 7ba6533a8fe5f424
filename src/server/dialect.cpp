#include "server/dialect.h"

#include <ctime>
#include <random>

#include "base/format.h"

namespace sluice::server {

JsonText openai_error(const Failure& failure) {
  const auto type = [&] {
    switch (failure.status) {
      case 401: return "AuthenticationError";
      case 403: return "PermissionDeniedError";
      case 404: return "NotFoundError";
      case 429: return "RateLimitError";
      default: return failure.status < 500 ? "BadRequestError" : "InternalServerError";
    }
  };
  return object({{"error", object({{"message", failure.message},
                                   {"type", type()},
                                   {"param", failure.field.empty() ? JsonText() : failure.field},
                                   {"code", failure.status}})}});
}

void write_event(std::string& out, const JsonText& data, std::string_view name) {
  if (!name.empty()) out.append("event: ").append(name).append("\n");
  out.append("data: ").append(data.text()).append("\n\n");
}

std::string random_id(std::string_view prefix) {
  thread_local std::random_device random;
  return sluice::format("{}{:08x}{:08x}{:08x}", prefix, random(), random(), random());
}

int64_t unix_time() { return std::time(nullptr); }

}  // namespace sluice::server
