// Models that add an embedding of the position: GPT-2 and OPT, and the encoders BERT, RoBERTa and XLM-RoBERTa.
#include "models/stack.h"

namespace sluice::models {
namespace {

using By = op::Embed::By;

nn::Tensor embed_tokens(const Source& source, const Weights& table, int width) {
  return evaluate(nn::Embedding{table, source.text.size("vocab_size"), width}(source.program), Role::residual);
}

nn::Tensor add_positions(nn::Tensor x, const Weights& table, int positions, int unused) {
  return x + nn::Embedding{table, positions, x.width(), 1, By::position, unused}(*x.program);
}

// The original transformer's wiring, with a norm after each sum.
nn::Tensor normed_after(const nn::Layer& layer, nn::Tensor x) {
  x = layer.pre_mix.value().of_stream(x + layer.mix({x}));
  return layer.pre_feed_forward.value().of_stream(x + layer.feed_forward({x}));
}

Trunk gpt2(const Source& source) {
  const Config& c = source.text;
  c.forbid("add_cross_attention");
  const Weights w = source.body({"transformer", ""}, "wte");
  const auto norm = nn::Norm::Options::layer(c);
  const int width = c.size("hidden_size");
  nn::Tensor x = add_positions(embed_tokens(source, w / "wte", width), w / "wpe", c.size("max_position_embeddings"), 0);
  for (int i = 0, count = c.count("num_hidden_layers"); i < count; ++i) {
    const Weights l = w / "h" / i;
    for (const char* mask : {"attn.bias", "attn.masked_bias"}) (l / mask).skip();
    nn::Attention attention(l / "attn", c,
                            {.rotates = false, .fused = "c_attn", .output = "c_proj", .transposed = true});
    attention.bias = true;
    if (!c.flag("scale_attn_weights", true)) attention.op.score_scale = 1;
    if (c.flag("scale_attn_by_inverse_layer_idx", false)) attention.op.score_scale /= static_cast<float>(i + 1);
    const nn::Mlp mlp{
        l / "mlp", c.size("n_inner", 4 * width), nn::activation_of(c), true, {"", "c_fc", "c_proj", true}};
    x = nn::Layer{.pre_mix = {{l / "ln_1", norm}},
                  .mix = attention,
                  .pre_feed_forward = {{l / "ln_2", norm}},
                  .feed_forward = mlp}(x);
  }
  return {nn::Norm{w / "ln_f", norm}(x), nn::LmHead{source.root / "lm_head", source.tied()}};
}

Trunk opt(const Source& source) {
  const Config& c = source.text;
  if (!c.flag("layer_norm_elementwise_affine", true))
    c.refuse("layer_norm_elementwise_affine", "Sluice supports only true");
  const Weights w = source.body({"model.decoder", "decoder"});
  const auto norm = nn::Norm::Options::layer(c);
  const int width = c.size("hidden_size"), table_width = c.size("word_embed_proj_dim", width);
  const bool norms_first = c.flag("do_layer_norm_before", true);

  nn::Tensor x = embed_tokens(source, w / "embed_tokens", table_width);
  if (table_width != width) x = evaluate(nn::Linear{w / "project_in", width}({x}), Role::residual);
  x = add_positions(x, w / "embed_positions", c.size("max_position_embeddings"), 2);
  for (int i = 0, count = c.count("num_hidden_layers"); i < count; ++i) {
    const Weights l = w / "layers" / i;
    const nn::Layer layer{.pre_mix = {{l / "self_attn_layer_norm", norm}},
                          .mix = nn::Attention(l / "self_attn", c, {.rotates = false, .output = "out_proj"}),
                          .pre_feed_forward = {{l / "final_layer_norm", norm}},
                          .feed_forward = nn::Mlp::from(l, c, {"", "fc1", "fc2"})};
    x = norms_first ? layer(x) : normed_after(layer, x);
  }
  nn::Normed output{x};
  if (norms_first && !c.flag("_remove_final_layer_norm", false)) output = nn::Norm{w / "final_layer_norm", norm}(x);
  if (table_width != width) output = {evaluate(nn::Linear{w / "project_out", table_width}(output), Role::linear_input)};
  return {output, nn::LmHead{source.root / "lm_head", source.tied()}};
}

template <bool kRoberta>
Trunk encoder(const Source& source) {
  const Config& c = source.text;
  for (const char* key : {"is_decoder", "add_cross_attention"}) c.forbid(key);
  c.choice("position_embedding_type", {"absolute"});
  const Weights w = source.body({kRoberta ? "roberta" : "bert", ""}, "embeddings.word_embeddings"),
                e = w / "embeddings";
  for (const Weights& unused : {e / "position_ids", w / "pooler", source.root / "cls", source.root / "lm_head"})
    unused.skip();
  const auto norm = nn::Norm::Options::layer(c);
  const int width = c.size("hidden_size"), stored = c.size("max_position_embeddings");
  const int unused = kRoberta ? c.number("pad_token_id", 1) + 1 : 0;  // its positions count from there
  if (unused >= stored) c.refuse("pad_token_id", "it leaves no positions");

  nn::Tensor x = add_positions(embed_tokens(source, e / "word_embeddings", width), e / "position_embeddings",
                               stored - unused, unused);
  x = x + nn::Embedding{e / "token_type_embeddings", c.count("type_vocab_size", 2), width, 1, By::type}(source.program);
  x = nn::Norm{e / "LayerNorm", norm}.of_stream(x);
  for (int i = 0, count = c.count("num_hidden_layers"); i < count; ++i) {
    const Weights l = w / "encoder.layer" / i;
    nn::Attention attention(l / "attention", c, {.rotates = false, .output = "output.dense"});
    attention.op.causal = false;
    x = normed_after({.pre_mix = {{l / "attention.output.LayerNorm", norm}},
                      .mix = attention,
                      .pre_feed_forward = {{l / "output.LayerNorm", norm}},
                      .feed_forward = nn::Mlp::from(l, c, {"", "intermediate.dense", "output.dense"})},
                     x);
  }
  if (!source.classifies) return {.output = {x}, .unused_positions = unused};

  const nn::Linear pooler{kRoberta ? source.root / "classifier.dense" : w / "pooler.dense",
                          width,
                          {.bias = true, .activation = Activation::tanh}};
  return {.output = {evaluate(pooler({x}))},
          .classifier = {{source.root / (kRoberta ? "classifier.out_proj" : "classifier"), 0, {.bias = true}}},
          .unused_positions = unused};
}

}  // namespace

Families learned_positions() {
  constexpr std::string_view kEncoder =
      R"({"attention_bias": true, "mlp_bias": true, "hidden_act": "gelu", "layer_norm_eps": 1e-12})";
  const std::vector<Rename> projections{
      {".q_proj", ".self.query"}, {".k_proj", ".self.key"}, {".v_proj", ".self.value"}};
  return {
      {{"GPT2LMHeadModel"},
       gpt2,
       R"({"tie_word_embeddings": true, "activation_function": "gelu_new"})",
       {{"hidden_size", "n_embd"},
        {"num_hidden_layers", "n_layer"},
        {"num_attention_heads", "n_head"},
        {"max_position_embeddings", "n_positions"},
        {"hidden_act", "activation_function"},
        {"layer_norm_eps", "layer_norm_epsilon"}}},
      {{"OPTForCausalLM"},
       opt,
       R"({"tie_word_embeddings": true, "activation_function": "relu", "enable_bias": true})",
       {{"intermediate_size", "ffn_dim"},
        {"hidden_act", "activation_function"},
        {"attention_bias", "enable_bias"},
        {"mlp_bias", "enable_bias"}}},
      {{"BertModel", "BertForMaskedLM", "BertForSequenceClassification"}, encoder<false>, kEncoder, {}, projections},
      {{"XLMRobertaModel", "XLMRobertaForMaskedLM", "XLMRobertaForSequenceClassification", "RobertaModel",
        "RobertaForMaskedLM", "RobertaForSequenceClassification"},
       encoder<true>,
       kEncoder,
       {},
       projections}};
}

}  // namespace sluice::models
