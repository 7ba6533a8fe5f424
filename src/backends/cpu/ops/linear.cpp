#include "backends/cpu/planner.h"

namespace sluice::cpu {

void plan_op(Planner& planner, const Op& /*op*/, const op::Linear& linear) {
  struct Shard {
    const PackedMatrix* weight;
    const op::Linear::Output* output;
    int first_col;
    int stride;
  };
  std::vector<Shard> shards;
  std::vector<const PackedMatrix*> products;
  for (const op::Linear::Output& output : linear.outputs) {
    int col = 0;
    for (const Matrix& matrix : output.shards) {
      shards.push_back({planner.pack(matrix), &output, col, planner.program.info(output.value).width});
      products.push_back(shards.back().weight);
      col += matrix.rows;
    }
  }
  planner.add_whole(
      "gemm",
      [shards, &linear](Frame& frame) {
        frame.gemm.add({frame[linear.input.value], frame.row_count(), norm_of(linear.input)},
                       static_cast<int>(shards.size()), [&](int index) {
                         const Shard& shard = shards[index];
                         return Gemm::Output{
                             .weight = shard.weight,
                             .y = frame[shard.output->value] + shard.first_col,
                             .stride = shard.stride,
                             .residual = linear.residual ? frame[linear.residual] + shard.first_col : nullptr,
                             .activation = shard.output->activation,
                             .bias = data_or_none(shard.output->bias, shard.first_col)};
                       });
        frame.gemm.run();
      },
      products);
}

void plan_op(Planner& planner, const Op& /*op*/, const op::SwiGlu& glu) {
  const PackedMatrix* gate = planner.pack(glu.gate);
  const PackedMatrix* up = planner.pack(glu.up, gate);
  planner.add_whole(
      "gemm_swiglu",
      [=, &glu](Frame& frame) {
        frame.gemm.add(
            {frame[glu.input.value], frame.row_count(), norm_of(glu.input)},
            {.weight = gate, .up = up, .y = frame[glu.output], .stride = gate->rows, .activation = glu.activation});
        frame.gemm.run();
      },
      {gate});
}

}  // namespace sluice::cpu
