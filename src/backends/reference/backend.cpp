#include "backends/reference/backend.h"

#include <unistd.h>

#include <chrono>
#include <deque>
#include <utility>

#include "backends/reference/ops.h"
#include "backends/reference/step_check.h"
#include "base/error.h"
#include "runtime/slots.h"
#include "runtime/traffic.h"

namespace sluice::reference {
namespace {

// Every role in f32.
constexpr Precision kWide{};

int64_t activation_bytes(const Program& program, int rows) {
  int64_t bytes = 0;
  for (const ValueInfo& value : program.values) bytes += int64_t{rows} * value.width * size_of(DType::f32);
  return bytes;
}

Plan make_plan(const Program& program, const StepShape& shape) {
  Plan plan{.shape = shape, .precision = kWide, .arena_bytes = activation_bytes(program, shape.rows())};
  for (const Op& op : program.ops) {
    if (std::holds_alternative<op::Head>(op.kind) && shape.readouts == 0) continue;
    plan.launches.push_back(Tally(program, kWide, shape).runs(op).launch("reference", op.label));
  }
  return plan;
}

// Runs a step as it is submitted, one op and one row at a time.
class ReferenceExecutor final : public Executor {
 public:
  ReferenceExecutor(const Program& program, const Capacity& capacity)
      : program_(program),
        check_(capacity, program.vocab_size(), stored_bytes(program, kWide).per_slot > 0),
        slots_(capacity.slots) {}

  void submit(const Step& step) override {
    if (results_.size() >= kStepsInFlight) fail("more than {} steps are in flight", kStepsInFlight);
    check_(step);
    copy(step.state_copies, delta_states_);
    copy(step.page_copies, kv_caches_);
    update_slots(slots_, step);
    step_ = step;
    rows_.clear();
    for (const Step::Sequence& sequence : step.sequences) {
      for (int i = 0; i < sequence.rows; ++i) {
        const Token token = slots_[sequence.slot].resolve(step.tokens[rows_.size()]);
        rows_.push_back({token, sequence.slot, sequence.position + i, std::vector<Row>(program_.values.size())});
      }
    }

    results_.emplace_back();
    plan_ = make_plan(program_, shape_of(step));
    seconds_.clear();
    for (size_t i = 0; i < plan_.launches.size(); ++i) {
      const auto start = std::chrono::steady_clock::now();
      std::visit([this](const auto& op) { this->run(op); }, program_.ops[i].kind);
      seconds_.push_back(std::chrono::duration<double>(std::chrono::steady_clock::now() - start).count());
    }
  }

  std::vector<ScoredToken> collect() override {
    if (results_.empty()) fail("no step is in flight");
    std::vector<ScoredToken> tokens = std::move(results_.front());
    results_.pop_front();
    return tokens;
  }

  const Plan& last_plan() const override { return plan_; }
  std::vector<double> last_launch_seconds() override { return seconds_; }

  std::vector<float> read(Value kept) override {
    if (!program_.info(kept).kept) fail("value {} is not kept", kept.id);
    std::vector<float> all;
    for (StepRow& row : rows_) all.insert(all.end(), row[kept].begin(), row[kept].end());
    return all;
  }

 private:
  struct StepRow {
    Token token = 0;
    int slot = 0;
    int position = 0;
    std::vector<Row> values;

    Row& operator[](Value value) { return values[value.id]; }
    Row operand(const op::Operand& input) { return normalise((*this)[input.value], input.norm); }
    Row plus(const std::optional<Value>& residual, const Row& x) { return residual ? add(x, (*this)[*residual]) : x; }
  };

  using Page = std::array<KeysAndValues, kPageTokens>;

  template <typename Layers>
  static void copy(const std::vector<Step::Copy>& copies, Layers& layers) {
    for (auto& [op, entries] : layers) {
      for (const Step::Copy& copy : copies) entries[copy.to] = entries[copy.from];
    }
  }

  void run(const op::Embed& op) {
    for (StepRow& row : rows_) row[op.output] = embed(op, row.token);
  }

  void run(const op::Linear& op) {
    for (StepRow& row : rows_) {
      for (const op::Linear::Output& output : op.outputs) {
        row[output.value] = row.plus(op.residual, project(weights_, output, row.operand(op.input)));
      }
    }
  }

  void run(const op::SwiGlu& op) {
    for (StepRow& row : rows_) row[op.output] = swiglu(weights_, op.gate, op.up, row.operand(op.input));
  }

  void run(const op::Moe& op) {
    for (StepRow& row : rows_) row[op.output] = row.plus(op.residual, mix_experts(weights_, op, row.operand(op.input)));
  }

  void run(const op::Attention& op) {
    std::map<int, Page>& pages = kv_caches_[&op];
    for (StepRow& row : rows_) {
      const std::span<const int> table = slots_[row.slot].pages();
      const auto entry = [&](int position) { return &pages[table[position / kPageTokens]][position % kPageTokens]; };
      *entry(row.position) = cache_entry(op, row[op.qkv], row.position);
      std::vector<const KeysAndValues*> context;
      for (int position = 0; position <= row.position; ++position) context.push_back(entry(position));
      row[op.output] = attend(op, row[op.qkv], context);
    }
  }

  void run(const op::GatedDelta& op) {
    for (StepRow& row : rows_) {
      DeltaState& state = delta_states_[&op][row.slot];
      if (row.position == 0) state = {};
      row[op.output] = gated_delta(op, state, row[op.qkv], row[op.z], row[op.gates]);
    }
  }

  void run(const auto& /*op*/) { fail("this op belongs in a drafter"); }

  void run(const op::Head& op) {
    for (const Step::Readout& readout : step_.readouts) {
      int index = readout.row;
      for (int i = 0; i < readout.sequence; ++i) index += step_.sequences[i].rows;
      StepRow& row = rows_[index];
      const Row logits = weights_.multiply(op.weight, row.operand(op.input));

      Token token = readout.token;
      if (token == kSample) {
        Slot& slot = slots_[row.slot];
        Row adjusted = logits;
        slot.adjust(adjusted, row.position + 1);
        token = sample(adjusted, slot.sampling(), row.position + 1);
        slot.record_sample(token);
      }
      results_.back().push_back(readout.top_logprobs == kNoLogprobs ? ScoredToken{.token = token}
                                                                    : score(logits, token, readout.top_logprobs));
    }
  }

  const Program& program_;
  StepCheck check_;
  Weights weights_;
  std::vector<Slot> slots_;
  std::map<const op::Attention*, std::map<int, Page>> kv_caches_;
  std::map<const op::GatedDelta*, std::map<int, DeltaState>> delta_states_;

  Step step_;
  std::vector<StepRow> rows_;
  Plan plan_;
  std::vector<double> seconds_;
  std::deque<std::vector<ScoredToken>> results_;
};

class ReferenceBackend final : public Backend {
 public:
  Hardware hardware() const override {
    const int64_t bytes = sysconf(_SC_PHYS_PAGES) * sysconf(_SC_PAGESIZE);
    return {.name = "reference", .device = Device::cpu, .total_bytes = bytes, .free_bytes = bytes};
  }

  Plan plan(const Program& program, const Precision& /*precision*/, const StepShape& shape) const override {
    return make_plan(program, shape);
  }

  MemoryNeeds memory(const Program& program, const Precision& /*precision*/, const Capacity& capacity) const override {
    MemoryNeeds needs = stored_bytes(program, kWide);
    needs.workspace = activation_bytes(program, capacity.rows);
    for (const Op& op : program.ops) {
      for (const Matrix* matrix : matrices_of(op)) {
        needs.weights += int64_t{matrix->rows} * matrix->cols * size_of(DType::f32);
      }
    }
    return needs;
  }

  std::unique_ptr<Executor> load(const Program& program, const Precision& /*precision*/,
                                 const Capacity& capacity) const override {
    return std::make_unique<ReferenceExecutor>(program, capacity);
  }
};

}  // namespace

std::unique_ptr<Backend> make_backend() { return std::make_unique<ReferenceBackend>(); }

}  // namespace sluice::reference
