#include "backends/cuda/plan/collective.h"

#include "base/error.h"

namespace sluice::cuda {

OpPlanner place(const op::Collective& collective, Layout& layout) {
  const Value exchanged = collective.input ? *collective.input : *collective.output;
  const ValueInfo& info = layout.program.info(exchanged);
  if (layout.precision[info.role] != DType::bf16 || info.width != layout.stride(exchanged)) {
    fail("GPUs cannot exchange this model's {}; use one GPU", name_of(info.role));
  }
  return [&collective, exchanged, width = info.width](Scheduler& scheduler) {
    Tally tally = scheduler.tally().runs(scheduler.op());
    Exchange exchange{.group = collective.group.get(),
                      .root = collective.root.value_or(-1),
                      .step = scheduler.step(),
                      .rows = scheduler.bucket().rows(),
                      .width = width,
                      .exchanged = scheduler.address(exchanged)};
    if (collective.residual) exchange.residual = scheduler.address(*collective.residual);
    if (collective.output) {
      exchange.output = scheduler.address(*collective.output);
      exchange.norm = scheduler.staging_of(*collective.output, tally);
    }
    scheduler.add(collective.root ? "broadcast" : "all_reduce", exchange, tally);
  };
}

std::optional<GatherLogits> redirect_share(const op::Head& head, GemmSegment& logits, Scheduler& scheduler) {
  if (!head.split) return std::nullopt;
  Group& group = *head.split->group;
  const int element_bytes = logits.wide ? sizeof(float) : sizeof(Bf16);
  GatherLogits gather{.group = &group,
                      .readouts = scheduler.bucket().readouts,
                      .share_bytes = head.split->share_rows * element_bytes,
                      .row_bytes = logits.stride * element_bytes,
                      .logits = logits.output};
  const int64_t member_bytes = int64_t{gather.readouts} * gather.share_bytes;
  gather.shares = scheduler.scratch<std::byte>(group.size * member_bytes);
  logits.output = gather.shares + group.rank * member_bytes;
  logits.width = head.weight.rows;
  logits.stride = head.split->share_rows;
  return gather;
}

}  // namespace sluice::cuda
