#include "models/stack.h"

#include "base/format.h"

namespace sluice::models {

Stack::Stack(const Source& from)
    : source(from),
      body(from.body({"model", "model.language_model", "language_model.model", ""})),
      head{from.root / "lm_head", from.tied()},
      norm(nn::Norm::Options::rms(from.text)),
      attention{.norm = norm, .rope = {.context = from.context}},
      feed_forward([config = from.text](const Weights& layer, int) { return nn::Mlp::from(layer / "mlp", config); }) {}

void Stack::use_experts(const std::function<nn::Moe(const Weights& layer)>& experts) {
  feed_forward = [experts, dense = feed_forward, config = source.text](const Weights& layer, int index) {
    return nn::has_experts(config, index) ? experts(layer) : dense(layer, index);
  };
}

nn::Tensor Stack::embed() const {
  const nn::Embedding tokens{body / "embed_tokens", source.text.size("vocab_size"), source.text.size("hidden_size"),
                             head.table_gain};
  return evaluate(tokens(source.program), Role::residual);
}

nn::Attention Stack::attention_of(const Weights& layer, int index) const {
  nn::Attention::Variant variant = attention;
  variant.slides = nn::slides(source.text, index, usually_slides(index));
  if (vary) vary(variant, index);
  nn::Attention block(layer / "self_attn", source.text, variant);
  block.op.score_scale = score_scale.value_or(block.op.score_scale);
  block.op.causal = source.text.flag("is_causal", true);
  if (!block.op.causal && variant.slides) source.text.refuse("is_causal", "Sluice has only causal sliding windows");
  block.op.soft_cap = score_cap;
  return block;
}

nn::Layer Stack::layer(const Weights& weights, int index) const {
  const auto named = [&](std::string_view name) {
    return name.empty() ? std::nullopt : std::optional(nn::Norm{weights / name, norm});
  };
  return {.pre_mix = named(norms.pre_mix),
          .mix = mix ? mix(weights, index) : attention_of(weights, index),
          .post_mix = named(norms.post_mix),
          .pre_feed_forward = named(norms.pre_feed_forward),
          .feed_forward = feed_forward(weights, index),
          .post_feed_forward = named(norms.post_feed_forward)};
}

Trunk Stack::finish(nn::Tensor x) const { return {nn::Norm{body / "norm", norm}(x), head}; }

Trunk Stack::record() const {
  const int count = source.text.count("num_hidden_layers");
  const int used = source.layers > 0 ? source.layers : count;
  if (used > count) source.text.refuse("num_hidden_layers", sluice::format("{} are needed", used));
  nn::Tensor x = embed();
  for (int i = 0; i < used; ++i) {
    const Weights weights = body / "layers" / i;
    x = layer(weights, i)(x);
    if (i >= deepstack) continue;
    x = x + nn::Branch{x.program, x.width(), nn::label_of(weights / "deepstack"), op::Features{(i + 1) * x.width()}};
  }
  // DeepSeek's and GLM's layers for multi-token prediction follow the model's.
  const int extra = std::min(source.text.number("num_nextn_predict_layers", 0), Config::kMaxCount);
  for (int i = used; i < count + extra; ++i) (body / "layers" / i).skip();
  if (source.layers == 0) return finish(x);
  (body / "norm").skip();
  head.weights.skip();
  return {{x}};
}

std::function<Trunk(const Source&)> stacked(const std::function<void(Stack&, const Config&)>& change) {
  return [change](const Source& source) {
    Stack stack(source);
    change(stack, source.text);
    return stack.record();
  };
}

}  // namespace sluice::models
