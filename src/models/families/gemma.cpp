// Gemma 2, 3 and 4: a norm on each side of every block, and mostly sliding attention.
#include <cmath>
#include <map>
#include <numbers>

#include "models/stack.h"

namespace sluice::models {
namespace {

float inverse_root(double x) { return static_cast<float>(1 / std::sqrt(x)); }

void common(Stack& s, const Config& c, bool zero_centred) {
  // Attention between the tokens of an image does not concern text.
  if (!c.equals("use_bidirectional_attention", R"("vision")")) c.forbid("use_bidirectional_attention");
  for (const char* prefix : {"", "model."}) {
    for (const char* part : {"vision_tower", "multi_modal_projector", "embed_vision", "audio_tower", "embed_audio"}) {
      (s.source.root / (prefix + std::string(part))).skip();
    }
  }
  if (s.body.path() == "language_model.model") s.head.weights = s.source.root / "language_model.lm_head";
  s.attention.norm = s.norm = nn::Norm::Options::rms(c, zero_centred);
  s.norms = {"input_layernorm", "post_attention_layernorm", "pre_feedforward_layernorm", "post_feedforward_layernorm"};
  s.head.table_gain = 1 / inverse_root(c.size("hidden_size"));
  s.head.soft_cap = static_cast<float>(c.positive("final_logit_softcapping", 0));
  s.score_scale = inverse_root(c.positive("query_pre_attn_scalar", 256));
}

void gemma2(Stack& s, const Config& c) {
  common(s, c, /*zero_centred=*/true);
  s.score_cap = static_cast<float>(c.positive("attn_logit_softcapping", 0));
  s.usually_slides = [](int layer) { return layer % 2 == 0; };
}

void later(Stack& s, const Config& c, bool zero_centred) {
  common(s, c, zero_centred);
  c.forbid("attn_logit_softcapping");
  s.attention.qk_norm = nn::Attention::QkNorm::shared;
  s.usually_slides = [period = c.count("sliding_window_pattern", 6)](int layer) { return (layer + 1) % period != 0; };
}

void gemma3(Stack& s, const Config& c) {
  later(s, c, /*zero_centred=*/true);
  s.vary = [](nn::Attention::Variant& attention, int) { attention.rope.local = attention.slides; };
}

// Full layers have wider heads, and may have fewer of them for keys, which are then the values too.
void vary_fourth(nn::Attention::Variant& attention, const Config& c, int layer) {
  if (layer + 1 == c.count("num_hidden_layers")) attention.slides = false;
  attention.rope.local = attention.slides;
  attention.keys_are_values = !attention.slides && c.flag("attention_k_eq_v", false);
  if (!c.has("per_layer_config")) {
    if (!attention.slides) attention.head_dim = c.count("global_head_dim", 512);
    if (attention.keys_are_values && c.has("num_global_key_value_heads")) {
      attention.kv_heads = c.count("num_global_key_value_heads");
    }
    return;
  }
  for (const auto& [number, own] : c.child("per_layer_config").children()) {
    if (number.substr(std::min(number.find_first_not_of('0'), number.size() - 1)) != std::to_string(layer)) continue;
    own.allow_only({"head_dim", "num_key_value_heads"});
    if (own.has("head_dim")) attention.head_dim = own.count("head_dim");
    if (own.has("num_key_value_heads")) attention.kv_heads = own.count("num_key_value_heads");
  }
}

// For each layer, a few columns from the token's embedding and from a second table.
nn::Tensor per_layer_inputs(const Stack& s, const Config& c, nn::Tensor x) {
  const int layers = c.count("num_hidden_layers"), each = c.count("hidden_size_per_layer_input");
  const int vocab = c.size("vocab_size_per_layer_input");
  if (vocab < c.size("vocab_size")) c.refuse("vocab_size_per_layer_input", "it must cover vocab_size");
  constexpr float kHalf = 1 / std::numbers::sqrt2_v<float>;
  const nn::Tensor projected = evaluate(nn::Linear{s.body / "per_layer_model_projection", layers * each}({x}));
  const nn::Embedding table{s.body / "embed_tokens_per_layer", vocab, layers * each, kHalf / inverse_root(each)};
  const nn::Norm norm{s.body / "per_layer_projection_norm", s.norm};
  // The projection is to be divided by the root of the width first, which only the epsilon can tell.
  op::Norm sum{.source = projected.value,
               .groups = std::vector(layers, each),
               .eps = s.norm.eps * static_cast<float>(x.width()),
               .scale = nn::repeated(norm.scale({each}), layers)};
  nn::multiply(sum.scale, kHalf);
  return evaluate(table(*x.program), Role::residual) +
         nn::Branch{x.program, layers * each, nn::label_of(norm.weights), sum};
}

// The experts run beside the dense block.
nn::Tensor with_experts(const Stack& s, const Config& c, const Weights& layer, nn::Tensor x, nn::Branch dense) {
  const auto norm = [&](std::string_view name) { return nn::Norm{layer / name, s.norm}; };
  const nn::Tensor first = evaluate(norm("post_feedforward_layernorm_1")(std::move(dense)), Role::residual);
  nn::Moe moe = nn::Moe::from(layer, c, /*renormalise=*/true);
  moe.gains = (layer / "router.per_expert_scale").vector({{moe.experts}, 0.9F, 1.1F});
  op::RmsNorm before_router{(layer / "router.scale").vector({{x.width()}, 30, 40}), s.norm.eps};
  nn::multiply(before_router.scale, inverse_root(x.width()));
  const nn::Tensor scores = moe.route(layer / "router.proj", {x, before_router});
  nn::Branch sparse = moe(norm("pre_feedforward_layernorm_2")(x), scores);
  sparse.label = nn::label_of(layer / "experts");
  return first + norm("post_feedforward_layernorm_2")(std::move(sparse));
}

Trunk gemma4(const Source& source) {
  const Config& c = source.text;
  Stack s(source);
  later(s, c, /*zero_centred=*/false);
  s.score_scale = 1;
  s.attention.normalises_values = true;
  s.vary = [&](nn::Attention::Variant& attention, int layer) { vary_fourth(attention, c, layer); };
  const int layers = c.count("num_hidden_layers"), first_borrower = layers - c.number("num_kv_shared_layers", 0);
  const int extra = c.number("hidden_size_per_layer_input", 0);

  nn::Tensor x = s.embed();
  const nn::Tensor extras = extra > 0 ? per_layer_inputs(s, c, x) : nn::Tensor{};
  std::map<bool, int> lenders;  // the last full and the last sliding op with a cache
  for (int i = 0; i < layers; ++i) {
    const Weights layer = s.body / "layers" / i;
    const auto norm = [&](std::string_view name) { return nn::Norm{layer / name, s.norm}; };
    nn::Attention attention = s.attention_of(layer, i);
    nn::Mlp mlp = nn::Mlp::from(layer / "mlp", c);
    const bool slides = attention.variant.slides;
    if (i >= first_borrower) {
      const auto lender = lenders.find(slides);
      if (lender == lenders.end()) c.refuse("num_kv_shared_layers", "an earlier layer of each kind must have a cache");
      const op::Attention::Shape& lent = std::get<op::Attention>(source.program.ops[lender->second].kind).shape;
      if (lent.head_dim != attention.op.shape.head_dim || lent.kv_heads != attention.op.shape.kv_heads) {
        c.refuse("per_layer_config", "layers that share a cache must have the same heads");
      }
      attention.op.cache_of = lender->second;
      attention.op.stores = false;
      for (const char* part : {"k_proj", "v_proj", "k_norm"}) (attention.weights / part).skip();
      if (c.flag("use_double_wide_mlp", false)) mlp.inner *= 2;
    }
    x = x + norm(s.norms.post_mix)(attention(norm(s.norms.pre_mix)(x)));
    if (i < first_borrower) lenders[slides] = nn::last_attention(source.program);

    nn::Branch dense = mlp(norm(s.norms.pre_feed_forward)(x));
    const bool sparse = c.flag("enable_moe_block", false);
    x = x + norm(s.norms.post_feed_forward)
                .branch(sparse ? with_experts(s, c, layer, x, std::move(dense)) : evaluate(std::move(dense)));
    if (extra > 0) {
      const nn::Tensor gates = evaluate(nn::Linear{layer / "per_layer_input_gate", extra}({x}), Role::activation);
      const nn::Tensor gated =
          nn::gate(nn::label_of(layer / "per_layer_input"), mlp.activation, gates, extras, i * extra);
      x = x + norm("post_per_layer_input_norm")(nn::Linear{layer / "per_layer_projection", x.width()}({gated}));
    }

    // A layer's result is multiplied by a number of its own.
    auto& last = std::get<op::Norm>(source.program.ops.back().kind);
    last.residual_gain = (layer / "layer_scalar").vector({{1}, 1, 1}).front();
    nn::multiply(last.scale, last.residual_gain);
  }
  return s.finish(x);
}

}  // namespace

Families gemma() {
  const std::vector<Config::Spelling> keys{{"hidden_act", "hidden_activation"},
                                           {"num_experts_per_tok", "top_k_experts"}};
  return {{{"Gemma2ForCausalLM"},
           stacked(gemma2),
           R"({"tie_word_embeddings": true, "hidden_activation": "gelu_pytorch_tanh", "head_dim": 256,
               "sliding_window": 4096, "final_logit_softcapping": 30, "attn_logit_softcapping": 50})",
           keys},
          // The configs of Gemma 3's larger releases state only what differs from these.
          {{"Gemma3ForCausalLM", "Gemma3ForConditionalGeneration"},
           stacked(gemma3),
           R"({"tie_word_embeddings": true, "hidden_activation": "gelu_pytorch_tanh", "head_dim": 256,
               "sliding_window": 4096, "vocab_size": 262208, "num_attention_heads": 8, "num_key_value_heads": 4,
               "max_position_embeddings": 131072, "rope_theta": 1e6, "rope_local_base_freq": 1e4})",
           keys},
          {{"Gemma4ForCausalLM", "Gemma4ForConditionalGeneration"},
           gemma4,
           R"({"tie_word_embeddings": true, "hidden_activation": "gelu_pytorch_tanh", "head_dim": 256,
               "sliding_window": 512, "hidden_size_per_layer_input": 256, "vocab_size_per_layer_input": 262144,
               "rope_parameters": {"sliding_attention": {"rope_theta": 1e4}, "full_attention": {
                   "rope_type": "proportional", "partial_rotary_factor": 0.25, "rope_theta": 1e6}}})",
           keys}};
}

}  // namespace sluice::models
