#include "backends/cpu/ops/lookup.h"
#include "backends/cpu/planner.h"

namespace sluice::cpu {

void plan_op(Planner& planner, const Op& /*op*/, const op::Embed& embed) {
  const Lookup look_up(planner, embed.table);
  planner.add_whole("embed", [look_up, &embed](Frame& frame) {
    frame.team.run(frame.row_count(), [&](int64_t row, std::byte* scratch) {
      look_up(frame.kernels, frame.rows[row].token, scratch, frame[embed.output] + row * embed.table.cols);
    });
  });
}

void plan_op(Planner& planner, const Op& /*op*/, const op::Linear& linear) {
  struct Shard {
    const PackedMatrix* weight;
    Value value;
    int first_col;
    int stride;
  };
  std::vector<Shard> shards;
  for (const op::Linear::Output& output : linear.outputs) {
    int col = 0;
    for (const Matrix& matrix : output.shards) {
      shards.push_back({planner.pack(matrix), output.value, col, planner.program.info(output.value).width});
      col += matrix.rows;
    }
  }
  planner.add_whole("gemm", [shards, &linear](Frame& frame) {
    frame.gemm.add({frame[linear.input.value], frame.row_count(), norm_of(linear.input)},
                   static_cast<int>(shards.size()), [&](int index) {
                     const Shard& shard = shards[index];
                     return Gemm::Output{
                         .weight = shard.weight,
                         .y = frame[shard.value] + shard.first_col,
                         .stride = shard.stride,
                         .residual = linear.residual ? frame[linear.residual] + shard.first_col : nullptr};
                   });
    frame.gemm.run();
  });
}

void plan_op(Planner& planner, const Op& /*op*/, const op::SwiGlu& glu) {
  const PackedMatrix* gate = planner.pack(glu.gate);
  const PackedMatrix* up = planner.pack(glu.up);
  planner.add_whole("gemm_swiglu", [=, &glu](Frame& frame) {
    frame.gemm.add({frame[glu.input.value], frame.row_count(), norm_of(glu.input)},
                   {.weight = gate, .up = up, .y = frame[glu.output], .stride = gate->rows()});
    frame.gemm.run();
  });
}

}  // namespace sluice::cpu
