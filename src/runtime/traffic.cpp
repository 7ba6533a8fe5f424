#include "runtime/traffic.h"

#include <cmath>
#include <set>
#include <utility>

#include "base/overloaded.h"

namespace sluice {
namespace {

using Values = std::vector<Value>;
using Expert = op::Moe::Expert;

constexpr std::array kExpertParts{&Expert::gate, &Expert::up, &Expert::down};

int64_t kv_elements(const op::Attention& attention) {
  return int64_t{2} * attention.shape.kv_heads * attention.shape.head_dim;
}

int64_t conv_elements(const op::GatedDelta& delta) {
  return int64_t{delta.shape.channels()} * (delta.shape.conv_width - 1);
}

int64_t ssm_elements(const op::GatedDelta& delta) {
  return int64_t{delta.shape.value_heads} * delta.shape.value_dim * delta.shape.key_dim;
}

// Each of those that are there, once.
Values distinct(std::initializer_list<std::optional<Value>> candidates) {
  Values values;
  for (const std::optional<Value>& value : candidates) {
    if (value && value->id >= 0 && std::ranges::count(values, *value) == 0) values.push_back(*value);
  }
  return values;
}

std::span<Matrix Expert::*const> parts_of(const op::Moe& moe) {
  return std::span(kExpertParts).subspan(moe.gated ? 0 : 1);
}

}  // namespace

Values inputs_of(const Op& op) {
  return std::visit(Overloaded{[](const op::Embed& embed) { return distinct({embed.residual}); },
                               [](const op::Features& features) { return distinct({features.residual}); },
                               [](const op::Norm& norm) {
                                 return distinct({norm.source, norm.factor, norm.residual});
                               },
                               [](const op::Linear& linear) {
                                 return distinct({linear.input.value, linear.residual});
                               },
                               [](const op::Moe& moe) {
                                 return distinct({moe.input.value, moe.residual, moe.scores});
                               },
                               [](const op::Attention& attention) { return Values{attention.qkv}; },
                               [](const op::LatentAttention& attention) {
                                 return Values{attention.queries, attention.latent};
                               },
                               [](const op::GatedDelta& delta) {
                                 return distinct({delta.qkv, delta.z, delta.gates, delta.decays});
                               },
                               [](const op::Collective& sum) {
                                 return distinct({sum.input, sum.residual});
                               },
                               [](const op::Pool& pool) { return pool.sources; },
                               [](const op::Convolution& filter) {
                                 return distinct({filter.input, filter.residual});
                               },
                               [](const op::GroupNorm& norm) { return Values{norm.input}; },
                               [](const op::Snake& snake) { return Values{snake.input}; },
                               [](const op::Join& join) { return Values{join.hidden.value}; },
                               [](const op::Store& store) { return Values{store.kv}; },
                               [](const auto& other) { return Values{other.input.value}; }},
                    op.kind);
}

Values outputs_of(const Op& op) {
  Values values;
  std::visit(Overloaded{[&](const op::Linear& linear) {
                          for (const op::Linear::Output& output : linear.outputs) values.push_back(output.value);
                        },
                        [&](const op::Collective& sum) { values = distinct({sum.output}); }, [](const op::Head&) {},
                        [](const op::Pool&) {}, [](const op::Store&) {},
                        [&](const auto& other) { values.push_back(other.output); }},
             op.kind);
  return values;
}

std::vector<const Matrix*> matrices_of(const Op& op) {
  std::vector<const Matrix*> all;
  std::visit(Overloaded{[&](const op::Embed& embed) { all.push_back(&embed.table); },
                        [&](const op::Linear& linear) {
                          for (const op::Linear::Output& output : linear.outputs) {
                            for (const Matrix& shard : output.shards) all.push_back(&shard);
                          }
                        },
                        [&](const op::SwiGlu& glu) {
                          all = {&glu.gate, &glu.up};
                        },
                        [&](const op::Moe& moe) {
                          const auto add_expert = [&](const Expert& expert) {
                            for (const auto part : parts_of(moe)) all.push_back(&(expert.*part));
                          };
                          if (!moe.scores) all.push_back(&moe.router);
                          for (const Expert& expert : moe.experts) add_expert(expert);
                          if (moe.shared) add_expert(*moe.shared);
                          if (moe.shared_gate) all.push_back(&*moe.shared_gate);
                        },
                        [&](const op::LatentAttention& attention) { all.push_back(&attention.expand); },
                        [&](const op::Head& head) { all.push_back(&head.weight); },
                        [&](const op::Join& join) { all.push_back(&join.table); }, [](const auto&) {}},
             op.kind);
  return all;
}

StepShape shape_of(const Step& step) {
  StepShape shape{.readouts = static_cast<int>(step.readouts.size())};
  int64_t positions = 0;
  for (const Step::Sequence& sequence : step.sequences) {
    (sequence.decodes() ? shape.decode_rows : shape.prefill_rows) += sequence.rows;
    shape.draft_rows += sequence.drafts;
    shape.drafted = std::max(shape.drafted, sequence.drafted);
    positions += sequence.position;
  }
  if (!step.sequences.empty()) shape.context = static_cast<int>(positions / std::ssize(step.sequences));
  return shape;
}

std::vector<StepShape> pass_shapes(const Program& program, const StepShape& shape) {
  if (!program.drafter || shape.drafted == 0) return {};
  StepShape pass{.decode_rows = shape.decodes(), .readouts = shape.decodes(), .context = shape.context};
  if (!program.drafter->mask_token) return {static_cast<size_t>(shape.drafted), pass};
  pass.draft_rows = pass.readouts = shape.decodes() * shape.drafted;
  pass.decode_rows += pass.draft_rows;
  return {pass};
}

std::vector<const Op*> all_ops(const Program& program) {
  std::vector<const Op*> all;
  for (const Op& op : program.ops) all.push_back(&op);
  if (!program.drafter) return all;
  for (const Op& op : program.drafter->pass) all.push_back(&op);
  for (const Op& op : program.drafter->upkeep) all.push_back(&op);
  return all;
}

double expected_experts(const op::Moe& moe, int rows) {
  const double routed = moe.routed_experts();
  return static_cast<double>(moe.experts.size()) * (1 - std::pow(1 - moe.top_k / routed, rows));
}

MemoryNeeds stored_bytes(const Program& program, const Precision& precision) {
  MemoryNeeds needs;
  std::set<std::string_view> counted;
  int64_t carried = 0;
  const int64_t per_element = int64_t{kPageTokens} * size_of(precision[Role::kv_cache]);  // of a page
  for (const Op* each : all_ops(program)) {
    const Op& op = *each;
    for (const Matrix* matrix : matrices_of(op)) {
      if (counted.insert(matrix->name).second) needs.weights += matrix->bytes();
    }
    if (const auto* join = std::get_if<op::Join>(&op.kind)) carried = program.info(join->hidden.value).width;
    if (const auto* attention = std::get_if<op::Attention>(&op.kind)) {
      if (attention->cache_of) continue;
      (attention->window_pages ? needs.per_window_page : needs.per_page) += kv_elements(*attention) * per_element;
    } else if (const auto* latent = std::get_if<op::LatentAttention>(&op.kind)) {
      needs.per_page += latent->shape.cached() * per_element;
    } else if (const auto* delta = std::get_if<op::GatedDelta>(&op.kind)) {
      needs.per_slot += conv_elements(*delta) * size_of(precision[Role::conv_state]) +
                        ssm_elements(*delta) * size_of(precision[Role::ssm_state]);
    }
  }
  needs.per_slot += carried * size_of(precision[Role::linear_input]);
  return needs;
}

Tally& Tally::moves(Role role, int64_t elements, bool written) {
  launch_.traffic.push_back({role, precision_[role], elements * size_of(precision_[role]), written});
  return *this;
}

Tally& Tally::looks_up(const Matrix& table) {
  launch_.weights.push_back(table.name);
  launch_.weight_bytes += table.bytes() / table.rows * shape_.rows();
  return *this;
}

Tally& Tally::multiplies(const Matrix& matrix, int rows) {
  launch_.weights.push_back(matrix.name);
  launch_.weight_bytes += matrix.bytes();
  launch_.flops += 2.0 * rows * matrix.rows * matrix.cols;
  return *this;
}

Tally& Tally::multiplies(const op::Moe& moe, Matrix Expert::*part) {
  const Matrix& matrix = moe.experts.front().*part;
  multiplies(matrix, static_cast<int>(std::ssize(moe.experts) * shape_.rows() * moe.top_k / moe.routed_experts()));
  launch_.weight_bytes +=
      std::llround((expected_experts(moe, shape_.rows()) - 1) * static_cast<double>(matrix.bytes()));
  return *this;
}

Tally& Tally::extends_cache(const op::Attention& attention) {
  return attention.stores ? writes(Role::kv_cache, shape_.rows() * kv_elements(attention)) : *this;
}

Tally& Tally::extends_cache(const op::LatentAttention& attention) {
  return writes(Role::kv_cache, int64_t{shape_.rows()} * attention.shape.cached());
}

// A position has `cached` elements, and meeting it takes a row `products` multiply-adds.
Tally& Tally::attends(int window, bool causal, int64_t cached, int64_t products) {
  const auto seen = [&](double keys) { return window > 0 ? std::min<double>(keys, window) : keys; };
  const double own = causal ? (shape_.prefill_rows + 1.0) / 2 : shape_.prefill_rows;
  const double pairs =
      shape_.decode_rows * seen(shape_.context + 1.0) + shape_.prefill_rows * seen(shape_.context + own);
  launch_.flops += 2 * pairs * static_cast<double>(products);
  const int earlier = window > 0 ? std::min(shape_.context, window - 1) : shape_.context;
  return reads(Role::kv_cache, (sequences() * earlier + shape_.rows()) * cached);
}

Tally& Tally::attends(const op::Attention& attention) {
  return attends(attention.window, attention.causal, kv_elements(attention),
                 int64_t{2} * attention.shape.heads * attention.shape.head_dim);
}

Tally& Tally::attends(const op::LatentAttention& attention) {
  const op::LatentAttention::Shape& shape = attention.shape;
  return attends(0, true, shape.cached(), int64_t{shape.heads} * (shape.cached() + shape.latent_dim));
}

Tally& Tally::convolves(const op::GatedDelta& delta) {
  launch_.flops += 2.0 * shape_.rows() * delta.shape.channels() * delta.shape.conv_width;
  const int64_t elements = sequences() * conv_elements(delta);
  return reads(Role::conv_state, elements).writes(Role::conv_state, elements);
}

Tally& Tally::recurs(const op::GatedDelta& delta) {
  // S k, the update and S q each take one multiply-add for every element of the state.
  launch_.flops += 6.0 * shape_.rows() * static_cast<double>(ssm_elements(delta));
  const int64_t elements = sequences() * ssm_elements(delta);
  return reads(Role::ssm_state, elements).writes(Role::ssm_state, elements);
}

Tally& Tally::runs(const Op& op) {
  if (const auto* head = std::get_if<op::Head>(&op.kind)) {
    return reads(program_.info(head->input.value).role, int64_t{shape_.readouts} * head->weight.cols)
        .multiplies(head->weight, shape_.readouts)
        .writes(Role::logits, int64_t{shape_.readouts} * head->weight.rows);
  }
  for (const Value value : inputs_of(op)) reads(value);
  std::visit(Overloaded{[&](const op::Embed& embed) { looks_up(embed.table); },
                        [&](const op::Join& join) { looks_up(join.table); },
                        [&](const op::Store& store) { writes(Role::kv_cache, elements(store.kv)); },
                        [&](const op::Attention& attention) { extends_cache(attention).attends(attention); },
                        [&](const op::LatentAttention& attention) {
                          multiplies(attention.expand).extends_cache(attention).attends(attention);
                        },
                        [&](const op::GatedDelta& delta) { convolves(delta).recurs(delta); },
                        [&](const op::Convolution& filter) {
                          launch_.weight_bytes += std::ssize(filter.weights) * size_of(DType::f32);
                          launch_.flops += 2.0 * static_cast<double>(elements(filter.output)) * filter.reach();
                        },
                        [&](const op::Moe& moe) {
                          if (!moe.scores) multiplies(moe.router);
                          if (moe.shared_gate) multiplies(*moe.shared_gate);
                          for (const auto part : parts_of(moe)) {
                            multiplies(moe, part);
                            if (moe.shared) multiplies((*moe.shared).*part);
                          }
                        },
                        [&](const auto&) {
                          for (const Matrix* matrix : matrices_of(op)) multiplies(*matrix);
                        }},
             op.kind);
  for (const Value value : outputs_of(op)) writes(value);
  return *this;
}

Launch Tally::launch(std::string kernel, std::string label) const {
  Launch result = launch_;
  result.kernel = std::move(kernel);
  result.label = std::move(label);
  return result;
}

}  // namespace sluice
