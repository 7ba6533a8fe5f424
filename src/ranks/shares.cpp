#include "ranks/shares.h"

#include <algorithm>

#include "runtime/traffic.h"

namespace sluice::ranks {
namespace {

class Declarations {
 public:
  Declarations(const Program& program, const Share& share) : program_(program), share_(share) {}

  Columns take() { return std::move(columns_); }

  void operator()(const op::SwiGlu& glu) { declare(glu.output, {share_.of(glu.up.rows, "columns of an MLP")}); }

  // The first half of an MLP without a gate.
  void operator()(const op::Linear& linear) {
    const op::Linear::Output& output = linear.outputs.front();
    if (linear.outputs.size() > 1 || output.activation == Activation::none || !only_projected(output.value)) return;
    declare(output.value, {share_.of(program_.info(output.value).width, "columns of an MLP")});
  }

  void operator()(const op::Attention& attention) {
    const op::Attention::Shape& shape = attention.shape;
    const Run heads = heads_of(attention, share_).own;
    const int query = shape.gated ? 2 * shape.head_dim : shape.head_dim;
    Runs qkv{heads.times(query)};
    if (attention.stores) {
      for (const Run& run : keys_and_values(attention)) qkv.push_back(run.after(shape.heads * query));
    }
    declare(attention.qkv, qkv);
    declare(attention.output, {heads.times(shape.head_dim)});
  }

  void operator()(const op::Store& store) {
    declare(store.kv, keys_and_values(std::get<op::Attention>(program_.drafter->pass[store.attention].kind)));
  }

  // Every rank has the whole latent, as every head reads it.
  void operator()(const op::LatentAttention& attention) {
    const Run heads = heads_of(attention, share_);
    declare(attention.queries, {heads.times(attention.shape.key_dim + attention.shape.shared_dim)});
    declare(attention.output, {heads.times(attention.shape.value_dim)});
  }

  void operator()(const op::GatedDelta& delta) {
    using Rule = op::GatedDelta::Rule;
    const op::GatedDelta::Shape& shape = delta.shape;
    const Heads heads = heads_of(delta, share_);
    const Run keys = heads.shared.times(shape.key_dim), values = heads.own.times(shape.value_dim);
    const int key_width = shape.key_heads * shape.key_dim;
    declare(delta.qkv, {keys, keys.after(key_width), values.after(2 * key_width)});
    declare(delta.gates,
            delta.rule == Rule::gdn ? Runs{heads.own, heads.own.after(shape.value_heads)} : Runs{heads.own});
    if (delta.rule != Rule::mamba2) declare(delta.z, {values});
    if (delta.rule == Rule::kda) declare(delta.decays, {heads.own.times(shape.key_dim)});
    declare(delta.output, {values});
  }

  void operator()(const auto& /*other*/) {}

  void pass_on(const op::Norm& norm) {
    auto found = columns_.find(columns_.contains(norm.source.id) ? norm.source.id : norm.output.id);
    if (found == columns_.end() && norm.factor &&
        program_.info(*norm.factor).width == program_.info(norm.source).width) {
      found = columns_.find(norm.factor->id);
    }
    if (found == columns_.end()) return;
    Runs runs = found->second;
    for (const Value value : {norm.source, norm.output}) declare(value, runs);
    for (Run& run : runs) run = run.after(norm.first_factor);
    if (norm.factor) declare(*norm.factor, runs);
  }

 private:
  void declare(Value value, const Runs& runs) {
    if (columns_.emplace(value.id, runs).first->second != runs) {
      fail("--tensor-parallel-size is not supported for this model: two of its ops split one value in different ways");
    }
  }

  Runs keys_and_values(const op::Attention& attention) const {
    const Run keys = heads_of(attention, share_).shared.times(attention.shape.head_dim);
    return {keys, keys.after(attention.shape.kv_heads * attention.shape.head_dim)};
  }

  bool only_projected(Value value) const {
    return std::ranges::all_of(all_ops(program_), [&](const Op* op) {
      const auto* linear = std::get_if<op::Linear>(&op->kind);
      const bool projects = linear != nullptr && linear->input.value == value && !linear->input.norm;
      return projects || std::ranges::count(inputs_of(*op), value) == 0;
    });
  }

  const Program& program_;
  Share share_;
  Columns columns_;
};

}  // namespace

Run overlap(const Run& run, const Run& within) {
  const int first = std::max(run.first, within.first);
  return {first - within.first, std::max(std::min(run.end(), within.end()) - first, 0)};
}

std::vector<float> pick(const std::vector<float>& elements, const Runs& runs, int width) {
  std::vector<float> picked;
  for (const Run& run : runs) {
    const Run part = overlap(run.times(width), {0, static_cast<int>(elements.size())});
    if (part.count > 0) picked.insert(picked.end(), elements.begin() + part.first, elements.begin() + part.end());
  }
  return picked;
}

Run Share::of(int total, std::string_view what) const {
  if (total % count != 0) throw Indivisible(format("it does not divide the {} {}", total, what));
  return Run{index, 1}.times(total / count);
}

Run Share::of_shared(int total, std::string_view what) const {
  return count % total == 0 ? Run{index / (count / total), 1} : of(total, what);
}

Heads heads_of(const op::Attention& attention, const Share& share) {
  return {share.of(attention.shape.heads, "attention heads"), share.of_shared(attention.shape.kv_heads, "KV heads")};
}

Heads heads_of(const op::GatedDelta& delta, const Share& share) {
  return {share.of(delta.shape.value_heads, "value heads of the recurrent layers"),
          share.of_shared(delta.shape.key_heads, "key heads of the recurrent layers")};
}

Run heads_of(const op::LatentAttention& attention, const Share& share) {
  return share.of(attention.shape.heads, "attention heads");
}

Columns columns_of(const Program& program, const Share& share) {
  Declarations declarations(program, share);
  const std::vector<const Op*> ops = all_ops(program);
  for (const Op* op : ops) std::visit(declarations, op->kind);
  const auto pass_on = [&](const Op* op) {
    if (const auto* norm = std::get_if<op::Norm>(&op->kind)) declarations.pass_on(*norm);
  };
  std::for_each(ops.begin(), ops.end(), pass_on);
  std::for_each(ops.rbegin(), ops.rend(), pass_on);
  return declarations.take();
}

}  // namespace sluice::ranks
