#include "ranks/tensor_split.h"

#include <algorithm>
#include <functional>
#include <utility>

#include "ranks/shares.h"
#include "runtime/traffic.h"
#include "tensor/slices.h"

namespace sluice::ranks {
namespace {

constexpr int kVocabularyUnit = 64;

// A GPU multiplies an expert in tiles of 64 columns. Ranks get whole ones, if need be not equally many. Memory is
// sized for the first, so none gets more.
Run expert_columns(int width, const Share& share) {
  constexpr int kTile = 64;
  const int tiles = width / kTile;
  if (width % kTile != 0 || tiles < share.count) return share.of(width, "columns of an expert");
  const auto start = [&](int index) { return ceil_div(index * tiles, share.count); };
  return Run{start(share.index), start(share.index + 1) - start(share.index)}.times(kTile);
}

int width_of(const Runs& runs) {
  int width = 0;
  for (const Run& run : runs) width += run.count;
  return width;
}

Matrix rows(const Matrix& matrix, const Run& run) {
  return run.count == matrix.rows ? matrix : row_slice(matrix, run.first, run.count);
}

// Each `split` changes a copy of an op into the member's.
class Splitter {
 public:
  Splitter(const Program& whole, std::shared_ptr<Group> group, bool expert_parallel)
      : part_(whole),
        group_(std::move(group)),
        share_{group_->rank, group_->size},
        columns_(columns_of(whole, share_)),
        expert_parallel_(expert_parallel) {
    for (const auto& [id, runs] : columns_) part_.values[id].width = width_of(runs);
    rewrite(part_.ops);
    if (!part_.drafter) return;
    rewrite(part_.drafter->pass);
    pass_places_ = places_;
    rewrite(part_.drafter->upkeep);
  }

  Program take() { return std::move(part_); }

 private:
  void rewrite(std::vector<Op>& ops) {
    places_.clear();
    for (Op& op : std::exchange(ops, {})) {
      op_ = &op;
      places_.push_back(static_cast<int>(ops.size()));
      std::visit([this](auto& kind) { this->split(kind); }, op.kind);
      const std::string label = op.label;
      ops.push_back(std::move(op));
      if (sum_) ops.push_back({label, *std::exchange(sum_, std::nullopt)});
    }
  }

  [[noreturn]] void refuse(std::string_view cause) const {
    fail("--tensor-parallel-size is not supported for this model: {} {}. Use --pipeline-parallel-size", op_->label,
         cause);
  }

  const Runs* runs_of(Value value) const {
    const auto found = columns_.find(value.id);
    return found == columns_.end() ? nullptr : &found->second;
  }

  void need_whole(const std::optional<Value>& value) const {
    if (value && runs_of(*value) != nullptr) refuse("needs all heads at once");
  }

  // Makes `output` a term, and has the Collective after this op write what it did.
  void add_up(Value& output, std::optional<Value>& residual) {
    for (const std::optional<Value>& value : {std::optional(output), residual}) need_whole(value);
    const Value term = part_.add_value(part_.info(output).width, Role::linear_output);
    sum_ = op::Collective{
        .group = group_, .input = term, .residual = std::exchange(residual, {}), .output = std::exchange(output, term)};
  }

  // The bias of a sum is added once.
  void add_once(std::vector<float>& bias) const {
    if (share_.index > 0) std::ranges::fill(bias, 0);
  }

  // Looks at every member's columns, so that all of them refuse alike.
  // `run_of` gives a share's.
  template <typename RunOf>
  Matrix columns(const Matrix& matrix, const RunOf& run_of) const {
    for (int index = 0; index < share_.count; ++index) {
      const auto [first, count] = run_of(Share{index, share_.count});
      if (can_slice_columns(matrix, first, count)) continue;
      throw Indivisible(
          format("{} columns for each rank would cut the {} groups of {}", count, name_of(matrix.format), matrix.name));
    }
    const Run own = run_of(share_);
    return column_slice(matrix, own.first, own.count);
  }

  Matrix columns(const Matrix& matrix) const {
    return columns(matrix, [&](const Share& share) { return Run{share.index, 1}.times(matrix.cols / share.count); });
  }

  void keep_rows(op::Linear::Output& output, const Runs& runs) const {
    int first = 0;
    for (const Matrix& shard : std::exchange(output.shards, {})) {
      for (const Run& run : runs) {
        if (const Run part = overlap(run, {first, shard.rows}); part.count > 0)
          output.shards.push_back(rows(shard, part));
      }
      first += shard.rows;
    }
    output.bias = pick(output.bias, runs);
  }

  void split(op::Linear& linear) {
    const Runs* input = runs_of(linear.input.value);
    if (input == nullptr) {
      for (op::Linear::Output& output : linear.outputs) {
        const Runs* runs = runs_of(output.value);
        if (runs != nullptr) keep_rows(output, *runs);
        if (linear.residual) need_whole(output.value);
      }
      need_whole(linear.residual);
      return;
    }
    op::Linear::Output& output = linear.outputs.front();
    if (linear.input.norm || linear.outputs.size() > 1 || output.activation != Activation::none ||
        *input != Runs{share_.of(output.shards.front().cols, "columns of a projection")}) {
      need_whole(linear.input.value);
    }
    for (Matrix& shard : output.shards) shard = columns(shard);
    add_once(output.bias);
    add_up(output.value, linear.residual);
  }

  void split(op::SwiGlu& glu) const {
    need_whole(glu.input.value);
    for (Matrix* matrix : {&glu.gate, &glu.up}) *matrix = rows(*matrix, runs_of(glu.output)->front());
  }

  void split(op::Norm& norm) const {
    const Runs* runs = runs_of(norm.source);
    need_whole(norm.residual);
    if (runs == nullptr) return need_whole(norm.factor);
    if (norm.residual) need_whole(norm.source);
    int first = 0;
    for (const int width : std::exchange(norm.groups, {})) {
      int held = 0;
      for (const Run& run : *runs) held += overlap(run, {first, width}).count;
      if (held > 0 && held < width) throw Indivisible(format("{} normalises {} columns at once", op_->label, width));
      if (held > 0) norm.groups.push_back(width);
      first += width;
    }
    norm.scale = pick(norm.scale, *runs);
    norm.bias = pick(norm.bias, *runs);
    norm.first_factor = 0;
  }

  void split(op::Attention& attention) const {
    const Heads heads = heads_of(attention, share_);
    attention.shape.heads = heads.own.count;
    attention.shape.kv_heads = heads.shared.count;
    attention.sinks = pick(attention.sinks, {heads.own});
    if (attention.cache_of) attention.cache_of = places_[*attention.cache_of];
  }

  void split(op::Store& store) const { store.attention = pass_places_[store.attention]; }

  void split(op::LatentAttention& attention) const {
    need_whole(attention.latent);
    const Run heads = heads_of(attention, share_);
    attention.shape.heads = heads.count;
    attention.expand = rows(attention.expand, heads.times(attention.shape.key_dim + attention.shape.value_dim));
  }

  void split(op::GatedDelta& delta) const {
    const Heads heads = heads_of(delta, share_);
    const Runs& channels = *runs_of(delta.qkv);
    delta.conv = pick(delta.conv, channels, delta.shape.conv_width);
    delta.conv_bias = pick(delta.conv_bias, channels);
    for (std::vector<float>* of_heads : {&delta.decay_rate, &delta.dt_bias, &delta.skip}) {
      *of_heads = pick(*of_heads, {heads.own}, static_cast<int>(of_heads->size()) / delta.shape.value_heads);
    }
    delta.shape.value_heads = heads.own.count;
    delta.shape.key_heads = heads.shared.count;
  }

  void split(op::Moe::Expert& expert, bool gated) const {
    const auto inner_of = std::bind_front(expert_columns, expert.up.rows);
    const Run inner = inner_of(share_);
    if (gated) expert.gate = rows(expert.gate, inner);
    expert.up = rows(expert.up, inner);
    expert.down = columns(expert.down, inner_of);
    expert.gate_bias = pick(expert.gate_bias, {inner});
    expert.up_bias = pick(expert.up_bias, {inner});
    add_once(expert.down_bias);
  }

  // Every member routes every row, and alike, since their inputs have the same bits. So rows need not travel.
  void split(op::Moe& moe) {
    for (const std::optional<Value>& value : {std::optional(moe.input.value), moe.scores}) need_whole(value);
    if (expert_parallel_) {
      const Run own = share_.of(static_cast<int>(moe.experts.size()), "experts");
      moe.first_expert = own.first;
      moe.absent_experts = static_cast<int>(moe.experts.size()) - own.count;
      moe.experts = std::vector(moe.experts.begin() + own.first, moe.experts.begin() + own.end());
    } else {
      for (op::Moe::Expert& expert : moe.experts) split(expert, moe.gated);
    }
    if (moe.shared) split(*moe.shared, moe.gated);
    add_up(moe.output, moe.residual);
  }

  // Any other runs whole on every member.
  void split(auto& /*other*/) const {
    for (const std::vector<Value>& values : {inputs_of(*op_), outputs_of(*op_)}) {
      for (const Value value : values) need_whole(value);
    }
  }

  Program part_;
  std::shared_ptr<Group> group_;
  Share share_;
  Columns columns_;
  bool expert_parallel_;
  const Op* op_ = nullptr;
  std::optional<op::Collective> sum_;      // follows that op
  std::vector<int> places_, pass_places_;  // where each op of the current list, and of the drafter's pass, has gone
};

void split_head(std::vector<Op>& ops, const std::shared_ptr<Group>& group) {
  auto* head = std::get_if<op::Head>(&ops.back().kind);
  if (head == nullptr) return;
  const int whole = head->weight.rows, each = round_up(ceil_div(whole, group->size), kVocabularyUnit);
  if (each * (group->size - 1) >= whole) return;  // too few tokens to go round
  head->split = op::Head::Split{group, each, whole};
  head->weight = rows(head->weight, {group->rank * each, std::min(each, whole - group->rank * each)});
}

}  // namespace

Program split_layers(const Program& whole, const std::shared_ptr<Group>& group, bool expert_parallel) {
  return Splitter(whole, group, expert_parallel).take();
}

void split_heads(Program& program, const std::shared_ptr<Group>& group) {
  split_head(program.ops, group);
  if (program.drafter) split_head(program.drafter->pass, group);
}

}  // namespace sluice::ranks
