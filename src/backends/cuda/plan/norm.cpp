#include <algorithm>

#include "backends/cuda/plan/scheduler.h"

namespace sluice::cuda {

OpPlanner place(const op::Norm& norm, Layout& layout) {
  std::vector<int32_t> edges{0};
  int widest = 0;
  for (const int width : norm.groups) {
    if (width % 4 != 0 || width > kMaxNormGroup)
      lacks("norms of {} columns, only multiples of 4 up to {}", width, kMaxNormGroup);
    edges.push_back(edges.back() + width);
    widest = std::max(widest, width);
  }
  if (norm.first_factor % 4 != 0) lacks("factors that start at column {}, only at multiples of 4", norm.first_factor);

  DeviceMemory& memory = layout.memory;
  Norm placed{.width = layout.program.info(norm.output).width,
              .source = layout.rows_of(norm.source),
              .factor = norm.factor ? layout.rows_of(*norm.factor).from(norm.first_factor) : RowArray{},
              .residual = norm.residual ? layout.rows_of(*norm.residual) : RowArray{},
              .output = layout.rows_of(norm.output),
              .activation = norm.activation,
              .residual_gain = norm.residual_gain,
              .groups = static_cast<int>(norm.groups.size()),
              .edges = memory.copy_of(edges),
              .grouped_width = edges.back(),
              .widest_group = widest,
              .centred = norm.centred,
              .eps = norm.eps,
              .scale = memory.floats(norm.scale),
              .bias = memory.floats(norm.bias)};
  if (const auto& columns = norm.modulation) {
    placed.modulation = {layout.conditions + columns->scale,
                         columns->shift ? layout.conditions + *columns->shift : nullptr,
                         layout.program.condition_width};
  }
  return [&norm, placed](Scheduler& scheduler) {
    Norm kernel = placed;
    kernel.modulation.extras = scheduler.step().extras;
    Tally tally = scheduler.tally().runs(scheduler.op());
    kernel.staging = scheduler.staging_of(norm.output, tally);
    scheduler.add_rowwise("norm", kernel, tally);
  };
}

}  // namespace sluice::cuda
