#pragma once

#include <cstdint>

namespace sluice {

struct EngineStats {
  int running = 0;
  int waiting = 0;
  int used_pages = 0;
  int64_t prompt_tokens = 0;  // of the requests whose prompt has been read
  int64_t generated_tokens = 0;
  int64_t preemptions = 0;
};

}  // namespace sluice
