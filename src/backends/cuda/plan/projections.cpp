// Ops that are one GEMM, and the two ends of a model.
#include <algorithm>

#include "backends/cuda/plan/scheduler.h"
#include "base/error.h"

namespace sluice::cuda {
namespace {

// An output's shards, in runs of one format. Each run is a segment, and must start at a multiple of four.
std::vector<DeviceMemory::Sources> runs_of(const op::Linear::Output& output, bool keep_whole) {
  std::vector<DeviceMemory::Sources> runs;
  int column = 0;
  for (const Matrix& shard : output.shards) {
    const bool differs = !runs.empty() && (packing_of(shard.format) != packing_of(runs.back().back()->format) ||
                                           runs.back().size() == kMaxPackSources);
    if (runs.empty() || (differs && column % 4 == 0 && !keep_whole)) runs.emplace_back();
    runs.back().push_back(&shard);
    column += shard.rows;
  }
  return runs;
}

}  // namespace

OpPlanner place(const op::Embed& embed, Layout& layout) {
  layout.embedding = layout.memory.pack({{&embed.table}}, {.widen = true});
  return [&embed](Scheduler& scheduler) {
    Tally tally = scheduler.tally().runs(scheduler.op());
    const Embed kernel{.step = scheduler.step(),
                       .rows = scheduler.bucket().rows(),
                       .table = scheduler.layout().embedding,
                       .last_sampled = scheduler.layout().last_sampled,
                       .output = scheduler.address(embed.output),
                       .norm = scheduler.staging_of(embed.output, tally)};
    scheduler.add("embed", kernel, tally);
  };
}

OpPlanner place(const op::Linear& linear, Layout& layout) {
  struct Run {
    DeviceMemory::Sources shards;
    Role role;
    GemmSegment segment;
  };
  std::vector<Run> runs;
  for (const op::Linear::Output& output : linear.outputs) {
    const Role role = layout.program.info(output.value).role;
    const int element_bytes = size_of(layout.precision[role]);
    std::byte* target = layout.values[output.value.id];
    for (const DeviceMemory::Sources& shards : runs_of(output, linear.residual.has_value())) {
      int width = 0;
      for (const Matrix* shard : shards) width += shard->rows;
      runs.push_back({shards,
                      role,
                      {.weights = layout.memory.pack({shards}, {}),
                       .output = target,
                       .width = width,
                       .stride = layout.stride(output.value),
                       .wide = element_bytes == 4}});
      target += int64_t{width} * element_bytes;
    }
  }
  if (runs.size() > kMaxGemmSegments) {
    fail("{} is merged from too many formats for the GPU kernels", linear.outputs.front().shards.front().name);
  }

  // One launch, or two if only some of the runs take FP8 inputs.
  return [&linear, runs](Scheduler& scheduler) {
    const Gemm reading = scheduler.gemm_reading(linear.input);
    for (const bool fp8 : {false, true}) {
      Gemm gemm = reading;
      GemmProblem problem{.rows = scheduler.bucket().rows(), .fp8 = fp8};
      Tally tally = scheduler.tally().reads(linear.input.value);
      for (const Run& run : runs) {
        const auto takes_fp8 = [&](const Matrix* shard) {
          return scheduler.multiplies_in_fp8(*shard, run.segment.weights);
        };
        if (std::ranges::all_of(run.shards, takes_fp8) != fp8) continue;
        gemm.segments[problem.segments.size()] = run.segment;
        problem.segments.push_back(run.segment.weights);
        for (const Matrix* shard : run.shards) tally.multiplies(*shard);
        tally.writes(run.role, int64_t{scheduler.shape().rows()} * run.segment.width);
      }
      if (problem.segments.empty()) continue;
      if (linear.residual) {
        gemm.residual = scheduler.address(*linear.residual);
        gemm.output_norm = scheduler.staging_of(linear.outputs.front().value, tally.reads(*linear.residual));
      }
      scheduler.add(gemm, problem, tally);
    }
  };
}

OpPlanner place(const op::SwiGlu& glu, Layout& layout) {
  const PackedMatrix weights = layout.memory.pack({{&glu.gate, &glu.up}}, {.interleave = true});
  return [&glu, weights](Scheduler& scheduler) {
    Gemm gemm = scheduler.gemm_reading(glu.input);
    gemm.swiglu = true;
    gemm.segments[0] = {.output = scheduler.address<std::byte>(glu.output),
                        .width = glu.gate.rows,
                        .stride = scheduler.layout().stride(glu.output)};
    const bool fp8 = scheduler.multiplies_in_fp8(glu.gate, weights) && scheduler.multiplies_in_fp8(glu.up, weights);
    scheduler.add(gemm, {.segments = {weights}, .rows = scheduler.bucket().rows(), .fp8 = fp8},
                  scheduler.tally().runs(scheduler.op()));
  };
}

OpPlanner place(const op::Head& head, Layout& layout) {
  const bool tied = head.weight.name == std::get<op::Embed>(layout.program.ops.front().kind).table.name;
  const PackedMatrix weights = tied ? layout.embedding : layout.memory.pack({{&head.weight}}, {});
  return [&head, weights](Scheduler& scheduler) {
    const Layout& layout = scheduler.layout();
    const int64_t readouts = scheduler.bucket().readouts;
    if (readouts == 0) return;
    const int vocab_size = head.weight.rows, stride = weights.strips * kStripRows;
    const bool wide = scheduler.is_wide(Role::logits);
    auto* logits = scheduler.scratch<std::byte>(readouts * stride * size_of(layout.precision[Role::logits]));

    Gemm gemm = scheduler.gemm_reading(head.input);
    gemm.gather = scheduler.step().readout_rows;
    gemm.count = &scheduler.step().counts->readouts;
    gemm.segments[0] = {.output = logits, .width = vocab_size, .stride = stride, .wide = wide};
    scheduler.add(gemm, {{weights}, static_cast<int>(readouts)}, scheduler.tally().runs(scheduler.op()));

    Sample sample{.step = scheduler.step(),
                  .readouts = static_cast<int>(readouts),
                  .vocab_size = vocab_size,
                  .logits = logits,
                  .stride = stride,
                  .wide = wide,
                  .slots = layout.sampling,
                  .biases = layout.biases,
                  .records = layout.token_records,
                  .last_sampled = layout.last_sampled,
                  .summaries = scheduler.scratch<LogitSummary>(readouts * ceil_div(vocab_size, kLogitGroup)),
                  .candidates = scheduler.scratch<float>(readouts * vocab_size)};
    scheduler.add("sample_summarise", sample,
                  scheduler.tally().reads(Role::logits, int64_t{scheduler.shape().readouts} * vocab_size));
    sample.pass = Sample::Pass::choose;
    scheduler.add("sample_choose", sample, scheduler.tally());
  };
}

}  // namespace sluice::cuda
