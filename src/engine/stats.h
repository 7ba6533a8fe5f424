#pragma once

#include <cstdint>

namespace sluice {

struct EngineStats {
  int running = 0;
  int waiting = 0;
  int used_pages = 0;    // by running requests
  int cached_pages = 0;  // besides those
  int snapshots = 0;
  int64_t cache_queries = 0;  // prompt tokens of the requests that have started
  int64_t cache_hits = 0;     // those of them that were not computed
  int64_t prompt_tokens = 0;  // of the requests whose prompt has been read
  int64_t generated_tokens = 0;
  int64_t preemptions = 0;
};

}  // namespace sluice
