#include "ops/harness/layers.h"

namespace sluice::test {

Value add_attention(Builder& b, Value x, const Storage& storage, const op::Attention::Shape& shape) {
  const int hidden = b.program.info(x).width;
  const Value qkv = b.linear(b.normed(x), b.matrix(storage, qkv_width(shape), hidden), Role::attention_activation);
  op::Attention attention = b.attention(qkv, shape);
  attention.score_scale /= 2;
  return b.add_linear(x, {b.add(attention)}, b.matrix(storage, hidden, shape.heads * shape.head_dim, 2));
}

Value add_delta(Builder& b, Value x, const Storage& storage, const op::GatedDelta::Shape& shape) {
  const int hidden = b.program.info(x).width;
  const int width = shape.value_heads * shape.value_dim;
  const std::vector<Value> inputs =
      b.linears(b.normed(x), {{{b.matrix(storage, shape.channels(), hidden)}, Role::gdn_input},
                              {{b.matrix(storage, width, hidden)}, Role::gdn_output},
                              {{b.matrix(kBf16, 2 * shape.value_heads, hidden)}, Role::gdn_gates}});
  return b.add_linear(x, {b.add(b.gated_delta(inputs, shape))}, b.matrix(storage, hidden, width, 2));
}

Value add_moe(Builder& b, Value x, const Storage& storage) {
  const int hidden = b.program.info(x).width;
  op::Moe moe{.input = b.normed(x), .router = b.matrix(kBf16, 8, hidden), .top_k = 8, .residual = x};
  for (int i = 0; i < moe.top_k; ++i) moe.experts.push_back(b.expert(storage, hidden, 64));
  return b.add(moe);
}

op::LatentAttention exact_latent(Builder& b, Value x, const op::LatentAttention::Shape& shape, const Storage& storage) {
  const int query_dim = shape.key_dim + shape.shared_dim;
  const std::vector<Value> inputs =
      b.linears({x}, {{{b.exact_projection(shape.heads * query_dim)}, Role::attention_activation},
                      {{b.exact_projection(shape.cached())}, Role::attention_activation}});
  return {.queries = inputs[0],
          .latent = inputs[1],
          .shape = shape,
          .norm = b.norm(shape.latent_dim),
          .expand = b.matrix(storage, shape.heads * (shape.key_dim + shape.value_dim), shape.latent_dim),
          .frequencies = b.attention({}, {.head_dim = shape.shared_dim}).frequencies,
          .interleaved = true,
          .score_scale = 2 / std::sqrt(static_cast<float>(query_dim))};
}

op::GatedDelta exact_kda(Builder& b, Value x, int heads) {
  const op::GatedDelta::Shape shape = delta_shape(heads, heads);
  const Value decays = b.linear({x}, b.exact_projection(heads * shape.key_dim), Role::gdn_gates);
  op::GatedDelta op = b.gated_delta(b.linears({x}, {{{b.exact_projection(shape.channels())}, Role::gdn_input},
                                                    {{b.exact_projection(heads * shape.value_dim)}, Role::gdn_output},
                                                    {{b.exact_projection(heads)}, Role::gdn_gates}}),
                                    shape);
  op.rule = op::GatedDelta::Rule::kda;
  op.decays = decays;
  op.dt_bias = b.random.several(heads * shape.key_dim, -3, 5);
  return op;
}

op::GatedDelta exact_mamba(Builder& b, Value x, const op::GatedDelta::Shape& shape) {
  const std::vector<Value> inputs = b.linears({x}, {{{b.exact_projection(shape.channels())}, Role::gdn_input},
                                                    {{b.exact_projection(shape.value_heads)}, Role::gdn_gates}});
  op::GatedDelta op = b.gated_delta({inputs[0], {}, inputs[1]}, shape);
  op.rule = op::GatedDelta::Rule::mamba2;
  op.norm = {};
  op.conv_bias = b.random.several(shape.channels(), -1, 0);
  op.skip = b.random.several(shape.value_heads, -40, 40);  // as large as S q
  for (float& rate : op.decay_rate) rate *= 8;
  return op;
}

}  // namespace sluice::test
