// The ops at which tokens enter and leave a model or a drafter.
#include "backends/cuda/plan/collective.h"
#include "backends/cuda/plan/scheduler.h"
#include "base/error.h"

namespace sluice::cuda {

namespace {

template <typename Kind>
OpPlanner place_rows(const Kind& kind, Embed placed, Layout& layout) {
  placed.width = layout.stride(kind.output);
  placed.residual = kind.residual ? layout.address(*kind.residual) : nullptr;
  placed.output = layout.rows_of(kind.output);
  return [&kind, placed](Scheduler& scheduler) {
    Tally tally = scheduler.tally().runs(scheduler.op());
    Embed kernel = placed;
    kernel.step = scheduler.step();
    kernel.rows = scheduler.bucket().rows();
    kernel.norm = scheduler.staging_of(kind.output, tally);
    scheduler.add(kernel.by == Embed::By::nothing ? "features" : "embed", kernel, tally);
  };
}

}  // namespace

OpPlanner place(const op::Embed& embed, Layout& layout) {
  using By = op::Embed::By;
  layout.step_needs.extras |= embed.by == By::type;
  const bool starts = &embed == std::get_if<op::Embed>(&layout.program.ops.front().kind);
  return place_rows(embed,
                    {.by = embed.by == By::token      ? Embed::By::token
                           : embed.by == By::position ? Embed::By::position
                                                      : Embed::By::type,
                     .table = layout.memory.pack({{&embed.table}}, {.widen = true, .padded = true}),
                     .first_feature = starts ? 0 : -1},
                    layout);
}

OpPlanner place(const op::Features& features, Layout& layout) {
  if (features.first % 4 != 0) lacks("features that start at column {}, only at multiples of 4", features.first);
  return place_rows(features, {.by = Embed::By::nothing, .first_feature = features.first}, layout);
}

OpPlanner place(const op::Pool& pool, Layout& /*layout*/) {
  return [&pool](Scheduler& scheduler) {
    int first = 0;
    for (const Value source : pool.sources) {
      const int width = scheduler.layout().program.info(source).width;
      scheduler.add("pool",
                    Pool{scheduler.step(), scheduler.bucket().rows(), width, first, scheduler.layout().rows_of(source)},
                    scheduler.tally().reads(source));
      first += width;
    }
  };
}

OpPlanner place(const op::Join& join, Layout& layout) {
  const int width = layout.program.info(join.hidden.value).width;
  if (std::max(width, join.table.cols) > kMaxJoinWidth) {
    fail("the GPU kernels draft for models up to {} wide, not {}; pass --speculative-config none", kMaxJoinWidth,
         width);
  }
  if (layout.carried_hidden == nullptr) layout.carried_hidden = layout.memory.recurrent_state<Bf16>(width);
  const auto norm = [&](const op::RmsNorm& norm) { return Join::Norm{layout.memory.floats(norm.scale), norm.eps}; };
  const Join placed{.table = layout.memory.pack({{&join.table}}, {.widen = true}),
                    .hidden = reinterpret_cast<Bf16*>(layout.values[join.hidden.value.id]),
                    .hidden_width = width,
                    .token_norm = norm(join.token_norm),
                    .operand_norm = join.hidden.norm ? norm(*join.hidden.norm) : Join::Norm{},
                    .hidden_norm = norm(join.hidden_norm),
                    .carried = layout.carried_hidden,
                    .output = reinterpret_cast<Bf16*>(layout.values[join.output.id])};
  return [placed](Scheduler& scheduler) {
    Join kernel = placed;
    kernel.step = scheduler.step();
    kernel.rows = scheduler.bucket().rows();
    kernel.upkeep = !scheduler.drafting();
    scheduler.add("join", kernel, scheduler.tally().runs(scheduler.op()));
  };
}

OpPlanner place(const op::Head& head, Layout& layout) {
  const PackedMatrix weights = layout.memory.pack({{&head.weight}}, {});
  return [&head, weights](Scheduler& scheduler) {
    const Layout& layout = scheduler.layout();
    const int64_t readouts = scheduler.bucket().readouts;
    if (readouts == 0) return;
    const int vocab_size = head.split ? head.split->whole_rows : head.weight.rows;
    const int stride = head.split ? round_up(vocab_size, kStripRows) : weights.strips * kStripRows;
    const bool wide = scheduler.is_wide(Role::logits), drafting = scheduler.drafting();
    auto* logits = scheduler.scratch<std::byte>(readouts * stride * size_of(layout.precision[Role::logits]));

    Gemm gemm = scheduler.gemm_reading(head.input);
    if (!drafting || scheduler.bucket().drafts) gemm.gather = scheduler.step().readout_rows;
    gemm.count = &scheduler.step().counts->readouts;
    gemm.segments[0] = {.output = logits, .width = vocab_size, .stride = stride, .wide = wide};
    const std::optional<GatherLogits> gather = redirect_share(head, gemm.segments[0], scheduler);
    scheduler.add(gemm, {{weights}, static_cast<int>(readouts)}, scheduler.tally().runs(scheduler.op()));
    const int64_t logit_count = int64_t{scheduler.shape().readouts} * vocab_size;
    if (gather) scheduler.add("all_gather", *gather, scheduler.tally().writes(Role::logits, logit_count));

    if (head.soft_cap > 0) {
      const RowArray rows{logits, stride, wide};
      scheduler.add("soft_cap",
                    Norm{.count = &scheduler.step().counts->readouts,
                         .rows = static_cast<int>(readouts),
                         .width = vocab_size,
                         .source = rows,
                         .output = rows,
                         .activation = Activation::tanh,
                         .inner_gain = 1 / head.soft_cap,
                         .outer_gain = head.soft_cap},
                    scheduler.tally().reads(Role::logits, logit_count).writes(Role::logits, logit_count));
    }

    Sample sample{.step = scheduler.step(),
                  .readouts = static_cast<int>(readouts),
                  .drafting = drafting,
                  .vocab_size = vocab_size,
                  .frequent = drafting ? layout.program.drafter->frequent : vocab_size,
                  .omitted = drafting ? layout.program.drafter->omitted : 0,
                  .logits = logits,
                  .stride = stride,
                  .wide = wide,
                  .slots = layout.sampling,
                  .biases = layout.biases,
                  .records = layout.token_records,
                  .masks = layout.masks,
                  .cursors = layout.cursors,
                  .summaries = scheduler.scratch<LogitSummary>(readouts * ceil_div(vocab_size, kLogitGroup)),
                  .candidates = scheduler.scratch<float>(readouts * vocab_size)};
    scheduler.add("sample_summarise", sample, scheduler.tally().reads(Role::logits, logit_count));
    sample.pass = Sample::Pass::choose;
    scheduler.add("sample_choose", sample, scheduler.tally());
  };
}

}  // namespace sluice::cuda
