#include <algorithm>

#include "backends/cpu/ops/lookup.h"
#include "backends/cpu/planner.h"

// The ops that work on each row by itself, without a product.
namespace sluice::cpu {
namespace {

// Plans body(frame, row, y, scratch), which writes a row of the output, and then adds `gain` times the residual.
template <typename RowOp, typename Body>
void plan_rows(Planner& planner, std::string_view kernel, const RowOp& op, float gain, Body body) {
  const int width = planner.program.info(op.output).width;
  planner.add_whole(kernel, [=, &op](Frame& frame) {
    frame.team.for_each_row(frame.row_count(), width, [&](int64_t row, std::byte* scratch) {
      float* y = frame[op.output] + row * width;
      body(frame, row, std::span(y, width), scratch);
      if (op.residual) frame.kernels.add_scaled(frame[op.residual] + row * width, gain, width, y);
    });
  });
}

}  // namespace

void plan_op(Planner& planner, const Op& op, const op::Embed& embed) {
  using By = op::Embed::By;
  const Lookup look_up(planner, embed.table);
  const bool first = &op == planner.program.ops.data();
  plan_rows(planner, "embed", embed, 1,
            [=, &embed](Frame& frame, int64_t index, std::span<float> y, std::byte* scratch) {
              const Batch::Row& row = frame.rows[index];
              if (first && row.features != nullptr) {
                std::copy_n(row.features, y.size(), y.data());
              } else {
                const int key = embed.by == By::token ? row.token : embed.by == By::position ? row.position : row.type;
                look_up(frame.kernels, key, scratch, y.data());
              }
            });
}

void plan_op(Planner& planner, const Op& /*op*/, const op::Features& features) {
  plan_rows(planner, "features", features, 1,
            [&features](Frame& frame, int64_t row, std::span<float> y, std::byte* /*scratch*/) {
              if (const float* given = frame.rows[row].features) {
                std::copy_n(given + features.first, y.size(), y.data());
              } else {
                std::ranges::fill(y, 0.0F);
              }
            });
}

void plan_op(Planner& planner, const Op& /*op*/, const op::Norm& norm) {
  const int64_t factor_width = norm.factor ? planner.program.info(*norm.factor).width : 0;
  const auto body = [factor_width, &norm](Frame& frame, int64_t row, std::span<float> y, std::byte* /*scratch*/) {
    const int width = static_cast<int>(y.size());
    const float* x = frame[norm.source] + row * width;
    const bool gate_only = norm.modulation && norm.groups.empty();
    if (norm.activation != Activation::none || norm.factor || (std::ssize(norm.scale) < width && !gate_only)) {
      const float* factors = norm.factor ? frame[norm.factor] + row * factor_width + norm.first_factor : nullptr;
      frame.kernels.activate({norm.activation, std::exchange(x, y.data()), factors, y.data(), width});
    }
    int first = 0;
    for (const int count : norm.groups) {
      frame.kernels.standardise(
          x + first, {count, norm.eps, &norm.scale[first], data_or_none(norm.bias, first), norm.centred}, &y[first]);
      first += count;
    }
    if (!norm.modulation) return;
    const float* conditions = frame.rows[row].conditions;
    frame.kernels.activate(
        {Activation::none, gate_only ? x : y.data(), conditions + norm.modulation->scale, y.data(), width});
    if (norm.modulation->shift) frame.kernels.add_scaled(conditions + *norm.modulation->shift, 1, width, y.data());
  };
  plan_rows(planner, "norm", norm, norm.residual_gain, body);
}

void plan_op(Planner& planner, const Op& /*op*/, const op::Pool& pool) {
  const Program& program = planner.program;
  const int64_t pooled_width = program.pooled_width();
  planner.add_whole("pool", [pooled_width, &program, &pool](Frame& frame) {
    const std::span<const Batch::Pool> pools = frame.batch->pools;
    frame.team.run(static_cast<int>(pools.size()), [&](int index, std::byte* /*scratch*/) {
      float* y = frame.vectors->data();
      for (const Batch::Pool& earlier : pools.first(index)) y += (earlier.each ? earlier.rows : 1) * pooled_width;
      const auto [first_row, rows, each] = pools[index];
      for (const Value source : pool.sources) {
        const int width = program.info(source).width;
        for (int64_t row = 0; row < rows; ++row) {
          frame.kernels.add_scaled(frame[source] + (first_row + row) * width, each ? 1 : 1 / static_cast<float>(rows),
                                   width, y + (each ? row * pooled_width : 0));
        }
        y += width;
      }
    });
  });
}

}  // namespace sluice::cpu
