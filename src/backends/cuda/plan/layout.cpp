#include "backends/cuda/plan/layout.h"

#include <algorithm>

#include "backends/cuda/plan/scheduler.h"
#include "base/overloaded.h"

namespace sluice::cuda {
namespace {

const op::Operand* operand_of(const Op& op) {
  return std::visit(
      [](const auto& kind) -> const op::Operand* {
        if constexpr (requires { kind.input; }) return &kind.input;
        return nullptr;
      },
      op.kind);
}

bool can_stage(const Op& op) {
  const auto* linear = std::get_if<op::Linear>(&op.kind);
  return linear ? linear->residual.has_value()
                : std::holds_alternative<op::Embed>(op.kind) || std::holds_alternative<op::Moe>(op.kind);
}

template <typename DrafterOp>
OpPlanner place(const DrafterOp& /*op*/, Layout& /*layout*/) {
  fail("this op belongs in a drafter");
}

}  // namespace

Layout::Layout(const Gpu& gpu, const Program& program, const Precision& precision, const Capacity& capacity,
               const void* base)
    : gpu(gpu),
      program(program),
      precision(precision),
      capacity(capacity),
      largest(bucket_of(
          {std::min(capacity.slots, capacity.rows), capacity.rows, std::max(capacity.readouts, capacity.slots)})),
      memory(base, capacity),
      pages_per_slot(ceil_div(capacity.context, kPageTokens)) {
  page_tables = memory.per_slot<int>(pages_per_slot);
  last_sampled = memory.per_slot<Token>(1);
  sampling = memory.per_slot<SlotSampling>(1);
  biases = memory.per_slot<LogitBias>(kMaxLogitBiases);
  token_records = memory.per_slot<uint32_t>(program.vocab_size());
  place_values();
  for (const Op& op : program.ops)
    planners_.push_back(std::visit([&](const auto& kind) { return place(kind, *this); }, op.kind));

  step_bytes = StepLayout(gpu, largest, capacity.slots, attention_blocks).bytes();
  step = memory.workspace<std::byte>(step_bytes);
  squares = memory.workspace<double>(std::ssize(norms) * std::max(largest.rows(), kSpreadRows * kSpreadStride) +
                                     kTurnsPerOp * std::ssize(program.ops));
  split_sums = memory.workspace<std::byte>(split_sum_bytes(gpu));
  route_counters = memory.workspace<unsigned>(int64_t{kMaxExperts} * kCounterStride);
  scratch = memory.workspace<std::byte>(0);
  memory.workspace<std::byte>(schedule(largest).scratch_bytes);
}

// Values and their staged copies have one address in all plans.
void Layout::place_values() {
  const int ops = static_cast<int>(program.ops.size());
  std::vector<Lifetime> lifetimes(program.values.size());
  std::vector<NormSite*> sites;
  for (int i = 0; i < ops; ++i) {
    const Op& op = program.ops[i];
    for (const Value value : inputs_of(op)) lifetimes[value.id].last = std::max(lifetimes[value.id].last, i);
    for (const Value value : outputs_of(op)) {
      const ValueInfo& info = program.info(value);
      lifetimes[value.id] = {int64_t{largest.rows()} * stride(value) * size_of(precision[info.role]), i,
                             info.kept ? ops : i};
    }

    const op::Operand* operand = operand_of(op);
    if (operand == nullptr || !operand->norm) continue;
    const Lifetime source = lifetimes[operand->value.id];
    NormSite& site = norms[operand];
    site.index = static_cast<int>(sites.size());
    site.staging = {.scale = memory.floats(operand->norm->scale),
                    .inverse_width = 1.0F / static_cast<float>(program.info(operand->value).width),
                    .eps = operand->norm->eps};
    site.by_producer = can_stage(program.ops[source.first]) && producer_norms.emplace(operand->value.id, &site).second;
    lifetimes.push_back({source.bytes, source.first, i});
    sites.push_back(&site);
  }

  const ArenaLayout arena = lay_out(lifetimes);
  value_bytes = arena.bytes;
  auto* base = memory.workspace<std::byte>(arena.bytes);
  for (size_t i = 0; i < program.values.size(); ++i) values.push_back(base + arena.offsets[i]);
  for (NormSite* site : sites)
    site->staging.scaled = reinterpret_cast<Bf16*>(base + arena.offsets[values.size() + site->index]);
}

Schedule Layout::schedule(const StepShape& shape) const {
  Scheduler scheduler(*this, shape);
  for (size_t i = 0; i < planners_.size(); ++i) {
    scheduler.begin(program.ops[i]);
    planners_[i](scheduler);
  }
  return scheduler.finish();
}

}  // namespace sluice::cuda
