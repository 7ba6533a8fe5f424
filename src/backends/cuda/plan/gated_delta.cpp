#include "backends/cuda/plan/scheduler.h"
#include "base/error.h"

namespace sluice::cuda {
namespace {

constexpr int64_t kStateFloats = int64_t{kGdnDim} * kGdnDim;

void plan_decode(const op::GatedDelta& delta, const GdnLayer& layer, Scheduler& scheduler) {
  // Averaged over a period of the log, were every draft accepted.
  const int64_t heads = layer.shape.value_heads, rows = scheduler.shape().decode_rows;
  const int64_t read = scheduler.shape().decodes() * (kStateFloats + kGdnLogFloats * layer.log_entries / 2);
  const int64_t written = rows * (kStateFloats / layer.log_entries + kGdnLogFloats);
  Tally tally = scheduler.decode_tally();
  tally.reads(delta.qkv).reads(delta.z).reads(delta.gates).convolves(delta).writes(delta.output);
  tally.reads(Role::ssm_state, heads * read).writes(Role::ssm_state, heads * written);
  const Gpu& gpu = scheduler.layout().gpu;
  const int sequences = scheduler.bucket().decodes, items = sequences * layer.shape.value_heads;
  const int wave = 2 * gpu.multiprocessors;
  const int streaming_blocks = gpu.hopper && items > wave ? round_up(ceil_div(items, kGdnMostItems), wave) : 0;
  scheduler.add("gdn_decode_packed", GdnDecode{layer, sequences, streaming_blocks}, tally);
}

void plan_prefill(const op::GatedDelta& delta, const GdnLayer& layer, Scheduler& scheduler) {
  const int64_t heads = layer.shape.value_heads, channels = layer.shape.channels();
  const int64_t rows = scheduler.bucket().rows(), chunks = scheduler.step_layout().max_chunks();
  GdnPrefill kernel{layer};
  kernel.wgmma = scheduler.layout().gpu.hopper;
  kernel.shared_bytes = scheduler.layout().gpu.shared_bytes_per_block(1);
  kernel.keys = scheduler.scratch<std::byte>(chunks * layer.shape.key_heads * kGdnChunkKeyBytes);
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

OpPlanner place(const op::GatedDelta& delta, Layout& layout) {
  const op::GatedDelta::Shape& shape = delta.shape;
  if (shape.key_dim != kGdnDim || shape.value_dim != kGdnDim || shape.conv_width != kGdnConvWidth) {
    fail("the GPU kernels take delta net heads of {} and a convolution of {}, not {} x {} and {}; use --device cpu",
         kGdnDim, kGdnConvWidth, shape.key_dim, shape.value_dim, shape.conv_width);
  }
  DeviceMemory& memory = layout.memory;
  const int history_rows = kGdnConvWidth + layout.capacity.drafts,
            log_entries = gdn_log_entries(layout.capacity.drafts);
  const GdnLayer placed{
      .shape = {shape.key_heads, shape.value_heads},
      .qkv = reinterpret_cast<Bf16*>(layout.values[delta.qkv.id]),
      .gates = reinterpret_cast<Bf16*>(layout.values[delta.gates.id]),
      .gates_stride = layout.stride(delta.gates),
      .z = layout.values[delta.z.id],
      .wide = layout.precision[Role::gdn_output] == DType::f32,
      .output = reinterpret_cast<Bf16*>(layout.values[delta.output.id]),
      .conv = memory.floats(delta.conv),
      .decay_rate = memory.floats(delta.decay_rate),
      .dt_bias = memory.floats(delta.dt_bias),
      .norm = memory.floats(delta.norm.scale),
      .eps = delta.norm.eps,
      .history_rows = history_rows,
      .log_entries = log_entries,
      .history = memory.recurrent_state<Bf16>(int64_t{history_rows} * shape.channels()),
      .states = memory.recurrent_state<float>(shape.value_heads * kStateFloats),
      .logs = memory.recurrent_state<float>(int64_t{shape.value_heads} * log_entries * kGdnLogFloats)};

  return [&delta, placed](Scheduler& scheduler) {
    GdnLayer layer = placed;
    layer.step = scheduler.step();
    if (scheduler.bucket().decode_rows > 0) plan_decode(delta, layer, scheduler);
    if (scheduler.bucket().prefill_rows > 0) plan_prefill(delta, layer, scheduler);
  };
}

}  // namespace sluice::cuda
