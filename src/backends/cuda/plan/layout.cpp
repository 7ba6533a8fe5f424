#include "backends/cuda/plan/layout.h"

#include <algorithm>

#include "backends/cuda/plan/offload.h"
#include "backends/cuda/plan/scheduler.h"
#include "base/overloaded.h"

namespace sluice::cuda {
namespace {

const op::Operand* operand_of(const Op& op) {
  return std::visit(
      [](const auto& kind) -> const op::Operand* {
        if constexpr (requires { kind.input.norm; }) return &kind.input;
        return nullptr;
      },
      op.kind);
}

bool same_norm(const op::Operand& a, const op::Operand& b) {
  return a.value == b.value && a.norm && b.norm && a.norm->eps == b.norm->eps && a.norm->scale == b.norm->scale;
}

bool can_stage(const Op& op) {
  const auto* linear = std::get_if<op::Linear>(&op.kind);
  if (linear != nullptr) return linear->residual.has_value();
  return std::holds_alternative<op::Embed>(op.kind) || std::holds_alternative<op::Features>(op.kind) ||
         std::holds_alternative<op::Norm>(op.kind) || std::holds_alternative<op::Moe>(op.kind) ||
         std::holds_alternative<op::Collective>(op.kind);
}

StepShape largest_shape(const Capacity& capacity) {
  const int decodes = std::min(capacity.slots, capacity.rows);
  // Every draft is read out.
  const int drafts = std::min({decodes * capacity.drafts, capacity.readouts, capacity.rows});
  return {.decode_rows = decodes + drafts,
          .prefill_rows = capacity.rows,
          .readouts = std::max(capacity.readouts, capacity.slots),
          .draft_rows = drafts,
          .drafted = capacity.drafts};
}

}  // namespace

Layout::Layout(const Gpu& gpu, const Program& whole, const Precision& precision, const Capacity& capacity,
               const void* base, Offload* offload)
    : gpu(gpu),
      program(offload != nullptr ? offload->program : whole),
      precision(precision),
      capacity(capacity),
      largest(Bucket::of(program, largest_shape(capacity))),
      memory(base, capacity),
      pages_per_slot(ceil_div(capacity.context, kPageTokens)) {
  page_tables = memory.per_slot<int>(pages_per_slot);
  if (program.window() > 0) window_page_tables = memory.per_slot<int>(pages_per_slot);
  if (program.feature_width % 4 != 0) lacks("features of {}, only multiples of 4", program.feature_width);
  if (program.condition_width % 4 != 0) lacks("conditions of {}, only multiples of 4", program.condition_width);
  conditions = memory.workspace<float>(int64_t{program.condition_types} * program.condition_width);
  step_needs = {.extras = program.feature_width > 0 || program.condition_width > 0,
                .feature_width = program.feature_width,
                .pooled_width = program.pooled_width()};
  cursors = memory.recurrent_state<Cursor>(1);
  runs = memory.per_slot<Run>(1);
  sampling = memory.per_slot<SlotSampling>(1);
  biases = memory.per_slot<LogitBias>(kMaxLogitBiases);
  token_records = memory.per_slot<uint32_t>(program.vocab_size());
  const auto list = [&](const std::vector<Op>& ops) {
    for (const Op& op : ops) ops_.push_back(&op);
  };
  if (program.drafter) list(program.drafter->pass);
  pass_ops_ = static_cast<int>(ops_.size());
  list(program.ops);
  if (program.drafter) list(program.drafter->upkeep);
  place_values();
  // The model comes first, so that its embedding decides how a matrix of that name is packed.
  planners_.resize(ops_.size());
  const auto place_ops = [&](size_t first, size_t end) {
    for (size_t i = first; i < end; ++i) {
      if (offload != nullptr) planners_[i] = offload->place(*ops_[i], *this);
      if (!planners_[i]) planners_[i] = std::visit([&](const auto& kind) { return place(kind, *this); }, ops_[i]->kind);
    }
  };
  place_ops(pass_ops_, pass_ops_ + program.ops.size());
  placing_drafter = true;
  place_ops(0, pass_ops_);
  place_ops(pass_ops_ + program.ops.size(), ops_.size());

  inbox_bytes = StepLayout(gpu, largest, capacity.slots, step_needs).bytes();
  step = memory.workspace<std::byte>(inbox_bytes);
  masks = memory.workspace<uint32_t>(int64_t{largest.readouts} * mask_words(program.vocab_size()));
  const auto squares_of = [](int64_t norms, int rows, int64_t ops) {
    return norms * std::max(rows, kSpreadRows * kSpreadStride) + kTurnsPerOp * ops;
  };
  squares = memory.workspace<double>(largest.passes * squares_of(pass_norms, largest.pass().rows(), pass_ops_) +
                                     squares_of(model_norms, largest.rows(), std::ssize(ops_)));
  split_sums = memory.workspace<std::byte>(split_sum_bytes(gpu));
  route_counters = memory.workspace<unsigned>(int64_t{kMaxExperts} * kCounterStride);
  followers_done = memory.workspace<unsigned>(int64_t{gpu.multiprocessors} * kDecodeHeads);
  scratch = memory.workspace<std::byte>(0);
  memory.workspace<std::byte>(largest_schedule().scratch_bytes);
}

Bf16* Layout::address(Value value) const {
  if (rows_of(value).wide) lacks("f32 {} in this place", name_of(program.info(value).role));
  return reinterpret_cast<Bf16*>(values[value.id]);
}

// Values and their staged copies have one address in all plans.
void Layout::place_values() {
  const int ops = static_cast<int>(ops_.size());
  std::vector<Lifetime> lifetimes(program.values.size());
  struct Staged {
    const op::Operand* operand;
    size_t lifetime;
  };
  std::vector<Staged> staged;
  for (int i = 0; i < ops; ++i) {
    const Op& op = *ops_[i];
    for (const Value value : inputs_of(op)) lifetimes[value.id].last = std::max(lifetimes[value.id].last, i);
    for (const Value value : outputs_of(op)) {
      const ValueInfo& info = program.info(value);
      lifetimes[value.id] = {int64_t{largest.rows()} * stride(value) * size_of(precision[info.role]), i,
                             info.kept ? ops : i};
    }

    const op::Operand* operand = operand_of(op);
    if (operand == nullptr || !operand->norm) continue;
    // A router and its experts may each name the same norm.
    if (!staged.empty() && same_norm(*staged.back().operand, *operand) && norms.at(staged.back().operand).by_producer) {
      norms[operand] = norms.at(staged.back().operand);
      staged.push_back({operand, staged.back().lifetime});
      lifetimes[staged.back().lifetime].last = i;
      continue;
    }
    const Lifetime source = lifetimes[operand->value.id];
    NormSite& site = norms[operand];
    site.index = i < pass_ops_ ? pass_norms++ : model_norms++;
    site.staging = {.scale = memory.floats(operand->norm->scale),
                    .inverse_width = 1.0F / static_cast<float>(program.info(operand->value).width),
                    .eps = operand->norm->eps};
    site.by_producer = can_stage(*ops_[source.first]) && producer_norms.emplace(operand->value.id, &site).second;
    staged.push_back({operand, lifetimes.size()});
    lifetimes.push_back({source.bytes, source.first, i});
  }

  // A pass reads what the one before has left.
  for (int i = 0; i < pass_ops_; ++i) {
    if (const auto* join = std::get_if<op::Join>(&ops_[i]->kind)) {
      Lifetime& hidden = lifetimes[join->hidden.value.id];
      hidden = {hidden.bytes, 0, std::max(hidden.last, pass_ops_ - 1)};
    }
  }

  const ArenaLayout arena = lay_out(lifetimes);
  value_bytes = arena.bytes;
  auto* base = memory.workspace<std::byte>(arena.bytes);
  for (size_t i = 0; i < program.values.size(); ++i) values.push_back(base + arena.offsets[i]);
  for (const auto& [operand, lifetime] : staged)
    norms.at(operand).staging.scaled = reinterpret_cast<Bf16*>(base + arena.offsets[lifetime]);
}

Schedule Layout::schedule(const StepShape& shape) const {
  Scheduler scheduler(*this, shape);
  const auto plan_ops = [&](size_t first, size_t end) {
    for (size_t i = first; i < end; ++i) {
      scheduler.begin(*ops_[i]);
      planners_[i](scheduler);
    }
  };
  for (int pass = 0; pass < scheduler.step_layout().bucket().passes; ++pass) {
    scheduler.enter_pass(pass);
    plan_ops(0, pass_ops_);
  }
  scheduler.enter_model();
  plan_ops(pass_ops_, ops_.size());
  return scheduler.finish();
}

Schedule Layout::largest_schedule() const { return schedule(largest_shape(capacity)); }

}  // namespace sluice::cuda
