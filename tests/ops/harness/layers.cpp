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

}  // namespace sluice::test
