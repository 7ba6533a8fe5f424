#include <algorithm>
#include <span>

#include "base/error.h"
#include "base/json.h"
#include "checkpoint/gguf/architectures.h"
#include "checkpoint/gguf/translation.h"
#include "checkpoint/gguf/vocabulary.h"

namespace sluice::gguf {
namespace {

struct Setting {
  const char* key;
  const char* hugging_face;
};

constexpr std::array<Setting, 3> kRequiredSizes{{{"context_length", "max_position_embeddings"},
                                                 {"embedding_length", "hidden_size"},
                                                 {"attention.head_count", "num_attention_heads"}}};

// Of a size that is given for each layer, the largest counts.
constexpr Setting kOptionalSizes[] = {{"feed_forward_length", "intermediate_size"},
                                      {"attention.head_count_kv", "num_key_value_heads"},
                                      {"attention.key_length", "head_dim"},
                                      {"attention.sliding_window", "sliding_window"},
                                      {"expert_count", "num_experts"},
                                      {"expert_used_count", "num_experts_per_tok"},
                                      {"expert_feed_forward_length", "moe_intermediate_size"},
                                      {"expert_shared_feed_forward_length", "shared_expert_intermediate_size"},
                                      {"full_attention_interval", "full_attention_interval"},
                                      {"ssm.conv_kernel", "linear_conv_kernel_dim"},
                                      {"ssm.state_size", "linear_key_head_dim"}};

constexpr Setting kNumbers[] = {{"attention.layer_norm_rms_epsilon", "rms_norm_eps"},
                                {"attention.layer_norm_epsilon", "layer_norm_eps"},
                                {"attention.clamp_kqv", "clip_qkv"},
                                {"attention.scale", "attention_multiplier"},
                                {"embedding_scale", "embedding_multiplier"},
                                {"residual_scale", "residual_multiplier"},
                                {"logit_scale", "logit_scale"},
                                {"attn_logit_softcapping", "attn_logit_softcapping"},
                                {"final_logit_softcapping", "final_logit_softcapping"},
                                {"rope.freq_base_swa", "rope_local_base_freq"}};

constexpr Setting kRopeNumbers[] = {{"rope.freq_base", "rope_theta"},
                                    {"rope.scaling.factor", "factor"},
                                    {"rope.scaling.attn_factor", "attention_factor"},
                                    {"rope.scaling.yarn_attn_factor", "attention_factor"},
                                    {"rope.scaling.yarn_beta_fast", "beta_fast"},
                                    {"rope.scaling.yarn_beta_slow", "beta_slow"},
                                    {"attention.temperature_scale", "llama_4_scaling_beta"}};

constexpr std::array<Setting, 4> kSamplingSettings{
    {{"temp", "temperature"}, {"top_p", "top_p"}, {"min_p", "min_p"}, {"penalty_repeat", "repetition_penalty"}}};

// A file keeps one or two ids where generation_config.json had a list, so the others are found by name.
constexpr std::array<std::string_view, 5> kEndingTokens{"<|im_end|>", "<|endoftext|>", "<|eot_id|>", "<|eom_id|>",
                                                        "<|end_of_text|>"};

void copy_numbers(const Metadata& m, std::span<const Setting> settings, Json& to) {
  for (const Setting& setting : settings) {
    if (m.has(setting.key) && m.number(setting.key) != 0) to[setting.hugging_face] = m.number(setting.key);
  }
}

// What the converter makes of Llama 3's scaling, Gemma 4's and LongRoPE.
void copy_divisors(const Metadata& m, int dims, Json& rope) {
  for (const Setting& setting :
       {Setting{"rope_freqs.weight", "divisors"}, Setting{"rope_factors_long.weight", "long_factor"},
        Setting{"rope_factors_short.weight", "short_factor"}}) {
    const Tensor* divisors = m.tensor(setting.key);
    if (divisors == nullptr) continue;
    const std::string type = setting.hugging_face == std::string_view("divisors") ? "divided" : "longrope";
    if (divisors->format != WeightFormat::f32 || divisors->cols != dims / 2 || dims > Config::kMaxCount ||
        (rope["rope_type"] != "default" && rope["rope_type"] != type)) {
      m.file().refuse(setting.key, "must hold an F32 for each rotated pair, and be the only scaling");
    }
    rope["rope_type"] = type;
    for (int i = 0; i < divisors->cols; ++i)
      rope[setting.hugging_face].push_back(load_float(DType::f32, divisors->data, i));
  }
}

Json rope_parameters(const Metadata& m, int head_dim) {
  Json rope{{"rope_type", "default"}};
  copy_numbers(m, kRopeNumbers, rope);
  // The half keeps the product from rounding down to the wrong count.
  const int dims = m.integer("rope.dimension_count", head_dim);
  rope["partial_rotary_factor"] = dims == head_dim ? 1 : (dims + 0.5) / head_dim;
  if (const std::string key = m.key("rope.scaling.type"); m.file().has(key) && m.file().text(key) != "none") {
    rope["rope_type"] = m.file().text(key);
  }
  if (m.has("rope.scaling.yarn_truncate")) rope["truncate"] = m.integer("rope.scaling.yarn_truncate") != 0;
  if (const char* key = "rope.scaling.yarn_ext_factor"; m.has(key) && m.number(key) != 1) m.refuse(key, "must be 1");
  if (const int context = m.integer("rope.scaling.original_context_length", 0); context > 0) {
    rope["original_max_position_embeddings"] = context;
  }
  copy_divisors(m, dims, rope);
  return rope;
}

void copy_sizes(const Metadata& m, Json& config) {
  for (const Setting& setting : kRequiredSizes) {
    const int size = m.integer(setting.key);
    if (size == 0) m.refuse(setting.key, "is 0");
    config[setting.hugging_face] = size;
  }
  config["sliding_window"] = nullptr;  // so that no family assumes one
  for (const Setting& setting : kOptionalSizes) {
    const int size = m.has(setting.key) ? std::ranges::max(m.per_layer(setting.key)) : 0;
    if (size > 0) config[setting.hugging_face] = size;
  }
  config["num_hidden_layers"] = m.layers();
  config.emplace("num_key_value_heads", config.value("num_attention_heads", 1));
  config.emplace("head_dim", config.value("hidden_size", 1) / config.value("num_attention_heads", 1));

  constexpr std::string_view kPattern = "attention.sliding_window_pattern";
  if (m.file().is_array(m.key(kPattern))) {
    for (const int slides : m.per_layer(kPattern))
      config["layer_types"].push_back(slides != 0 ? "sliding_attention" : "full_attention");
  } else if (m.has(kPattern)) {
    config["sliding_window_pattern"] = m.integer(kPattern);
  }
}

// Files have no keys for these, or did not always have them.
void read_off_tensors(const Metadata& m, Json& config) {
  const Tensor* table = m.tensor("token_embd.weight");
  if (table == nullptr) m.file().refuse("token_embd.weight", "is missing, so this file holds no whole model");
  config["vocab_size"] = table->rows;
  config["tie_word_embeddings"] = m.tensor("output.weight") == nullptr;
  const auto has = [&](std::string_view name) { return m.in_any_layer(name) != nullptr; };
  for (const char* key : {"attention_bias", "qkv_bias"}) config[key] = has("attn_q.bias") || has("attn_qkv.bias");
  config["mlp_bias"] = has("ffn_down.bias");
  config["use_qk_norm"] = has("attn_q_norm.weight");
  if (const Tensor* down = m.in_any_layer("ffn_down.weight")) config.emplace("intermediate_size", down->cols);
  if (const Tensor* down = m.in_any_layer("ffn_down_shexp.weight"))
    config.emplace("shared_expert_intermediate_size", down->cols);
  const Tensor* down = m.in_any_layer("ffn_down_exps.weight");
  if (down == nullptr) return;
  config.emplace("moe_intermediate_size", down->cols);
  for (int layer = 0; layer < m.layers(); ++layer) {
    config["mlp_layer_types"].push_back(m.tensor(layer, "ffn_down_exps.weight") != nullptr ? "sparse" : "dense");
  }
}

// llama_pooling_type, from 1 on.
constexpr std::array kPoolingModes{"mean", "cls", "lasttoken"};

}  // namespace

std::string config_json(const File& file) {
  const Architecture& architecture = architecture_of(file);
  const Metadata metadata(file);
  if (file.has("prism.hadamard.version"))
    file.refuse("prism.hadamard.version", "asks for rotations, which Sluice lacks");
  if (metadata.integer("attention.causal", 1) == 0 && architecture.name != "bert") {
    metadata.refuse("attention.causal", "is false, but Sluice has this architecture only as a decoder");
  }
  Json config{{"architectures", Json::array({architecture.hugging_face})}};
  copy_sizes(metadata, config);
  copy_numbers(metadata, kNumbers, config);
  read_off_tensors(metadata, config);
  config["rope_parameters"] = rope_parameters(metadata, config.value("head_dim", 1));
  if (architecture.complete != nullptr) architecture.complete(metadata, config);
  return to_text(config);
}

bool declares_pooling(const File& file) {
  const int type = Metadata(file).integer("pooling_type", 0);
  return type >= 1 && type <= std::ssize(kPoolingModes);
}

// A file does not say whether vectors are normalised, and llama.cpp's server always does so.
std::string modules_json(const File& /*file*/) {
  return R"([{"type": "sentence_transformers.models.Pooling", "path": "1_Pooling"},
             {"type": "sentence_transformers.models.Normalize", "path": ""}])";
}

std::string pooling_json(const File& file) {
  return to_text(Json{{"pooling_mode", kPoolingModes.at(Metadata(file).integer("pooling_type") - 1)}});
}

std::string generation_config_json(const File& file) {
  const std::string prefix = "general.sampling.";
  Json config = Json::object();
  for (const Setting& setting : kSamplingSettings) {
    if (file.has(prefix + setting.key)) config[setting.hugging_face] = file.number(prefix + setting.key);
  }
  if (file.has(prefix + "top_k")) config["top_k"] = file.number(prefix + "top_k");
  if (!file.has("tokenizer.ggml.tokens")) return to_text(config);

  const Vocabulary vocabulary(file);
  const std::vector<std::string_view>& endings = architecture_of(file).endings;
  for (const char* role : {"eos", "eot", "eom"}) {
    if (const std::optional<Token> id = vocabulary.id_of(role)) config["eos_token_id"].push_back(*id);
  }
  for (Token id = 0; id < std::ssize(vocabulary.tokens); ++id) {
    const std::string_view token = vocabulary.tokens[id];
    if ((vocabulary.kinds[id] == Vocabulary::control && std::ranges::count(kEndingTokens, token) > 0) ||
        std::ranges::count(endings, token) > 0) {
      config["eos_token_id"].push_back(id);
    }
  }
  return to_text(config);
}

std::string tokenizer_config_json(const File& file) {
  const Vocabulary vocabulary(file);
  Json config = Json::object();
  for (const Setting& role : {Setting{"bos", "bos_token"}, Setting{"eos", "eos_token"}, Setting{"unknown", "unk_token"},
                              Setting{"padding", "pad_token"}}) {
    if (const std::optional<Token> id = vocabulary.id_of(role.key)) config[role.hugging_face] = vocabulary.tokens[*id];
  }
  for (const Setting& kind :
       {Setting{"tokenizer.chat_template", "default"}, Setting{"tokenizer.chat_template.tool_use", "tool_use"}}) {
    if (file.has(kind.key))
      config["chat_template"].push_back({{"name", kind.hugging_face}, {"template", file.text(kind.key)}});
  }
  return to_text(config);
}

}  // namespace sluice::gguf
