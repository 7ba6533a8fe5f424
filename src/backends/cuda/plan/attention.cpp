#include <algorithm>

#include "backends/cuda/plan/scheduler.h"
#include "base/error.h"

namespace sluice::cuda {
namespace {

void plan_decode(const op::Attention& attention, const AttentionLayer& layer, Scheduler& scheduler) {
  const int64_t partials = int64_t{scheduler.step_layout().max_partials()} * layer.shape.heads;
  const AttentionPartials results{scheduler.scratch<float>(partials * layer.shape.head_dim),
                                  scheduler.scratch<float>(2 * partials)};
  const Gpu& gpu = scheduler.layout().gpu;
  // Where launches overlap, a GEMM's block keeps just over half of the shared memory.
  const int shared_bytes = gpu.hopper ? gpu.shared_bytes_per_block(2) - 2048 : gpu.shared_bytes_per_block(1);
  scheduler.add("attention_decode",
                AttentionDecode{layer, scheduler.step_layout().parallel_ranges(),
                                scheduler.bucket().drafts ? 1 + scheduler.layout().capacity.drafts : 1,
                                scheduler.layout().capacity.pages, gpu.hopper, shared_bytes, results},
                scheduler.decode_tally().reads(attention.qkv).extends_cache(attention).attends(attention));
  scheduler.add("attention_merge",
                AttentionMerge{layer, scheduler.bucket().decode_rows,
                               scheduler.step_layout().parallel_ranges() / scheduler.bucket().decodes + 1, results},
                scheduler.decode_tally().writes(attention.output));
}

void plan_prefill(const op::Attention& attention, const AttentionLayer& layer, Scheduler& scheduler) {
  if (attention.first_key > 0 || attention.window > 0 || !attention.causal)
    fail("on the GPU only a drafter's attention can have a mask other than the causal one");
  const int64_t width = int64_t{layer.shape.heads} * layer.shape.head_dim,
                elements = scheduler.shape().prefill_rows * width;
  Bf16* queries = scheduler.scratch<Bf16>(scheduler.bucket().rows() * width);
  const Gpu& gpu = scheduler.layout().gpu;
  scheduler.add("attention_prepare", AttentionPrepare{layer, queries},
                scheduler.prefill_tally()
                    .reads(attention.qkv)
                    .extends_cache(attention)
                    .writes(Role::attention_activation, elements));
  scheduler.add(gpu.hopper ? "attention_prefill_wgmma" : "attention_prefill_mma",
                AttentionPrefill{layer, queries, gpu.hopper, gpu.shared_bytes_per_block(1)},
                scheduler.prefill_tally()
                    .reads(Role::attention_activation, elements)
                    .attends(attention)
                    .writes(attention.output));
}

}  // namespace

OpPlanner place(const op::Attention& attention, Layout& layout) {
  const AttentionShape shape{attention.shape.heads, attention.shape.kv_heads, attention.shape.head_dim,
                             attention.shape.gated};
  if (shape.head_dim != 64 && shape.head_dim != 128 && shape.head_dim != 256) {
    fail("the GPU kernels take attention heads of 64, 128 or 256, not {}; use --device cpu", shape.head_dim);
  }
  layout.attention_blocks = std::max(layout.attention_blocks, shape.kv_heads * head_groups(shape));

  DeviceMemory& memory = layout.memory;
  const DType cache_dtype = layout.precision[Role::kv_cache];
  const AttentionLayer& placed = layout.attention_layers[&attention] = {
      .shape = shape,
      .qkv = reinterpret_cast<Bf16*>(layout.values[attention.qkv.id]),
      .output = reinterpret_cast<Bf16*>(layout.values[attention.output.id]),
      .q_norm = attention.q_norm ? memory.floats(attention.q_norm->scale) : nullptr,
      .k_norm = attention.k_norm ? memory.floats(attention.k_norm->scale) : nullptr,
      .q_eps = attention.q_norm ? attention.q_norm->eps : 0,
      .k_eps = attention.k_norm ? attention.k_norm->eps : 0,
      .frequencies = memory.floats(attention.frequencies),
      .frequency_count = static_cast<int>(attention.frequencies.size()),
      .score_scale = attention.score_scale,
      .first_key = attention.first_key,
      .window = attention.window,
      .causal = attention.causal,
      .cache = memory.per_page(int64_t{2} * kPageTokens * shape.kv_heads * shape.head_dim * size_of(cache_dtype)),
      .fp8_cache = cache_dtype == DType::fp8,
      .key_scale = attention.key_cache_scale,
      .value_scale = attention.value_cache_scale,
      .page_tables = layout.page_tables,
      .pages_per_slot = layout.pages_per_slot};

  return [&attention, placed](Scheduler& scheduler) {
    AttentionLayer layer = placed;
    layer.step = scheduler.step();
    if (scheduler.bucket().decode_rows > 0) plan_decode(attention, layer, scheduler);
    if (scheduler.bucket().prefill_rows > 0) plan_prefill(attention, layer, scheduler);
  };
}

OpPlanner place(const op::Store& store, Layout& layout) {
  const auto& attention = std::get<op::Attention>(layout.program.drafter->pass[store.attention].kind);
  return [&store, placed = layout.attention_layers.at(&attention)](Scheduler& scheduler) {
    AttentionStore kernel{placed, scheduler.bucket().rows(), scheduler.address(store.kv)};
    kernel.step = scheduler.step();
    scheduler.add("attention_store", kernel, scheduler.tally().runs(scheduler.op()));
  };
}

}  // namespace sluice::cuda
