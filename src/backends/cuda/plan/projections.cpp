// Ops that are one GEMM, and perhaps an element-wise launch behind it.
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

// Gives the GEMM a copy of its input that ends with a whole tile.
void pad_input(Gemm& gemm, Value value, Scheduler& scheduler) {
  const int width = scheduler.layout().program.info(value).width, padded = round_up(width, kTileCols);
  if (padded == width) return;
  Bf16* copy = scheduler.scratch<Bf16>(int64_t{scheduler.bucket().rows()} * padded);
  const auto rows = [](const Bf16* start, int stride) {
    return RowArray{reinterpret_cast<std::byte*>(const_cast<Bf16*>(start)), stride};
  };
  scheduler.add_rowwise(
      "pad_inputs",
      {.width = width, .padding = padded - width, .source = rows(gemm.input, width), .output = rows(copy, padded)},
      scheduler.tally().reads(value).writes(value));
  gemm.input = copy;
}

// A launch's projections share their input, so all are packed in the first one's act-order, if it has one.
class InputOrder {
 public:
  InputOrder(const Matrix& first, DeviceMemory& memory)
      : order_(first.input_order), on_device_(order_ ? memory.array(*order_) : nullptr) {}

  DeviceMemory::PackOptions packing(bool interleave = false) const {
    return {.interleave = interleave, .input_order = order_, .padded = true};
  }

  Gemm gemm_reading(const op::Operand& operand, Scheduler& scheduler) const {
    Gemm gemm = scheduler.gemm_reading(operand);
    pad_input(gemm, operand.value, scheduler);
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

// The GEMM's own gate is SiLU, so for any other it makes gate and up side by side.
OpPlanner place_apart(const op::SwiGlu& glu, Layout& layout) {
  const InputOrder order(glu.gate, layout.memory);
  const std::vector weights{layout.memory.pack({{&glu.gate}}, order.packing()),
                            layout.memory.pack({{&glu.up}}, order.packing())};
  return [&glu, order, weights](Scheduler& scheduler) {
    const int rows = scheduler.bucket().rows(), width = glu.gate.rows, stride = scheduler.layout().stride(glu.output);
    const int64_t elements = int64_t{2} * scheduler.shape().rows() * width;
    const RowArray gate{scheduler.scratch<std::byte>(int64_t{2} * rows * stride * sizeof(Bf16)), 2 * stride},
        up = gate.from(stride);
    Gemm gemm = order.gemm_reading(glu.input, scheduler);
    gemm.segments[0] = {.output = gate.data, .width = width, .stride = gate.stride};
    gemm.segments[1] = {.output = up.data, .width = width, .stride = up.stride};
    const bool fp8 =
        scheduler.multiplies_in_fp8(glu.gate, weights[0]) && scheduler.multiplies_in_fp8(glu.up, weights[1]);
    scheduler.add(gemm, {.segments = weights, .rows = rows, .fp8 = fp8},
                  scheduler.tally()
                      .reads(glu.input.value)
                      .multiplies(glu.gate)
                      .multiplies(glu.up)
                      .writes(Role::activation, elements));
    scheduler.add_rowwise("gate",
                          {.width = width,
                           .source = gate,
                           .factor = up,
                           .output = scheduler.layout().rows_of(glu.output),
                           .activation = glu.activation},
                          scheduler.tally().reads(Role::activation, elements).writes(glu.output));
  };
}

}  // namespace

OpPlanner place(const op::Linear& linear, Layout& layout) {
  struct Run {
    DeviceMemory::Sources shards;
    Role role;
    GemmSegment segment;
  };
  const InputOrder order(linear.outputs.front().shards.front(), layout.memory);
  std::vector<Run> runs;
  std::vector<std::pair<Value, Norm>> finishes;
  for (const op::Linear::Output& output : linear.outputs) {
    if (!output.bias.empty() || output.activation != Activation::none) {
      finishes.emplace_back(output.value, Norm{.width = layout.program.info(output.value).width,
                                               .source = layout.rows_of(output.value),
                                               .output = layout.rows_of(output.value),
                                               .source_bias = layout.memory.floats(output.bias),
                                               .activation = output.activation});
    }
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
  return [&linear, order, runs, finishes](Scheduler& scheduler) {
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
        tally.reads(*linear.residual);
        if (finishes.empty()) gemm.output_norm = scheduler.staging_of(linear.outputs.front().value, tally);
      }
      scheduler.add(gemm, problem, tally);
    }
    for (auto [value, kernel] : finishes) {
      Tally tally = scheduler.tally().reads(value).writes(value);
      kernel.staging = scheduler.staging_of(value, tally);
      scheduler.add_rowwise("bias_activation", kernel, tally);
    }
  };
}

OpPlanner place(const op::SwiGlu& glu, Layout& layout) {
  if (glu.activation != Activation::silu) return place_apart(glu, layout);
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
