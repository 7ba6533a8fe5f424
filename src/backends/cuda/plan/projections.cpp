// Ops that are one GEMM.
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
    const bool differs = !runs.empty() && (packing_of(shard) != packing_of(*runs.back().back()) ||
                                           shard.input_order != runs.back().back()->input_order ||
                                           runs.back().size() == kMaxPackSources);
    if (runs.empty() || (differs && column % 4 == 0 && !keep_whole)) runs.emplace_back();
    runs.back().push_back(&shard);
    column += shard.rows;
  }
  return runs;
}

// A launch's projections share their input, so all are packed in the first one's act-order, if it has one.
class InputOrder {
 public:
  InputOrder(const Matrix& first, DeviceMemory& memory)
      : order_(first.input_order), on_device_(order_ ? memory.integers(*order_) : nullptr) {}

  DeviceMemory::PackOptions packing(bool interleave = false) const {
    return {.interleave = interleave, .input_order = order_};
  }

  Gemm gemm_reading(const op::Operand& operand, Scheduler& scheduler) const {
    Gemm gemm = scheduler.gemm_reading(operand);
    if (!order_) return gemm;
    const int rows = scheduler.bucket().rows(), width = static_cast<int>(order_->size());
    const ReorderInputs job{gemm.input, rows, width, on_device_, scheduler.scratch<Bf16>(int64_t{rows} * width)};
    scheduler.add(
        "reorder_inputs", job,
        scheduler.tally().reads(operand.value).writes(Role::linear_input, int64_t{scheduler.shape().rows()} * width));
    gemm.input = job.output;
    return gemm;
  }

 private:
  DeviceMemory::InputOrder order_;
  const int32_t* on_device_;
};

}  // namespace

OpPlanner place(const op::Linear& linear, Layout& layout) {
  struct Run {
    DeviceMemory::Sources shards;
    Role role;
    GemmSegment segment;
  };
  const InputOrder order(linear.outputs.front().shards.front(), layout.memory);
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
                      {.weights = layout.memory.pack({shards}, order.packing()),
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
  return [&linear, order, runs](Scheduler& scheduler) {
    const Gemm reading = order.gemm_reading(linear.input, scheduler);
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
  const InputOrder order(glu.gate, layout.memory);
  const PackedMatrix weights = layout.memory.pack({{&glu.gate, &glu.up}}, order.packing(/*interleave=*/true));
  return [&glu, order, weights](Scheduler& scheduler) {
    Gemm gemm = order.gemm_reading(glu.input, scheduler);
    gemm.swiglu = true;
    gemm.segments[0] = {.output = scheduler.address<std::byte>(glu.output),
                        .width = glu.gate.rows,
                        .stride = scheduler.layout().stride(glu.output)};
    const bool fp8 = scheduler.multiplies_in_fp8(glu.gate, weights) && scheduler.multiplies_in_fp8(glu.up, weights);
    scheduler.add(gemm, {.segments = {weights}, .rows = scheduler.bucket().rows(), .fp8 = fp8},
                  scheduler.tally().runs(scheduler.op()));
  };
}

}  // namespace sluice::cuda
