#include "engine/sizing.h"

#include <algorithm>
#include <limits>
#include <thread>

#include "base/env.h"
#include "base/error.h"
#include "base/log.h"
#include "runtime/traffic.h"

namespace sluice {
namespace {

constexpr Capacity kGpuDefaults{.slots = 256, .rows = 8192, .readouts = 256, .spare_slots = 32, .drafts = 7};
constexpr Capacity kCpuDefaults{.slots = 32, .rows = 512, .readouts = 64, .spare_slots = 8, .drafts = 7};

// An encoder's inputs are short, and a step is to be full of them.
constexpr Capacity kGpuEncoderDefaults{.slots = 1024, .rows = 16384};
constexpr Capacity kCpuEncoderDefaults{.slots = 128, .rows = 1024};

// Pages and window pages are provided in the proportion that suits sequences of this many windows. The fewest window
// pages allow a lone prompt chunks of this many rows.
constexpr int kWindowsOfASequence = 4;
constexpr int kFewestWindowedRows = 1024;

// A CPU shares its memory with everything else on the machine. One whole context may still exceed this.
constexpr int64_t kCpuCacheBytes = int64_t{4} << 30;

// A stream is to wait at most 150 ms for a token, and steps vary. Until some are timed, kernels are taken to reach
// half of the device's peak.
constexpr double kStallSeconds = 0.12;
constexpr double kAssumedEfficiency = 0.5;

// A step that is cheaper than this, or one on a CPU, is taken to cost as much as this many rows of a prompt.
constexpr double kNegligibleSeconds = 0.25e-3;
constexpr int kFewestStepRows = 16;

// Spilling a prefix holds the device up for a few hundredths of the time that it took to compute, and for a state's
// copy. Short ones are left out, so that traffic which never returns pays nothing for the commonest kind.
constexpr int kShortestSpill = 2048;

constexpr int kMostMaskHelpers = 7;

constexpr int64_t kUnlimited = std::numeric_limits<int>::max();

// A model without attention has pages of no size, and one without recurrence has such slots.
int64_t how_many(int64_t bytes, int64_t each) { return each == 0 ? kUnlimited : std::min(bytes / each, kUnlimited); }

void check_model_fits(const MemoryNeeds& needs, const Hardware& hardware, int64_t usable) {
  const int64_t least = needs.weights + needs.workspace + needs.per_slot + needs.per_page;
  if (least <= usable) return;
  const char* remedy = "use a smaller or quantised checkpoint";
  if (least < hardware.free_bytes) {
    remedy = "raise --gpu-memory-utilization";
  } else if (least < hardware.total_bytes) {
    remedy = "stop other programs that use its memory, or use a smaller or quantised checkpoint";
  } else if (needs.weights < usable) {
    remedy = "lower --max-num-batched-tokens or --max-num-seqs, or use a smaller or quantised checkpoint";
  }
  fail("the model needs {} ({} of it weights), but only {} of {}'s {} can be used: {}", human_bytes(least),
       human_bytes(needs.weights), human_bytes(usable), hardware.name, human_bytes(hardware.total_bytes), remedy);
}

double flops_per_row(const Program& program, const Backend& backend, const Precision& precision, int rows,
                     int context) {
  const Plan plan = backend.plan(program, precision, {.prefill_rows = rows, .readouts = 1, .context = context});
  double flops = 0;
  for (const Launch& launch : plan.launches) flops += launch.flops;
  return flops / plan.shape.rows();
}

// How many rows of a long chunk take as long as a step of a few rows adds to them, both at the device's bound.
int rows_of_a_step(const Program& program, const Backend& backend, const Precision& precision) {
  constexpr int kFewRows = 32, kManyRows = 4096;
  const Hardware hardware = backend.hardware();
  if (hardware.bytes_per_second == 0 || hardware.flops_per_second == 0) return kFewestStepRows;
  double bytes = 0;
  for (const Launch& launch : backend.plan(program, precision, {.prefill_rows = kFewRows, .readouts = 1}).launches) {
    bytes += static_cast<double>(launch.bytes());
  }
  const double seconds = bytes / hardware.bytes_per_second;
  if (seconds < kNegligibleSeconds) return kFewestStepRows;
  const double rows = seconds * hardware.flops_per_second / flops_per_row(program, backend, precision, kManyRows, 0);
  return static_cast<int>(std::clamp<double>(rows - kFewRows, kFewestStepRows, kManyRows));
}

int most_drafted(const Program& program, const SpeculationOptions& speculation) {
  return program.drafter && speculation.method != SpeculationOptions::Method::ngram ? program.drafter->most_drafts : 0;
}

void check_drafter(const Program& program, const SpeculationOptions& speculation) {
  const int most = most_drafted(program, speculation);
  if (speculation.method == SpeculationOptions::Method::mtp && most == 0) {
    fail("--speculative-config asks for MTP, but the checkpoint has no MTP head: use ngram, or leave the flag out");
  }
  if (most > 0 && speculation.drafts > most) {
    fail("--speculative-config: num_speculative_tokens may be at most {}, which fills the drafter's block", most);
  }
}

// A model that pools has nothing to draft. An encoder has nothing to cache either, and needs a step for any input.
EngineOptions suited_to(const Model& model, Device device, EngineOptions options) {
  if (model.pooling) options.speculation.method = SpeculationOptions::Method::none;
  if (model.program.causal()) return options;
  const Capacity& defaults = device == Device::cpu ? kCpuEncoderDefaults : kGpuEncoderDefaults;
  const int context = options.max_model_len.value_or(model.max_positions);
  const int rows =
      options.max_num_batched_tokens.value_or(std::max({defaults.rows, context, options.max_num_seqs.value_or(0)}));
  if (rows < context) {
    fail("this model reads an input in one step, so --max-num-batched-tokens must be at least its context of {}",
         context);
  }
  options.enable_prefix_caching = false;
  options.max_num_batched_tokens = rows;
  options.max_num_seqs = options.max_num_seqs.value_or(std::min(defaults.slots, rows));
  return options;
}

// A tower is loaded for the first image. Until then a CPU's memory may serve others, as that of its KV cache does.
void add_tower(MemoryNeeds& needs, const Tower& tower, int tokens, const Backend& backend, const Precision& precision) {
  const auto add = [&](const Program& program, const Capacity& capacity) {
    const MemoryNeeds own = backend.memory(program, precision, capacity);
    needs.weights += own.weights;
    if (backend.hardware().device == Device::cpu) return;
    needs.workspace += own.workspace + capacity.slots * own.per_slot + capacity.pages * own.per_page;
  };
  add(tower.blocks, tower.blocks_capacity(tokens));
  add(tower.merger, tower.merger_capacity(tokens));
}

// States may have a third, and pages the rest.
void add_spill_room(Capacity& capacity, const MemoryNeeds& needs, int64_t bytes) {
  if (needs.per_page == 0 || needs.per_window_page > 0) return;
  const int64_t slots = needs.per_slot == 0 ? 0 : bytes / 3 / needs.per_slot;
  if (needs.per_slot > 0 && slots == 0) return;
  capacity.host_slots = static_cast<int>(std::min(slots, kUnlimited / 2));
  capacity.host_pages = static_cast<int>(std::min((bytes - slots * needs.per_slot) / needs.per_page, kUnlimited / 2));
}

}  // namespace

// As in vLLM, a cache of a given size overrides the utilisation.
int64_t usable_bytes(const Hardware& hardware, const EngineOptions& options) {
  const int64_t available = hardware.free_bytes - hardware.free_bytes / 100;  // allocators round up
  if (options.kv_cache_memory_bytes) return available;
  const double share = options.gpu_memory_utilization * static_cast<double>(hardware.total_bytes);
  return std::min(available, static_cast<int64_t>(share));
}

Capacity wanted_capacity(Device device, int max_positions, const EngineOptions& options) {
  const Capacity& defaults = device == Device::cpu ? kCpuDefaults : kGpuDefaults;
  Capacity wanted;
  wanted.context = options.max_model_len.value_or(max_positions);
  wanted.rows = options.max_num_batched_tokens.value_or(std::max(defaults.rows, options.max_num_seqs.value_or(0)));
  wanted.slots = options.max_num_seqs.value_or(std::min(defaults.slots, wanted.rows));
  wanted.readouts = std::min(std::max(defaults.readouts, wanted.slots), wanted.rows);

  if (std::min({wanted.context, wanted.rows, wanted.slots}) < 1) {
    fail("--max-model-len, --max-num-seqs and --max-num-batched-tokens must be at least 1");
  }
  if (wanted.slots > wanted.rows) {
    fail("--max-num-batched-tokens ({}) must be at least --max-num-seqs ({})", wanted.rows, wanted.slots);
  }
  if (wanted.context > max_positions && env("VLLM_ALLOW_LONG_MAX_MODEL_LEN") != "1") {
    fail(
        "--max-model-len {} exceeds the {} positions that the model was made for: lower it, or set "
        "VLLM_ALLOW_LONG_MAX_MODEL_LEN=1 and expect worse replies",
        wanted.context, max_positions);
  }
  wanted.spare_slots = options.enable_prefix_caching ? defaults.spare_slots : 0;
  wanted.slots += wanted.spare_slots;
  if (options.speculation.method != SpeculationOptions::Method::none) {
    wanted.drafts = options.speculation.drafts.value_or(defaults.drafts);
  }
  return wanted;
}

Capacity fit_capacity(Capacity wanted, MemoryNeeds needs, const Hardware& hardware, const EngineOptions& options,
                      int window) {
  if (!(options.gpu_memory_utilization > 0 && options.gpu_memory_utilization <= 1)) {
    fail("--gpu-memory-utilization must be above 0 and at most 1, not {}", options.gpu_memory_utilization);
  }
  // The window pages of one sequence count as workspace, until the last lines.
  const int span = WindowPages::span(window);
  const int fewest_windows = std::min(ceil_div(wanted.context, kPageTokens), span + kFewestWindowedRows / kPageTokens);
  const int64_t window_bytes = fewest_windows * needs.per_window_page;
  needs.workspace += window_bytes;
  std::optional<int64_t> fixed_bytes = options.kv_cache_memory_bytes;
  if (fixed_bytes) *fixed_bytes -= window_bytes;

  const int64_t usable = usable_bytes(hardware, options);
  check_model_fits(needs, hardware, usable);
  const int64_t spare = usable - needs.weights - needs.workspace;

  // Unless told otherwise, states and pages can each count on a third of what is spare. The last third goes to the
  // pages of one whole context first, then to more states.
  const int64_t all_states = wanted.sequences() * needs.per_slot;
  if (options.max_num_seqs && all_states + needs.per_page > spare) {
    fail("--max-num-seqs {} needs {} of recurrent state, but the weights leave {}: use at most {}", wanted.sequences(),
         human_bytes(all_states), human_bytes(spare), how_many(spare - needs.per_page, needs.per_slot));
  }
  const int64_t fewest_states = options.max_num_seqs ? all_states : needs.per_slot;
  const int64_t states_share = std::clamp(std::min(spare / 3, spare - needs.per_page), fewest_states, all_states);
  const int64_t kv_room = fixed_bytes.value_or(spare - states_share);
  if (kv_room < needs.per_page || kv_room > spare - fewest_states) {
    fail("--kv-cache-memory-bytes must be between {} (one page) and {} ({}, all that is left)",
         window_bytes + needs.per_page, window_bytes + spare - fewest_states,
         human_bytes(window_bytes + spare - fewest_states));
  }

  Capacity capacity = wanted;
  const int64_t longest = how_many(kv_room, needs.per_page) * kPageTokens;
  if (options.max_model_len && wanted.context > longest) {
    fail("--max-model-len {} needs {} of KV cache, but there is room for {}: use at most {}, or raise {}",
         wanted.context, human_bytes(ceil_div(int64_t{wanted.context}, kPageTokens) * needs.per_page),
         human_bytes(kv_room), longest,
         options.kv_cache_memory_bytes ? "--kv-cache-memory-bytes" : "--gpu-memory-utilization");
  }
  capacity.context = static_cast<int>(std::min<int64_t>(wanted.context, longest));

  const int64_t context_pages = ceil_div(int64_t{capacity.context}, kPageTokens);
  const int64_t context_bytes = context_pages * needs.per_page;
  int64_t kv_bytes = fixed_bytes.value_or(std::clamp(spare / 3, context_bytes, kv_room));
  const int64_t sequences = std::min<int64_t>(wanted.sequences(), how_many(spare - kv_bytes, needs.per_slot));
  const int64_t beside_states = spare - sequences * needs.per_slot;
  if (!options.kv_cache_memory_bytes) {
    kv_bytes = beside_states;
    if (hardware.device == Device::cpu) kv_bytes = std::min(kv_bytes, std::max(kCpuCacheBytes, context_bytes));
  }
  // Admission keeps a page in hand for each running sequence. More than a context for each slot would go unused.
  const int64_t most_pages = (sequences + wanted.spare_slots) * (context_pages + 1);
  kv_bytes = std::min(kv_bytes, most_pages * (needs.per_page + needs.per_window_page));

  // Snapshots lie in idle slots, and get spare ones from memory that is left over. --max-num-seqs can leave none idle,
  // so with it they may also have an eighth of the pages beyond one context.
  const bool pages_yield = options.max_num_seqs && !options.kv_cache_memory_bytes;
  const int64_t snapshot_bytes = beside_states - kv_bytes + (pages_yield ? (kv_bytes - context_bytes) / 8 : 0);
  capacity.spare_slots =
      static_cast<int>(std::min<int64_t>(wanted.spare_slots, how_many(snapshot_bytes, needs.per_slot)));
  capacity.slots = static_cast<int>(sequences) + capacity.spare_slots;
  kv_bytes = std::min(kv_bytes, spare - capacity.slots * needs.per_slot);
  if (window > 0) {
    const int64_t pages_for_each = std::clamp<int64_t>(context_pages / span, 1, kWindowsOfASequence);
    const int64_t more = std::min({how_many(kv_bytes, needs.per_window_page + pages_for_each * needs.per_page),
                                   how_many(kv_bytes - context_bytes, needs.per_window_page), most_pages});
    capacity.window_pages = fewest_windows + static_cast<int>(more);
    kv_bytes -= more * needs.per_window_page;
  }
  capacity.pages = static_cast<int>(std::min(how_many(kv_bytes, needs.per_page), most_pages));
  if (options.enable_prefix_caching && hardware.host_bytes > 0) {
    add_spill_room(capacity, needs, options.spill_bytes.value_or(hardware.host_bytes / 10));
  }
  return capacity;
}

std::optional<image::Bounds> image_bounds(const Model& model, const EngineOptions& options) {
  if (!model.tower) return std::nullopt;
  return image::Bounds{model.tower->token_side(), model.tower->min_pixels, model.tower->max_pixels}.overridden(
      options.mm_processor_kwargs, "--mm-processor-kwargs");
}

Capacity plan_capacity(const Model& model, const Backend& backend, const Precision& precision,
                       const EngineOptions& given) {
  check_drafter(model.program, given.speculation);
  const Hardware hardware = backend.hardware();
  const EngineOptions options = suited_to(model, hardware.device, given);
  const Capacity wanted = wanted_capacity(hardware.device, model.max_positions, options);
  MemoryNeeds needs = backend.memory(model.program, precision, wanted);
  if (const auto bounds = image_bounds(model, options); bounds && model.tower) {
    add_tower(needs, *model.tower, std::min(bounds->most_tokens(), wanted.context), backend, precision);
  }
  const Capacity capacity = fit_capacity(wanted, needs, hardware, options, model.program.window());
  log::info("Memory on {}: weights {}, workspace {}, KV cache {} for {} tokens, state {} for {} sequences, context {}",
            hardware.name, human_bytes(needs.weights), human_bytes(needs.workspace),
            human_bytes(capacity.pages * needs.per_page + capacity.window_pages * needs.per_window_page),
            int64_t{capacity.pages} * kPageTokens, human_bytes(capacity.slots * needs.per_slot), capacity.sequences(),
            capacity.context);
  if (const int window = model.program.window(); window > 0) {
    log::info("The layers with a window of {} tokens have {} of the KV cache, for {} tokens in all", window,
              human_bytes(capacity.window_pages * needs.per_window_page), int64_t{capacity.window_pages} * kPageTokens);
  }
  if (capacity.context < wanted.context) {
    log::warning("The model's context of {} tokens does not fit in memory: serving {}, the longest that does",
                 wanted.context, capacity.context);
  }
  return capacity;
}

std::optional<StallLimit> plan_stall_limit(const Program& program, const Backend& backend, const Precision& precision,
                                           const Capacity& capacity) {
  const double speed = backend.hardware().flops_per_second;
  if (speed == 0 || !program.causal()) return std::nullopt;
  const int rows = std::clamp(capacity.rows, 2, 1024);
  const double at_start = flops_per_row(program, backend, precision, rows, 0);
  const double at_end = flops_per_row(program, backend, precision, rows, capacity.context);
  const auto count = [](double value) { return static_cast<int>(std::clamp<double>(value, 1, kUnlimited)); };
  return StallLimit{.rows = count(kStallSeconds * kAssumedEfficiency * speed / std::max(at_start, 1.0)),
                    .attention_span = count(capacity.context * at_start / std::max(at_end - at_start, 1.0)),
                    .seconds = kStallSeconds};
}

SchedulingOptions plan_scheduling(const Program& program, const Backend& backend, const Precision& precision,
                                  const Capacity& capacity, const EngineOptions& options) {
  SchedulingOptions scheduling{.stall_limit = plan_stall_limit(program, backend, precision, capacity),
                               .speculation = options.speculation,
                               .most_drafted = most_drafted(program, options.speculation),
                               .vocab_size = program.vocab_size(),
                               .window = program.window(),
                               .pooled_width = program.pooled_width(),
                               .causal = program.causal()};
  if (backend.hardware().device != Device::cpu) {  // whose own threads have every core
    scheduling.mask_helpers = std::min(kMostMaskHelpers, static_cast<int>(std::thread::hardware_concurrency()) / 2);
  }
  if (!options.enable_prefix_caching || !program.causal()) return scheduling;
  const MemoryNeeds stored = stored_bytes(program, precision);
  PrefixCosts costs{.page_bytes = stored.per_page > 0 ? stored.per_page : stored.per_window_page,
                    .state_bytes = stored.per_slot,
                    .shortest_spill = kShortestSpill};
  if (costs.recurrent()) costs.step_rows = rows_of_a_step(program, backend, precision);
  if (scheduling.stall_limit) costs.attention_span = scheduling.stall_limit->attention_span;
  scheduling.prefix_caching = costs;
  return scheduling;
}

}  // namespace sluice
