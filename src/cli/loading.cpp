#include "cli/loading.h"

#include <future>
#include <utility>

#include "backends/cpu/backend.h"
#include "backends/cuda/backend.h"
#include "base/error.h"
#include "base/log.h"
#include "base/machine.h"
#include "cli/offload.h"
#include "diffusion/pipeline.h"
#include "engine/sizing.h"
#include "ranks/replica.h"

namespace sluice::cli {
namespace {

Device choose_device(const ModelFlags& flags) {
  if (flags.device) return *flags.device;
  if (cuda::gpu_present()) return Device::cuda;
  log::info("No NVIDIA GPU was found, so the model runs on the CPU");
  return Device::cpu;
}

PrecisionOverrides precision_overrides(const ModelFlags& flags) {
  PrecisionOverrides overrides = user_precision(flags.precision);
  if (!flags.kv_cache_dtype.empty()) {
    const DType dtype = user_precision("kv_cache=" + flags.kv_cache_dtype).at(Role::kv_cache);
    if (overrides.emplace(Role::kv_cache, dtype).first->second != dtype) {
      fail("--kv-cache-dtype and --precision disagree about the KV cache: leave one out");
    }
  }
  return overrides;
}

std::unique_ptr<Backend> make_gpu_backend(Purpose purpose, const cuda::Options& options = {}) {
  return purpose == Purpose::plan ? cuda::make_planning_backend(options) : cuda::make_backend(options);
}

std::unique_ptr<Backend> make_backend(Device device, int threads, Purpose purpose) {
  return device == Device::cpu ? cpu::make_backend({.threads = threads}) : make_gpu_backend(purpose);
}

// A back end that keeps some of the model's experts in host memory, or null if `prepared` has the right one.
std::unique_ptr<Backend> offloading_backend(const Model& model, const Prepared& prepared, const ModelFlags& flags,
                                            Purpose purpose) {
  const Backend& backend = *prepared.backends.front();
  if (backend.hardware().device != Device::cuda || flags.topology.ranks() > 1) {
    if (flags.offload_bytes > 0) fail("--cpu-offload-gb is for one GPU alone: leave it out");
    return nullptr;
  }
  if (purpose == Purpose::plan && !flags.offload_bytes) return nullptr;  // the plan may be for a larger machine
  const cuda::Options options = plan_offload(model, backend, prepared.precision, flags, purpose != Purpose::plan);
  return options.host_mixtures > 0 ? make_gpu_backend(purpose, options) : nullptr;
}

std::vector<const Backend*> pointers_to(const std::vector<std::unique_ptr<Backend>>& backends) {
  std::vector<const Backend*> pointers;
  pointers.reserve(backends.size());
  for (const auto& backend : backends) pointers.push_back(backend.get());
  return pointers;
}

// Every rank takes the kind of device that rank 0 has chosen.
std::shared_ptr<const ranks::Station> take_station(const ModelFlags& flags, Device device) {
  ranks::World& world = *flags.world;
  world.all().broadcast(&device, sizeof device, 0, nullptr);
  if (device == Device::cuda && world.rank() > 0 && !cuda::gpu_present()) {
    fail("it has no GPU of its own: the {} ranks on its machine need one each", world.neighbours());
  }
  const int threads = flags.threads > 0 ? flags.threads : std::max(inspect_machine().cores / world.core_sharers(), 1);
  return ranks::take_station(world, flags.topology, make_backend(device, threads, Purpose::tokens));
}

std::vector<std::unique_ptr<Backend>> make_backends(const ModelFlags& flags, Device device, Purpose purpose) {
  if (flags.world != nullptr) return ranks::replicas_of(take_station(flags, device));
  if (flags.topology.ranks() > 1 && purpose != Purpose::plan) {
    fail("only `sluice serve`, `chat` and `complete` run several ranks: leave out the parallel sizes");
  }
  std::vector<std::unique_ptr<Backend>> backends;
  backends.push_back(make_backend(device, flags.threads, purpose));
  return backends;
}

std::unique_ptr<chat::TextModel> load_text(const std::filesystem::path& folder, const ModelFlags& flags) {
  chat::TextOptions options = flags.text;
  if (!options.tokenizer.empty()) {
    options.tokenizer = locate_model(options.tokenizer, {.download_dir = flags.hub.download_dir, .weights = false});
  }
  return std::make_unique<chat::TextModel>(folder, options);
}

// Not an error, since some releases add a token that they never use.
void compare_vocabularies(const chat::TextModel& text, const Model& model) {
  if (!text.has_tokenizer() || text.tokenizer().size() <= model.program.vocab_size()) return;
  log::warning("The tokenizer has {} tokens and the model only {}: check that they come from the same release",
               text.tokenizer().size(), model.program.vocab_size());
}

Model record(const std::filesystem::path& folder, LoadFormat format, const ModelFlags& flags) {
  if (diffusion::is_pipeline(folder)) throw MakesVideo();
  if (!flags.transformer.empty() || !flags.text_encoder.empty())
    fail("--transformer and --text-encoder are for video models: leave them out");
  const SpeculationOptions& speculation = flags.engine.speculation;
  DrafterOptions drafter{.mtp = speculation.uses_mtp()};
  if (!speculation.model.empty()) {
    HubOptions hub{.download_dir = flags.hub.download_dir, .weights = format != LoadFormat::dummy};
    if (!speculation.revision.empty()) hub.revision = speculation.revision;
    drafter.dflash = locate_model(speculation.model, hub);
  }
  sluice::Purpose purpose = flags.purpose;
  purpose.context = flags.engine.max_model_len.value_or(0);
  return load_model(folder, format, flags.hf_overrides, drafter, flags.quantization, purpose);
}

}  // namespace

std::filesystem::path locate(const ModelFlags& flags, decltype(HubOptions::check) check) {
  HubOptions hub = flags.hub;
  hub.weights = flags.load_format != LoadFormat::dummy;
  hub.check = std::move(check);
  for (const std::string_view part : diffusion::kParts) {
    const bool replaced = (part == "transformer" && !flags.transformer.empty()) ||
                          (part == "text_encoder" && !flags.text_encoder.empty());
    hub.parts.push_back({std::string(part), !replaced});
  }
  return locate_model(flags.model, hub);
}

std::filesystem::path model_folder(const ModelFlags& flags) {
  return locate(flags, [&](const std::filesystem::path& folder) {
    if (!diffusion::is_pipeline(folder)) record(folder, LoadFormat::dummy, flags);
  });
}

OpenDevice open_device(const ModelFlags& flags) {
  const Device device = choose_device(flags);
  const Precision precision = resolve_precision(device, precision_overrides(flags));
  return {make_backend(device, flags.threads, Purpose::tokens), precision};
}

Prepared prepare(ModelFlags flags, Purpose purpose) {
  if (purpose == Purpose::plan) {
    flags.load_format = LoadFormat::dummy;
    flags.engine.speculation.method = SpeculationOptions::Method::none;
  }
  const Device device = choose_device(flags);
  Prepared prepared{.options = flags.engine};
  prepared.options.precision = precision_overrides(flags);
  prepared.precision = resolve_precision(device, prepared.options.precision);

  auto backends = std::async(std::launch::async, [&] { return make_backends(flags, device, purpose); });
  const auto text_of = [&](const std::filesystem::path& folder) {
    return purpose == Purpose::text ? load_text(folder, flags) : nullptr;
  };
  // A rehearsal on made-up weights meets every failure that the real ones are not to blame for.
  const std::filesystem::path folder = locate(flags, [&](const std::filesystem::path& described) {
    prepared.backends = backends.get();
    const Model rehearsed = record(described, LoadFormat::dummy, flags);
    prepared.text = text_of(described);
    const auto offloading = offloading_backend(rehearsed, prepared, flags, purpose);
    plan_capacity(rehearsed, offloading ? *offloading : *prepared.backends.front(), prepared.precision,
                  prepared.options);
  });
  auto text =
      std::async(std::launch::async, [&] { return prepared.text ? std::move(prepared.text) : text_of(folder); });
  prepared.model = record(folder, flags.load_format, flags);
  if (backends.valid()) prepared.backends = backends.get();
  if (auto offloading = offloading_backend(prepared.model, prepared, flags, purpose))
    prepared.backends.front() = std::move(offloading);
  prepared.text = text.get();
  if (prepared.text) compare_vocabularies(*prepared.text, prepared.model);
  return prepared;
}

// It looks for the model only when told to load, by when rank 0 has downloaded it and found it sound.
void follow(const ModelFlags& flags) {
  Model model;
  ranks::obey(*take_station(flags, Device::cpu), [&]() -> const Program& {
    model = record(locate(flags, {}), flags.load_format, flags);
    return model.program;
  });
}

Loaded::Loaded(const ModelFlags& flags)
    : prepared_(prepare(flags, Purpose::text)),
      engine_(std::move(prepared_.model), pointers_to(prepared_.backends), prepared_.options) {}

}  // namespace sluice::cli
