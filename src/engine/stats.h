#pragma once

#include <array>
#include <cstdint>
#include <vector>

namespace sluice {

struct EngineStats {
  int running = 0;
  int waiting = 0;
  int used_pages = 0;            // by running requests
  int cached_pages = 0;          // besides those
  int claimed_window_pages = 0;  // that running requests can count on
  int held_window_pages = 0;     // by them or the prefix cache
  int snapshots = 0;
  int64_t cache_queries = 0;  // prompt tokens of the requests that have started
  int64_t cache_hits = 0;     // those of them that were not computed
  int64_t prompt_tokens = 0;  // of the requests whose prompt has been read
  int64_t generated_tokens = 0;
  int64_t preemptions = 0;
  int64_t encoded_images = 0;  // by the vision tower
  int64_t spilled_bytes = 0;   // that the prefix cache holds in host memory

  int64_t verifications = 0;  // times that a sequence has brought drafts to a step
  int64_t draft_tokens = 0;
  int64_t accepted_tokens = 0;
  std::vector<int64_t> accepted_by_position;  // of a draft within its step; as many as a step may have

  int64_t steps = 0;
  int64_t step_rows = 0;
  std::array<int64_t, 16> steps_by_rows{};  // entry i counts the steps of up to 2^i rows that no earlier entry does
  double busy_seconds = 0;                  // for which the device has had a step to run

  EngineStats& operator+=(const EngineStats& other);
};

}  // namespace sluice
