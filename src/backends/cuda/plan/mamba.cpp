#include "backends/cuda/plan/recurrence.h"

namespace sluice::cuda {
namespace {

void plan(const op::GatedDelta& delta, Mamba kernel, bool decodes, Scheduler& scheduler) {
  const MambaShape& shape = kernel.shape;
  const int64_t rows = decodes ? scheduler.shape().decode_rows : scheduler.shape().prefill_rows;
  const Tally part = decodes ? scheduler.decode_tally() : scheduler.prefill_tally();
  kernel.decodes = decodes;
  scheduler.add("mamba_convolve", kernel,
                Tally(part).reads(delta.qkv).convolves(delta).writes(Role::gdn_activation, rows * shape.channels()));

  Tally tally =
      Tally(part).reads(Role::gdn_activation, rows * shape.channels()).reads(delta.gates).writes(delta.output);
  if (decodes) {
    tally_logged_state(delta, shape.log_floats(), scheduler, tally);
  } else {
    tally.recurs(delta);
  }
  kernel.pass = Mamba::Pass::recur;
  scheduler.add(decodes ? "mamba_decode" : "mamba_scan", kernel, tally);
}

}  // namespace

OpPlanner place_mamba(const op::GatedDelta& delta, Layout& layout) {
  const MambaShape shape{delta.shape.key_heads, delta.shape.value_heads, delta.shape.key_dim, delta.shape.value_dim};
  if (shape.key_dim > kMaxMambaKeyDim || shape.key_dim % 8 != 0 || shape.value_dim % 8 != 0 ||
      delta.shape.conv_width != kMambaConvWidth) {
    lacks("Mamba-2 heads of {} x {} with a convolution of {}", shape.key_dim, shape.value_dim, delta.shape.conv_width);
  }
  DeviceMemory& memory = layout.memory;
  const int history_rows = kMambaConvWidth + layout.capacity.drafts,
            log_entries = gdn_log_entries(layout.capacity.drafts);
  const Mamba placed{
      .shape = shape,
      .qkv = layout.address(delta.qkv),
      .gates = layout.rows_of(delta.gates),
      .output = layout.rows_of(delta.output),
      .conv = memory.floats(delta.conv),
      .conv_bias = memory.floats(delta.conv_bias),
      .decay_rate = memory.floats(delta.decay_rate),
      .dt_bias = memory.floats(delta.dt_bias),
      .skip = memory.floats(delta.skip),
      .history_rows = history_rows,
      .log_entries = log_entries,
      .history = memory.recurrent_state<Bf16>(int64_t{history_rows} * shape.channels()),
      .states = memory.recurrent_state<float>(int64_t{shape.value_heads} * shape.value_dim * shape.key_dim),
      .logs = memory.recurrent_state<float>(int64_t{shape.value_heads} * log_entries * shape.log_floats())};

  return [&delta, placed](Scheduler& scheduler) {
    Mamba kernel = placed;
    kernel.step = scheduler.step();
    kernel.sequences = scheduler.bucket().decodes;
    kernel.convolved = scheduler.scratch<Bf16>(int64_t{scheduler.bucket().rows()} * kernel.shape.channels());
    if (scheduler.bucket().decode_rows > 0) plan(delta, kernel, true, scheduler);
    if (scheduler.bucket().prefill_rows > 0) plan(delta, kernel, false, scheduler);
  };
}

}  // namespace sluice::cuda
