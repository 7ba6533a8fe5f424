#include <algorithm>

#include "backends/cpu/ops/lookup.h"
#include "backends/cpu/planner.h"

namespace sluice::cpu {

void plan_op(Planner& planner, const Op& /*op*/, const op::Join& join) {
  const int64_t width = join.table.cols;
  const Lookup look_up(planner, join.table);
  const CachePart part = planner.slot_part(&planner.program.drafter, width * 4);
  const auto carried = [part](Frame& frame, int slot) { return reinterpret_cast<float*>(frame.states.at(slot, part)); };
  const auto hidden = [width, &join](Frame& frame, int row, float* y) {
    frame.kernels.normalise(frame[join.hidden.value] + row * width, join.hidden.norm.value(), y);
  };

  planner.add_whole("join", [=, &join](Frame& frame) {
    frame.team.run(frame.row_count(), [&](int index, std::byte* scratch) {
      const Batch::Row& row = frame.rows[index];
      float* token = frame[join.output] + 2 * width * index;
      look_up(frame.kernels, row.token, scratch, token);
      frame.kernels.normalise(token, join.token_norm, token);

      float* before = token + width;
      if (row.position == 0) {
        std::fill_n(before, width, 0.0F);
      } else if (frame.batch->pass > 0) {
        hidden(frame, index, before);
      } else if (index > 0 && frame.rows[index - 1].slot == row.slot) {
        hidden(frame, index - 1, before);
      } else {
        std::copy_n(carried(frame, row.slot), width, before);
      }
      frame.kernels.normalise(before, join.hidden_norm, before);
    });
    if (frame.batch->drafts()) return;
    for (const Batch::Sequence& sequence : frame.sequences) {
      hidden(frame, sequence.first_row + sequence.kept - 1, carried(frame, sequence.slot));
    }
  });
}

}  // namespace sluice::cpu
