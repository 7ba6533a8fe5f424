#include <algorithm>

#include "backends/cuda/plan/recurrence.h"

namespace sluice::cuda {
namespace {

constexpr int64_t kStateFloats = int64_t{kGdnDim} * kGdnDim;

void plan_decode(const op::GatedDelta& delta, const GdnLayer& layer, Scheduler& scheduler) {
  const bool per_channel = layer.channel_gates != nullptr;
  Tally tally = scheduler.decode_tally();
  tally.reads(delta.qkv).reads(delta.z).reads(delta.gates).convolves(delta).writes(delta.output);
  if (per_channel) tally.reads(delta.decays);
  tally_logged_state(delta, gdn_log_floats(per_channel), scheduler, tally);
  const Gpu& gpu = scheduler.layout().gpu;
  const int sequences = scheduler.bucket().decodes, items = sequences * layer.shape.value_heads;
  const int wave = 2 * gpu.multiprocessors;
  const bool overlaps = scheduler.bucket().rows() <= kMostOverlappedRows;
  const bool streams = gpu.hopper && !per_channel && !overlaps && items > wave;
  GdnDecode kernel{layer, sequences, streams ? wave : 0, scheduler.take_counters()};
  // One sequence's states are too few to hold the projection up, and later waves would only lose time by asking.
  if (overlaps && sequences > 1 && items <= wave) kernel.turn = scheduler.last_turn();
  scheduler.add("gdn_decode_packed", kernel, tally);
}

// Whether all that reads it is one projection's product.
bool has_one_reader(const Program& program, Value value) {
  std::vector<const Op*> readers = all_ops(program);
  std::erase_if(readers, [&](const Op* op) { return std::ranges::count(inputs_of(*op), value) == 0; });
  const auto* linear = readers.size() == 1 ? std::get_if<op::Linear>(&readers.front()->kind) : nullptr;
  return linear != nullptr && linear->residual != value && !program.info(value).kept;
}

void plan_prefill(const op::GatedDelta& delta, const GdnLayer& layer, bool one_reader, Scheduler& scheduler) {
  const int64_t heads = layer.shape.value_heads, channels = layer.shape.channels();
  const int64_t rows = scheduler.bucket().rows(), chunks = scheduler.step_layout().max_chunks();
  GdnPrefill kernel{layer};
  kernel.has_other_readers = !one_reader;
  kernel.wgmma = scheduler.layout().gpu.hopper;
  kernel.shared_bytes = scheduler.layout().gpu.shared_bytes_per_block(1);
  kernel.keys = scheduler.scratch<std::byte>(chunks * layer.shape.key_heads *
                                             gdn_chunk_key_bytes(layer.channel_gates != nullptr));
  kernel.mixers = scheduler.scratch<std::byte>(chunks * heads * kGdnChunkMixerBytes);
  kernel.recurrence = scheduler.scratch<std::byte>(rows * heads * kGdnDim * (layer.wide ? 4 : 2));
  const auto add = [&](GdnPrefill::Pass pass, const std::string& name, const Tally& tally) {
    kernel.pass = pass;
    scheduler.add(name, kernel, tally);
  };

  const int64_t live = scheduler.shape().prefill_rows;
  const int64_t outputs = live * heads * kGdnDim, keys = live * channels - outputs,
                mixers = live * heads * 2 * kChunkRows;
  const auto tally = [&] { return scheduler.prefill_tally(); };
  using enum GdnPrefill::Pass;
  add(solve, "gdn_solve",
      tally()
          .reads(delta.gates)
          .reads(Role::gdn_input, keys)
          .convolves(delta)
          .writes(Role::gdn_activation, keys + mixers));
  add(scan, kernel.wgmma ? "gdn_prefill_wgmma" : "gdn_prefill_mma",
      tally()
          .reads(Role::gdn_input, outputs)
          .reads(Role::gdn_activation, keys + mixers)
          .recurs(delta)
          .writes(Role::gdn_output, outputs));
  add(normalise, "gdn_gated_norm", tally().reads(Role::gdn_output, outputs).reads(delta.z).writes(delta.output));
}

}  // namespace

void tally_logged_state(const op::GatedDelta& delta, int log_floats, const Scheduler& scheduler, Tally& tally) {
  const int64_t heads = delta.shape.value_heads, state = int64_t{delta.shape.key_dim} * delta.shape.value_dim;
  const int entries = gdn_log_entries(scheduler.layout().capacity.drafts);
  tally.reads(Role::ssm_state, heads * scheduler.shape().decodes() * (state + log_floats * entries / 2));
  tally.writes(Role::ssm_state, heads * scheduler.shape().decode_rows * (state / entries + log_floats));
}

OpPlanner place(const op::GatedDelta& delta, Layout& layout) {
  if (delta.rule == op::GatedDelta::Rule::mamba2) return place_mamba(delta, layout);
  const bool kda = delta.rule == op::GatedDelta::Rule::kda;
  const op::GatedDelta::Shape& shape = delta.shape;
  if (shape.key_dim != kGdnDim || shape.value_dim != kGdnDim || shape.conv_width != kGdnConvWidth) {
    lacks("delta net heads of {} x {} with a convolution of {}, only of {} with {}", shape.key_dim, shape.value_dim,
          shape.conv_width, kGdnDim, kGdnConvWidth);
  }
  if (shape.value_heads * kGdnDim > kMostRoundedColumns) lacks("delta nets of {} heads", shape.value_heads);
  if (kda && shape.key_heads != shape.value_heads) lacks("KDA whose {} heads share keys", shape.value_heads);
  DeviceMemory& memory = layout.memory;
  const int history_rows = kGdnConvWidth + layout.capacity.drafts,
            log_entries = gdn_log_entries(layout.capacity.drafts);
  const GdnLayer placed{
      .shape = {shape.key_heads, shape.value_heads},
      .heads = Divisor(shape.value_heads),
      .heads_per_key = Divisor(shape.value_heads / shape.key_heads),
      .qkv = layout.address(delta.qkv),
      .gates = layout.address(delta.gates),
      .gates_stride = layout.stride(delta.gates),
      .channel_gates = kda ? layout.address(delta.decays) : nullptr,
      .z = layout.values[delta.z.id],
      .wide = layout.precision[Role::gdn_output] == DType::f32,
      .output = layout.address(delta.output),
      .conv = memory.floats(delta.conv),
      .decay_rate = memory.floats(delta.decay_rate),
      .dt_bias = memory.floats(delta.dt_bias),
      .norm = memory.floats(delta.norm.scale),
      .eps = delta.norm.eps,
      .history_rows = Divisor(history_rows),
      .log_entries = log_entries,
      .history = memory.recurrent_state<Bf16>(int64_t{history_rows} * shape.channels()),
      .states = memory.recurrent_state<float>(shape.value_heads * kStateFloats),
      .logs = memory.recurrent_state<float>(int64_t{shape.value_heads} * log_entries * gdn_log_floats(kda))};

  return [&delta, placed, one_reader = has_one_reader(layout.program, delta.output)](Scheduler& scheduler) {
    GdnLayer layer = placed;
    layer.step = scheduler.step();
    if (scheduler.bucket().decode_rows > 0) plan_decode(delta, layer, scheduler);
    if (scheduler.bucket().prefill_rows > 0) plan_prefill(delta, layer, one_reader, scheduler);
  };
}

}  // namespace sluice::cuda
