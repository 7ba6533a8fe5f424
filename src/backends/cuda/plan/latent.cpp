#include "backends/cuda/plan/attention.h"

namespace sluice::cuda {
namespace {

void plan(const op::LatentAttention& attention, Latent kernel, Scheduler& scheduler) {
  const op::LatentAttention::Shape& shape = attention.shape;
  kernel.step = scheduler.step();
  kernel.rows = scheduler.bucket().rows();
  const int64_t vectors = int64_t{kernel.rows} * shape.heads, live = int64_t{scheduler.shape().rows()} * shape.heads;
  kernel.absorbed = scheduler.scratch<Bf16>(vectors * kLatentKeyDim);
  Bf16* attended = scheduler.scratch<Bf16>(vectors * kWideDim);
  kernel.attended = attended;
  const auto add = [&](Latent::Pass pass, const std::string& name, const Tally& tally) {
    kernel.pass = pass;
    scheduler.add(name, kernel, tally);
  };

  add(Latent::Pass::prepare, "latent_prepare", scheduler.tally().reads(attention.latent).extends_cache(attention));
  // The matrix is counted here, though the last launch reads a part of it.
  add(Latent::Pass::absorb, "latent_absorb",
      scheduler.tally()
          .reads(attention.queries)
          .multiplies(attention.expand)
          .writes(Role::attention_activation, live * shape.cached()));
  AttentionWide wide{kernel, kernel.absorbed, /*latent=*/true};
  wide.output = attended;
  plan_wide_attention(wide, scheduler.decode_tally().attends(attention), scheduler.prefill_tally().attends(attention),
                      scheduler);
  add(Latent::Pass::expand, "latent_expand",
      scheduler.tally().reads(Role::linear_input, live * shape.latent_dim).writes(attention.output));
}

}  // namespace

OpPlanner place(const op::LatentAttention& attention, Layout& layout) {
  const op::LatentAttention::Shape& shape = attention.shape;
  if (shape.latent_dim > kWideDim || shape.shared_dim > kLatentKeyDim - kWideDim || shape.shared_dim % 4 != 0 ||
      shape.key_dim % kStripRows != 0 || shape.value_dim % kStripRows != 0) {
    lacks("latent attention with a latent of {}, keys of {} + {} and values of {}", shape.latent_dim, shape.key_dim,
          shape.shared_dim, shape.value_dim);
  }
  DeviceMemory& memory = layout.memory;
  const DType dtype = layout.precision[Role::kv_cache];
  Latent placed{{.shape = {shape.heads, 1, kWideDim},
                 .qkv = layout.address(attention.queries),
                 .output = layout.address(attention.output),
                 .k_norm = memory.floats(attention.norm.scale),
                 .k_eps = attention.norm.eps,
                 .frequencies = memory.floats(attention.frequencies),
                 .frequency_count = static_cast<int>(attention.frequencies.size()),
                 .interleaved = attention.interleaved,
                 .score_scale = attention.score_scale,
                 .cache = memory.per_page(int64_t{kPageTokens} * kLatentKeyDim * size_of(dtype), kPages),
                 .fp8_cache = dtype == DType::fp8,
                 .key_scale = attention.cache_scale,
                 .value_scale = attention.cache_scale,
                 .page_tables = layout.page_tables,
                 .pages_per_slot = layout.pages_per_slot}};
  placed.dims = {shape.key_dim, shape.shared_dim, shape.value_dim, shape.latent_dim};
  placed.latents = layout.address(attention.latent);
  placed.weights = memory.pack({{&attention.expand}}, {.widen = true});
  layout.step_needs.attend(wide_decode_blocks(placed.shape, layout.gpu), 0);
  return [&attention, placed](Scheduler& scheduler) { plan(attention, placed, scheduler); };
}

}  // namespace sluice::cuda
