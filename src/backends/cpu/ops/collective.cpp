#include <algorithm>

#include "backends/cpu/planner.h"
#include "runtime/group.h"

namespace sluice::cpu {

void plan_op(Planner& planner, const Op& /*op*/, const op::Collective& collective) {
  const Value held = collective.output ? *collective.output : *collective.input;
  const int width = planner.program.info(held).width;
  planner.add_whole(collective.root ? "broadcast" : "all_reduce", [=, &collective](Frame& frame) {
    const int64_t count = int64_t{frame.row_count()} * width;
    if (collective.root)
      return collective.group->broadcast(frame[held], count * sizeof(float), *collective.root, nullptr);
    collective.group->sum(frame[collective.input], frame[held], count, DType::f32, nullptr);
    if (!collective.residual) return;
    frame.team.run(frame.row_count(), [&](int64_t row, std::byte* /*scratch*/) {
      frame.kernels.add_scaled(frame[collective.residual] + row * width, 1, width, frame[held] + row * width);
    });
  });
}

void plan_gather(Planner& planner, const op::Head::Split& split, Buffer<float> logits, int stride) {
  const int64_t share = split.share_rows;
  const Buffer<float> shares = planner.buffer<float>(split.group->size * planner.capacity.readouts * share);
  const auto gather = [=, &split](Frame& frame) {
    const int readouts = frame.readout_count();
    const auto share_of = [&](int member, int readout) {
      return frame[shares] + (member * readouts + readout) * share;
    };
    const auto width_of = [&](int member) { return std::min(share, split.whole_rows - member * share); };
    frame.team.run(readouts, [&](int64_t readout, std::byte* /*scratch*/) {
      std::copy_n(frame[logits] + readout * stride, width_of(split.group->rank), share_of(split.group->rank, readout));
    });
    split.group->gather(frame[shares], readouts * share * sizeof(float), nullptr);
    frame.team.run(readouts, [&](int64_t readout, std::byte* /*scratch*/) {
      for (int member = 0; member < split.group->size; ++member) {
        std::copy_n(share_of(member, readout), width_of(member), frame[logits] + readout * stride + member * share);
      }
    });
  };
  const auto tally = [&split](Tally& tally, const StepShape& shape) {
    tally.writes(Role::logits, int64_t{shape.readouts} * split.whole_rows);
  };
  planner.add({.kernel = "all_gather", .tally = tally, .run = gather, .needs_readouts = true});
}

}  // namespace sluice::cpu
