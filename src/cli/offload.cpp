#include "cli/offload.h"

#include <algorithm>

#include "backends/cpu/host_experts.h"
#include "base/error.h"
#include "base/log.h"
#include "base/machine.h"
#include "engine/sizing.h"

namespace sluice::cli {
namespace {

// A GPU that must offload keeps this share of its memory for the caches.
constexpr double kCacheShare = 0.2;

// Of each mixture's routed experts.
std::vector<int64_t> expert_bytes(const Program& program) {
  std::vector<int64_t> layers;
  for (const Op& op : program.ops) {
    const auto* moe = std::get_if<op::Moe>(&op.kind);
    if (moe == nullptr) continue;
    int64_t& bytes = layers.emplace_back();
    for (const op::Moe::Expert& expert : moe->experts)
      bytes += expert.gate.bytes() + expert.up.bytes() + expert.down.bytes();
  }
  return layers;
}

int64_t lacking_bytes(const MemoryNeeds& needs, const Hardware& hardware, const EngineOptions& options) {
  const int64_t usable = usable_bytes(hardware, options);
  const int64_t caches = options.kv_cache_memory_bytes.value_or(needs.per_page) + needs.per_slot;
  if (needs.weights + needs.workspace + caches <= usable) return 0;
  return needs.weights + needs.workspace + std::max(caches, static_cast<int64_t>(kCacheShare * usable)) - usable;
}

}  // namespace

cuda::Options plan_offload(const Model& model, const Backend& gpu, const Precision& precision, const ModelFlags& flags,
                           bool will_load) {
  const std::vector<int64_t> layers = expert_bytes(model.program);
  if (layers.empty() && flags.offload_bytes > 0) {
    fail("--cpu-offload-gb moves only routed experts, and this model has none: leave it out");
  }
  if (layers.empty()) return {};
  const Capacity capacity = wanted_capacity(Device::cuda, model.max_positions, flags.engine);
  const bool streams = capacity.rows > cuda::kMostHostRows;
  int64_t wanted = flags.offload_bytes.value_or(0);
  if (!flags.offload_bytes) {
    wanted = lacking_bytes(gpu.memory(model.program, precision, capacity), gpu.hardware(), flags.engine);
    if (wanted > 0 && streams) wanted += std::ranges::max(layers);  // the room that they are copied to
  }
  int count = 0;
  int64_t moved = 0;
  while (moved < wanted && count < std::ssize(layers)) moved += layers[count++];
  if (count == 0) return {};

  const Machine machine = inspect_machine();
  const int64_t on_host = streams ? 2 * moved : moved;
  if (will_load && on_host > machine.free_bytes) {
    fail("{} of experts are to stay in host memory, where they need {} and {} is free: {}", human_bytes(moved),
         human_bytes(on_host), human_bytes(machine.free_bytes),
         moved < machine.free_bytes ? format("--max-num-batched-tokens {} halves that", cuda::kMostHostRows)
                                    : "use several GPUs, or a smaller or quantised checkpoint");
  }
  const cpu::Options cpu{.threads = flags.threads > 0 ? flags.threads : machine.cores};
  log::info("The experts of {} of {} layers, {}, stay in host memory, take {} there and run on {} threads", count,
            layers.size(), human_bytes(moved), human_bytes(on_host), cpu.threads);
  return {.host_mixtures = count, .load_on_host = [cpu](const auto& mixtures, int most_rows) -> cuda::MixOnHost {
            const Precision on_cpu = resolve_precision(Device::cpu, {});
            const auto experts = std::make_shared<cpu::HostExperts>(mixtures, on_cpu, most_rows, cpu);
            return {std::bind_front(&cpu::HostExperts::mix, experts),
                    std::bind_front(&cpu::HostExperts::fetch_ahead, experts)};
          }};
}

}  // namespace sluice::cli
