#include "backends/cuda/plan/attention.h"

#include <algorithm>

namespace sluice::cuda {
namespace {

int64_t elements_of(const AttentionLayer& layer, int rows) {
  return int64_t{rows} * layer.shape.heads * layer.shape.head_dim;
}

// Points the layer at the key ranges that suit it, and returns how many of those run at once.
int choose_ranges(AttentionLayer& layer, const Scheduler& scheduler) {
  const bool windowed = layer.window > 0 && !scheduler.drafting();
  if (windowed) {
    layer.step.key_ranges = layer.step.window_key_ranges;
    layer.step.range_lists = layer.step.window_range_lists;
  }
  return scheduler.step_layout().parallel_ranges(windowed);
}

int longest_run(const Scheduler& scheduler) {
  return scheduler.bucket().drafts ? 1 + scheduler.layout().capacity.drafts : 1;
}

AttentionPartials take_partials(const AttentionLayer& layer, int ranges, Scheduler& scheduler) {
  const int64_t partials =
      (int64_t{ranges} * kRangeRows + scheduler.step_layout().bucket().decode_rows) * layer.shape.heads;
  return {scheduler.scratch<float>(partials * padded_dim(layer.shape.head_dim)),
          scheduler.scratch<float>(2 * partials)};
}

void plan_merge(const AttentionLayer& layer, int ranges, const AttentionPartials& partials, Scheduler& scheduler) {
  scheduler.add(
      "attention_merge",
      AttentionMerge{layer, scheduler.bucket().decode_rows, ranges / scheduler.bucket().decodes + 1, partials},
      scheduler.decode_tally().writes(Role::linear_input, elements_of(layer, scheduler.shape().decode_rows)));
}

void plan_decode(const op::Attention& attention, AttentionLayer layer, Scheduler& scheduler) {
  const int ranges = choose_ranges(layer, scheduler);
  const AttentionPartials partials = take_partials(layer, ranges, scheduler);
  const Gpu& gpu = scheduler.layout().gpu;
  // Where launches overlap, a GEMM's block keeps just over half of the shared memory.
  const bool overlaps = gpu.hopper && scheduler.bucket().rows() <= kMostOverlappedRows;
  const int shared_bytes = overlaps ? gpu.shared_bytes_per_block(2) - 2048 : gpu.shared_bytes_per_block(1);
  AttentionDecode kernel{layer, ranges, longest_run(scheduler), gpu.hopper, shared_bytes, partials};
  kernel.turn = scheduler.last_turn();
  kernel.next_turn = scheduler.take_turn();
  Tally tally = scheduler.decode_tally();
  tally.reads(attention.qkv).extends_cache(attention).attends(attention);
  constexpr int kFewRanges = 9;  // of a sequence. More are merged sooner by many blocks.
  const bool merges = ranges <= kFewRanges * scheduler.bucket().decodes;
  if (merges) {
    kernel.followers_done = scheduler.layout().followers_done;
    tally.writes(Role::linear_input, elements_of(layer, scheduler.shape().decode_rows));
  }
  scheduler.add("attention_decode", kernel, tally);
  if (!merges) plan_merge(layer, ranges, partials, scheduler);
}

// Of the prefill rows, or of all. Returns the queries.
const Bf16* plan_prepare(const op::Attention& attention, const AttentionLayer& layer, bool all, Scheduler& scheduler) {
  const int rows = scheduler.bucket().rows(), live = all ? scheduler.shape().rows() : scheduler.shape().prefill_rows;
  Bf16* queries = scheduler.scratch<Bf16>(int64_t{rows} * layer.shape.heads * padded_dim(layer.shape.head_dim));
  scheduler.add("attention_prepare", AttentionPrepare{layer, queries, all ? rows : 0},
                (all ? scheduler.tally() : scheduler.prefill_tally())
                    .reads(attention.qkv)
                    .extends_cache(attention)
                    .writes(Role::attention_activation, elements_of(layer, live)));
  return queries;
}

void plan_prefill(const op::Attention& attention, const AttentionLayer& layer, Scheduler& scheduler) {
  const Bf16* queries = plan_prepare(attention, layer, false, scheduler);
  const Gpu& gpu = scheduler.layout().gpu;
  scheduler.add(gpu.hopper ? "attention_prefill_wgmma" : "attention_prefill_mma",
                AttentionPrefill{layer, queries, gpu.hopper, gpu.shared_bytes_per_block(1)},
                scheduler.prefill_tally()
                    .reads(Role::attention_activation, elements_of(layer, scheduler.shape().prefill_rows))
                    .attends(attention)
                    .writes(attention.output));
}

bool wide_takes_wgmma(const AttentionShape& shape, int rows, const Gpu& gpu) {
  return gpu.hopper && rows * (shape.heads / shape.kv_heads) > wide_queries(false);
}

void check_shape(const op::Attention& attention) {
  const int dim = attention.shape.head_dim;
  if (dim > kWideDim || dim % 8 != 0) lacks("attention heads of {}, only multiples of 8 up to {}", dim, kWideDim);
  if (padded_dim(dim) == kWideDim && (attention.shape.gated || !attention.sinks.empty() || !attention.causal))
    lacks("gates, sinks or bidirectional attention for heads of {}", dim);
}

void place_transforms(const op::Attention& attention, AttentionLayer& layer, DeviceMemory& memory) {
  const auto place_norm = [&](const std::optional<op::RmsNorm>& norm, const float*& scale, float& eps) {
    if (norm) scale = memory.floats(norm->scale), eps = norm->eps;
  };
  place_norm(attention.q_norm, layer.q_norm, layer.q_eps);
  place_norm(attention.k_norm, layer.k_norm, layer.k_eps);
  place_norm(attention.v_norm, layer.v_norm, layer.v_eps);
  layer.frequencies = memory.floats(attention.frequencies);
  layer.frequency_count = static_cast<int>(attention.frequencies.size());
  layer.rotary_gain = attention.rotary_gain;
  layer.interleaved = attention.interleaved;
  if (const auto& growth = attention.query_growth)
    layer.growth_slope = growth->slope, layer.growth_period = growth->period;
}

void place_cache(const op::Attention& attention, AttentionLayer& layer, Layout& layout) {
  const DType dtype = layout.precision[Role::kv_cache];
  if (attention.cache_of) {
    layer.cache =
        layout.attention_layers.at(&std::get<op::Attention>(layout.program.ops[*attention.cache_of].kind)).cache;
  } else {
    const int64_t elements = int64_t{2} * kPageTokens * layer.shape.kv_heads * padded_dim(layer.shape.head_dim);
    layer.cache = layout.memory.per_page(elements * size_of(dtype), attention.window_pages ? kWindowPages : kPages);
  }
  layer.pages = attention.window_pages ? layout.capacity.window_pages : layout.capacity.pages;
  layer.fp8_cache = dtype == DType::fp8;
  layer.key_scale = attention.key_cache_scale;
  layer.value_scale = attention.value_cache_scale;
  layer.page_tables = attention.window_pages ? layout.window_page_tables : layout.page_tables;
  layer.pages_per_slot = layout.pages_per_slot;
}

}  // namespace

int wide_decode_blocks(const AttentionShape& shape, const Gpu& gpu) {
  return wide_blocks(shape, 1, wide_queries(wide_takes_wgmma(shape, 1, gpu)));
}

void plan_wide_attention(AttentionWide kernel, const Tally& decoding, const Tally& prefilling, Scheduler& scheduler) {
  const Gpu& gpu = scheduler.layout().gpu;
  kernel.shared_bytes = gpu.shared_bytes_per_block(1);
  if (scheduler.bucket().decode_rows > 0) {
    AttentionWide decode = kernel;
    decode.decodes = true;
    decode.span_rows = std::min(longest_run(scheduler), kRangeRows);
    decode.wgmma = wide_takes_wgmma(decode.shape, decode.span_rows, gpu);
    decode.parallel_ranges = choose_ranges(decode, scheduler);
    decode.partials = take_partials(decode, decode.parallel_ranges, scheduler);
    scheduler.add(decode.wgmma ? "attention_wide_decode_wgmma" : "attention_wide_decode_mma", decode, decoding);
    plan_merge(decode, decode.parallel_ranges, decode.partials, scheduler);
  }
  if (scheduler.bucket().prefill_rows > 0) {
    kernel.span_rows = std::min(query_tile_rows(gpu.hopper), scheduler.bucket().prefill_rows);
    kernel.wgmma = wide_takes_wgmma(kernel.shape, kernel.span_rows, gpu);
    const int64_t elements = elements_of(kernel, scheduler.shape().prefill_rows);
    scheduler.add(kernel.wgmma ? "attention_wide_prefill_wgmma" : "attention_wide_prefill_mma", kernel,
                  Tally(prefilling).reads(Role::attention_activation, elements).writes(Role::linear_input, elements));
  }
}

OpPlanner place(const op::Attention& attention, Layout& layout) {
  check_shape(attention);
  const AttentionShape shape{attention.shape.heads, attention.shape.kv_heads, attention.shape.head_dim,
                             attention.shape.gated};
  const bool wide = padded_dim(shape.head_dim) == kWideDim, drafts = layout.placing_drafter;
  layout.step_needs.attend(wide ? wide_decode_blocks(shape, layout.gpu) : shape.kv_heads * head_groups(shape),
                           drafts ? 0 : attention.window);

  AttentionLayer placed{.shape = shape,
                        .qkv = layout.address(attention.qkv),
                        .output = layout.address(attention.output),
                        .axes = drafts ? nullptr : layout.memory.array(attention.axes),
                        .score_scale = attention.score_scale,
                        .soft_cap = attention.soft_cap,
                        .sinks = layout.memory.floats(attention.sinks),
                        .first_key = attention.first_key,
                        .window = attention.window,
                        .causal = attention.causal,
                        .stores = attention.stores};
  layout.step_needs.extras |= placed.axes != nullptr;
  place_transforms(attention, placed, layout.memory);
  place_cache(attention, placed, layout);
  layout.attention_layers[&attention] = placed;

  return [&attention, placed, wide](Scheduler& scheduler) {
    AttentionLayer layer = placed;
    layer.step = scheduler.step();
    if (wide) {
      return plan_wide_attention({layer, plan_prepare(attention, layer, true, scheduler)},
                                 scheduler.decode_tally().attends(attention),
                                 scheduler.prefill_tally().attends(attention), scheduler);
    }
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
