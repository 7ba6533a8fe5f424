#include "base/machine.h"

#include <sched.h>

#include <algorithm>
#include <fstream>
#include <optional>
#include <sstream>
#include <vector>

namespace sluice {
namespace {

namespace fs = std::filesystem;

// What follows `key` on the first line that starts with it.
std::string field(const fs::path& file, std::string_view key) {
  std::ifstream lines(file);
  for (std::string line; std::getline(lines, line);) {
    if (line.starts_with(key)) return line.substr(key.size());
  }
  return {};
}

// Nothing for a missing file, and for "max" and -1, which mean that there is no limit.
std::optional<int64_t> number(const fs::path& file, std::string_view key = "", int index = 0) {
  std::istringstream words(field(file, key));
  int64_t value = 0;
  for (int i = 0; i <= index; ++i) words >> value;
  return words && value >= 0 ? std::optional(value) : std::nullopt;
}

// The folders of this process's cgroups for a controller, with their ancestors.
std::vector<fs::path> cgroups(const fs::path& root, const std::string& controller) {
  std::vector<fs::path> folders;
  std::ifstream lines(root / "proc/self/cgroup");
  for (std::string id, controllers, path;
       std::getline(lines, id, ':') && std::getline(lines, controllers, ':') && std::getline(lines, path);) {
    const bool unified = controllers.empty();
    if (!unified && ("," + controllers + ",").find("," + controller + ",") == std::string::npos) continue;
    folders.push_back(root / "sys/fs/cgroup" / (unified ? "" : controller));
    for (const fs::path& part : fs::path(path).relative_path()) folders.push_back(folders.back() / part);
  }
  return folders;
}

int allowed_cores(const fs::path& root) {
  cpu_set_t mask;
  int64_t cores = sched_getaffinity(0, sizeof mask, &mask) == 0 ? CPU_COUNT(&mask) : CPU_SETSIZE;
  // A quota is rounded down: spinning threads that overdraw it are all stopped until its next period.
  const auto limit = [&](std::optional<int64_t> quota, std::optional<int64_t> period) {
    if (quota && period) cores = std::clamp<int64_t>(*quota / *period, 1, cores);
  };
  for (const fs::path& folder : cgroups(root, "cpu")) {
    limit(number(folder / "cpu.max"), number(folder / "cpu.max", "", 1));
    limit(number(folder / "cpu.cfs_quota_us"), number(folder / "cpu.cfs_period_us"));
  }
  return static_cast<int>(cores);
}

void limit_memory(Machine& machine, const fs::path& folder) {
  struct Names {
    const char *limit, *usage, *inactive_cache, *active_cache;
  };
  for (const Names& names :
       {Names{"memory.max", "memory.current", "inactive_file ", "active_file "},
        Names{"memory.limit_in_bytes", "memory.usage_in_bytes", "total_inactive_file ", "total_active_file "}}) {
    const std::optional<int64_t> limit = number(folder / names.limit);
    if (!limit) continue;
    const int64_t used = number(folder / names.usage).value_or(0) -
                         number(folder / "memory.stat", names.inactive_cache).value_or(0) -
                         number(folder / "memory.stat", names.active_cache).value_or(0);
    machine.total_bytes = std::min(machine.total_bytes, *limit);
    machine.free_bytes = std::min(machine.free_bytes, *limit - std::clamp<int64_t>(used, 0, *limit));
  }
}

}  // namespace

Machine inspect_machine(const fs::path& root) {
  const std::string processor = field(root / "proc/cpuinfo", "model name\t: ");
  Machine machine{.processor = processor.empty() ? "CPU" : processor,
                  .cores = allowed_cores(root),
                  .total_bytes = 1024 * number(root / "proc/meminfo", "MemTotal:").value_or(0),
                  .free_bytes = 1024 * number(root / "proc/meminfo", "MemAvailable:").value_or(0)};
  for (const fs::path& folder : cgroups(root, "memory")) limit_memory(machine, folder);
  return machine;
}

}  // namespace sluice
