#pragma once

#include <cstdint>
#include <optional>
#include <string>

#include "engine/announcer.h"
#include "engine/speculation.h"
#include "tensor/precision.h"

namespace sluice {

// Named after vLLM's flags. What is left unset is sized from the device.
struct EngineOptions {
  std::optional<int> max_model_len;
  std::optional<int> max_num_seqs;
  std::optional<int> max_num_batched_tokens;
  std::optional<int64_t> kv_cache_memory_bytes;
  double gpu_memory_utilization = 0.9;
  PrecisionOverrides precision;
  bool enable_prefix_caching = true;
  std::optional<int64_t> spill_bytes;  // of host memory, that the prefix cache of a GPU may grow into
  SpeculationOptions speculation;
  std::string mm_processor_kwargs;  // a JSON object, or empty
  CacheListener on_cache_event;
};

}  // namespace sluice
