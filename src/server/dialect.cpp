#include "server/dialect.h"

#include <ctime>
#include <random>

#include "base/format.h"

namespace sluice::server {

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
