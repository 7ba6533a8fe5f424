#include "backends/reference/backend.h"

#include <unistd.h>

#include <algorithm>
#include <chrono>
#include <deque>
#include <utility>

#include "backends/reference/ops.h"
#include "backends/reference/signals.h"
#include "backends/reference/step_check.h"
#include "base/error.h"
#include "runtime/batcher.h"
#include "runtime/group.h"
#include "runtime/traffic.h"
#include "tensor/rows.h"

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
  const auto add = [&](const std::vector<Op>& ops, const StepShape& rows) {
    for (const Op& op : ops) {
      if (std::holds_alternative<op::Head>(op.kind) && rows.readouts == 0) continue;
      plan.launches.push_back(Tally(program, kWide, rows).runs(op).launch("reference", op.label));
    }
  };
  for (const StepShape& pass : pass_shapes(program, shape)) add(program.drafter->pass, pass);
  add(program.ops, shape);
  if (program.drafter) add(program.drafter->upkeep, shape);
  return plan;
}

// Runs a step as it is submitted, one op and one row at a time. A step with masks runs once it has them.
class ReferenceExecutor final : public Executor {
 public:
  ReferenceExecutor(const Program& program, const Capacity& capacity)
      : program_(program), check_(capacity, program), batcher_(program, capacity) {}

  void submit(const Step& step) override {
    if (results_.size() >= kStepsInFlight) fail("more than {} steps are in flight", kStepsInFlight);
    if (awaits_masks_) fail("the last step still waits for its masks");
    check_(step);
    for (auto& [op, states] : delta_states_) copy(step.state_copies, states);
    for (auto& [op, pages] : kv_caches_) copy(step.page_copies, pages);
    for (auto& [op, pages] : window_caches_) copy(step.window_page_copies, pages);
    copy(step.state_copies, carried_);
    vectors_.emplace_back();
    seconds_.clear();
    batcher_.begin(step, results_.emplace_back(blank_results(step)),
                   [this](Batch& pass) { run(program_.drafter->pass, pass); });
    plan_ = make_plan(program_, batcher_.batch().shape);
    awaits_masks_ = batcher_.batch().masks > 0;
    if (!awaits_masks_) verify();
  }

  std::vector<Token> await_drafts() override {
    check_turn_for_masks();
    return batcher_.decode_tokens();
  }

  void supply_masks(std::span<const uint32_t> masks) override {
    check_turn_for_masks();
    batcher_.set_masks(masks);
    awaits_masks_ = false;
    verify();
  }

  std::vector<ScoredToken> collect() override {
    if (results_.empty()) fail("no step is in flight");
    if (results_.size() == 1 && awaits_masks_) fail("the step still waits for its masks");
    std::vector<ScoredToken> tokens = std::move(results_.front());
    results_.pop_front();
    collected_vectors_ = std::move(vectors_.front());
    vectors_.pop_front();
    return tokens;
  }

  std::vector<float> take_vectors() override { return std::move(collected_vectors_); }

  const Plan& last_plan() const override { return plan_; }
  std::vector<double> last_launch_seconds() override { return seconds_; }

  std::vector<float> read(Value kept) override {
    if (!program_.info(kept).kept) fail("value {} is not kept", kept.id);
    std::vector<float> all;
    for (StepRow& row : rows_) all.insert(all.end(), row[kept].begin(), row[kept].end());
    return all;
  }

 private:
  struct StepRow : Batch::Row {
    std::vector<reference::Row> values;

    reference::Row& operator[](Value value) { return values[value.id]; }
    reference::Row operand(const op::Operand& input) { return normalise((*this)[input.value], input.norm); }
    reference::Row or_none(const std::optional<Value>& value) {
      return value && value->id >= 0 ? (*this)[*value] : reference::Row();
    }
    reference::Row plus(const std::optional<Value>& residual, const reference::Row& x) {
      return add(x, or_none(residual));
    }
  };

  using Page = std::array<KeysAndValues, kPageTokens>;

  template <typename Entry>
  static void copy(const std::vector<Step::Copy>& copies, std::map<int, Entry>& entries) {
    for (const Step::Copy& copy : copies) entries[copy.to] = entries[copy.from];
  }

  void check_turn_for_masks() const {
    if (!awaits_masks_ || results_.size() > 1) fail("masks are for the only step in flight, if it asked for them");
  }

  void verify() {
    Batch& batch = batcher_.batch();
    run(program_.ops, batch);
    batcher_.accept();
    for (const Batch::Sequence& sequence : batch.sequences) {
      check_.reject(sequence.slot, sequence.rows - sequence.kept);
      for (auto& [op, states] : states_before_drafts_) {
        if (sequence.kept < sequence.rows)
          delta_states_[op][sequence.slot] = states[sequence.first_row + sequence.kept];
      }
    }
    states_before_drafts_.clear();
    if (program_.drafter) run(program_.drafter->upkeep, batch);
  }

  // Each row keeps the values that earlier ops left at its index.
  void run(const std::vector<Op>& ops, Batch& batch) {
    batch_ = &batch;
    rows_.resize(batch.rows.size(), {{}, std::vector<Row>(program_.values.size())});
    for (size_t i = 0; i < rows_.size(); ++i) static_cast<Batch::Row&>(rows_[i]) = batch.rows[i];
    for (const Op& op : ops) {
      if (std::holds_alternative<op::Head>(op.kind) && batch.readouts.empty()) continue;
      const auto start = std::chrono::steady_clock::now();
      std::visit([this](const auto& kind) { this->run(kind); }, op.kind);
      seconds_.push_back(std::chrono::duration<double>(std::chrono::steady_clock::now() - start).count());
    }
  }

  void run(const op::Embed& op) {
    using By = op::Embed::By;
    const bool first = &op == std::get_if<op::Embed>(&program_.ops.front().kind);
    for (StepRow& row : rows_) {
      const int index = op.by == By::token ? row.token : op.by == By::position ? row.position : row.type;
      row[op.output] = first && row.features != nullptr ? Row(row.features, row.features + op.table.cols)
                                                        : row.plus(op.residual, dense_row(op.table, index));
    }
  }

  void run(const op::Features& op) {
    for (StepRow& row : rows_) {
      Row given(program_.info(op.output).width);
      if (row.features != nullptr) std::copy_n(row.features + op.first, given.size(), given.begin());
      row[op.output] = row.plus(op.residual, given);
    }
  }

  void run(const op::Norm& op) {
    for (StepRow& row : rows_)
      row[op.output] =
          general_norm(op, row[op.source], row.or_none(op.factor), row.or_none(op.residual), row.conditions);
  }

  void run(const op::Pool& op) {
    for (const Batch::Pool& pool : batch_->pools) {
      std::vector<double> mean(pool.each ? 0 : program_.pooled_width());
      for (StepRow& row : std::span(rows_).subspan(pool.first_row, pool.rows)) {
        Row vector;
        for (const Value source : op.sources) vector.insert(vector.end(), row[source].begin(), row[source].end());
        if (pool.each) vectors_.back().insert(vectors_.back().end(), vector.begin(), vector.end());
        for (size_t i = 0; i < mean.size(); ++i) mean[i] += double{vector[i]} / pool.rows;
      }
      vectors_.back().insert(vectors_.back().end(), mean.begin(), mean.end());
    }
  }

  void run(const op::Linear& op) {
    for (StepRow& row : rows_) {
      for (const op::Linear::Output& output : op.outputs) {
        row[output.value] = row.plus(op.residual, project(weights_, output, row.operand(op.input)));
      }
    }
  }

  void run(const op::SwiGlu& op) {
    for (StepRow& row : rows_) row[op.output] = swiglu(weights_, op, row.operand(op.input));
  }

  void run(const op::Moe& op) {
    for (StepRow& row : rows_) {
      const Row x = row.operand(op.input);
      const Row scores = op.scores ? row[*op.scores] : weights_.multiply(op.router, x);
      row[op.output] = row.plus(op.residual, mix_experts(weights_, op, x, scores));
    }
  }

  KeysAndValues& cached(const op::Attention& op, int slot, int position) {
    if (op.cache_of) return cached(std::get<op::Attention>(program_.ops[*op.cache_of].kind), slot, position);
    const int index = position / kPageTokens;
    Page& page = op.window_pages ? window_caches_[&op][batcher_.slot(slot).window_pages()[index]]
                                 : kv_caches_[&op][batcher_.slot(slot).pages()[index]];
    return page[position % kPageTokens];
  }

  KeysAndValues& cached(const op::LatentAttention& op, int slot, int position) {
    return kv_caches_[&op][batcher_.slot(slot).pages()[position / kPageTokens]][position % kPageTokens];
  }

  void store(const op::Attention& op, Value source) {
    for (StepRow& row : rows_)
      cached(op, row.slot, row.position) = cache_entry(op, row[source], {row.position, row.shift});
  }

  void run(const op::Store& op) { store(std::get<op::Attention>(program_.drafter->pass[op.attention].kind), op.kv); }

  void run(const op::Attention& op) {
    if (op.stores) store(op, op.qkv);
    for (const Batch::Sequence& sequence : batch_->sequences) {
      for (StepRow& row : std::span(rows_).subspan(sequence.first_row, sequence.rows)) {
        const int end = op.causal ? row.position + 1 : sequence.position + sequence.rows;
        std::vector<const KeysAndValues*> context;
        for (int key = op.first_visible(row.position); key < end; ++key) context.push_back(&cached(op, row.slot, key));
        row[op.output] = attend(op, row[op.qkv], {row.position, row.shift}, context);
      }
    }
  }

  void run(const op::LatentAttention& op) {
    for (StepRow& row : rows_) {
      cached(op, row.slot, row.position) = cache_entry(weights_, op, row[op.latent], row.position);
      std::vector<const KeysAndValues*> context;
      for (int key = 0; key <= row.position; ++key) context.push_back(&cached(op, row.slot, key));
      row[op.output] = attend(op, row[op.queries], row.position, context);
    }
  }

  void run(const op::GatedDelta& op) {
    for (const Batch::Sequence& sequence : batch_->sequences) {
      DeltaState& state = delta_states_[&op][sequence.slot];
      if (sequence.position == 0) state = {};
      for (int i = 0; i < sequence.rows; ++i) {
        if (i >= sequence.rows - sequence.drafts) states_before_drafts_[&op][sequence.first_row + i] = state;
        StepRow& row = rows_[sequence.first_row + i];
        row[op.output] =
            gated_delta(op, state, {row[op.qkv], row.or_none(op.z), row[op.gates], row.or_none(op.decays)});
      }
    }
  }

  template <typename Filter>
  void filter(const Filter& op, const std::optional<Value>& residual = {}) {
    const int width = program_.info(op.output).width;
    for (const Batch::Sequence& sequence : batch_->sequences) {
      const std::span rows = std::span(rows_).subspan(sequence.first_row, sequence.rows);
      Row input;
      for (StepRow& row : rows) input.insert(input.end(), row[op.input].begin(), row[op.input].end());
      const Row output = filtered(op, input);
      for (int i = 0; i < sequence.rows; ++i)
        rows[i][op.output] = rows[i].plus(residual, columns(output, i * width, width));
    }
  }

  void run(const op::Convolution& op) { filter(op, op.residual); }
  void run(const op::GroupNorm& op) { filter(op); }
  void run(const op::Snake& op) { filter(op); }

  void run(const op::Join& op) {
    for (const Batch::Sequence& sequence : batch_->sequences) {
      const std::span rows = std::span(rows_).subspan(sequence.first_row, sequence.rows);
      Row before = sequence.position == 0 ? Row(op.hidden_norm.scale.size())
                   : batch_->pass > 0     ? rows.front().operand(op.hidden)
                                          : carried_[sequence.slot];
      for (int i = 0; i < sequence.rows; ++i) {
        Row& joined = rows[i][op.output] = normalise(dense_row(op.table, rows[i].token), op.token_norm);
        std::ranges::copy(normalise(before, op.hidden_norm), std::back_inserter(joined));
        if (batch_->drafts()) continue;
        before = rows[i].operand(op.hidden);
        if (i + 1 == sequence.kept) carried_[sequence.slot] = before;
      }
    }
  }

  void run(const op::Collective& op) {
    const int width = program_.info(op.input ? *op.input : op.output.value()).width;
    Row all(rows_.size() * width);
    for (int i = 0; op.input && i < std::ssize(rows_); ++i)
      std::ranges::copy(rows_[i][*op.input], &all[int64_t{i} * width]);
    if (op.root) {
      op.group->broadcast(all.data(), std::ssize(all) * size_of(DType::f32), *op.root, nullptr);
    } else {
      op.group->sum(all.data(), all.data(), std::ssize(all), DType::f32, nullptr);
    }
    for (int i = 0; op.output && i < std::ssize(rows_); ++i) {
      rows_[i][*op.output] = rows_[i].plus(op.residual, columns(all, i * width, width));
    }
  }

  static Row gathered(Row share, const std::optional<op::Head::Split>& split) {
    if (!split) return share;
    Row all(int64_t{split->share_rows} * split->group->size);
    std::ranges::copy(share, &all[int64_t{split->share_rows} * split->group->rank]);
    split->group->gather(all.data(), int64_t{split->share_rows} * size_of(DType::f32), nullptr);
    all.resize(split->whole_rows);
    return all;
  }

  void run(const op::Head& op) {
    for (size_t i = 0; i < batch_->readouts.size(); ++i) {
      const Batch::Readout& readout = batch_->readouts[i];
      StepRow& row = rows_[readout.row];
      const Row logits =
          soft_capped(gathered(weights_.multiply(op.weight, row.operand(op.input)), op.split), op.soft_cap);

      Token token = readout.token;
      if (token == kSample) {
        Row adjusted = logits;
        adjusted.resize(program_.vocab_size());
        batcher_.adjust(*batch_, readout, adjusted);
        token = sample(adjusted, batcher_.slot(row.slot).sampling(), readout.position);
      }
      batch_->results[i] = readout.top_logprobs == kNoLogprobs ? ScoredToken{.token = token}
                                                               : score(logits, token, readout.top_logprobs);
    }
  }

  const Program& program_;
  StepCheck check_;
  Weights weights_;
  Batcher batcher_;
  std::map<const void*, std::map<int, Page>> kv_caches_, window_caches_;             // by op and page
  std::map<const op::GatedDelta*, std::map<int, DeltaState>> delta_states_;          // by slot
  std::map<const op::GatedDelta*, std::map<int, DeltaState>> states_before_drafts_;  // by row
  std::map<int, Row> carried_;

  Batch* batch_ = nullptr;
  std::vector<StepRow> rows_;
  bool awaits_masks_ = false;
  Plan plan_;
  std::vector<double> seconds_;
  std::deque<std::vector<ScoredToken>> results_;
  std::deque<Row> vectors_;
  Row collected_vectors_;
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
    for (const Op* op : all_ops(program)) {
      for (const Matrix* matrix : matrices_of(*op)) {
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
