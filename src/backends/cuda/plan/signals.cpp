// The ops of convolutional networks, each one launch.
#include "backends/cuda/plan/scheduler.h"

namespace sluice::cuda {
namespace {

// A signal's rows must lie back to back.
float* signal_of(Value value, const Layout& layout) {
  const ValueInfo& info = layout.program.info(value);
  const RowArray rows = layout.rows_of(value);
  if (!rows.wide) lacks("bf16 {} in a convolutional network", name_of(info.role));
  if (rows.stride != info.width) lacks("signals of {} elements a row, only multiples of 4", info.width);
  return reinterpret_cast<float*>(rows.data);
}

template <typename Kind, typename Arguments>
OpPlanner place_signals(const char* name, const Kind& kind, size_t channels, Arguments placed, const Layout& layout) {
  placed.signals = {.row_points = static_cast<int>(layout.program.info(kind.input).width / channels),
                    .channels = static_cast<int>(channels),
                    .input = signal_of(kind.input, layout),
                    .output = signal_of(kind.output, layout)};
  return [name, placed](Scheduler& scheduler) {
    Arguments kernel = placed;
    kernel.signals.step = scheduler.step();
    kernel.signals.rows = scheduler.bucket().rows();
    scheduler.add(name, kernel, scheduler.tally().runs(scheduler.op()));
  };
}

}  // namespace

OpPlanner place(const op::Convolution& filter, Layout& layout) {
  const Convolve placed{.columns = filter.columns,
                        .down = filter.down,
                        .across = filter.across,
                        .outputs = filter.outputs(),
                        .weights = layout.memory.floats(filter.weights),
                        .bias = layout.memory.floats(filter.bias),
                        .residual = filter.residual ? signal_of(*filter.residual, layout) : nullptr};
  return place_signals("convolution", filter, filter.channels, placed, layout);
}

OpPlanner place(const op::GroupNorm& norm, Layout& layout) {
  const GroupNorm placed{.groups = norm.groups,
                         .eps = norm.eps,
                         .scale = layout.memory.floats(norm.scale),
                         .bias = layout.memory.floats(norm.bias)};
  return place_signals("group_norm", norm, norm.scale.size(), placed, layout);
}

OpPlanner place(const op::Snake& snake, Layout& layout) {
  const Snake placed{.up = snake.up,
                     .down = snake.down,
                     .frequency = layout.memory.floats(snake.frequency),
                     .gain = layout.memory.floats(snake.gain)};
  return place_signals("snake", snake, snake.gain.size(), placed, layout);
}

}  // namespace sluice::cuda
