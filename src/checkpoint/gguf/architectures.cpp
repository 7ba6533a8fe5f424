// What each architecture's config.json needs besides the usual translation. Where a file is silent, the value is that
// of the family's releases.
#include "checkpoint/gguf/architectures.h"

#include <algorithm>
#include <string>

#include "base/format.h"
#include "base/json.h"
#include "checkpoint/config.h"

namespace sluice::gguf {
namespace {

void rename_to(Json& config, const char* architecture) { config["architectures"] = Json::array({architecture}); }

void llama(const Metadata& /*metadata*/, Json& c) {
  if (c.contains("num_experts")) rename_to(c, "MixtralForCausalLM");
}

// The file has the factor of YaRN's gain for all dimensions, times `unit`; releases give the rotated ones the same.
void read_yarn_slope(const Metadata& m, Json& c, double unit) {
  constexpr std::string_view kKey = "rope.scaling.yarn_log_multiplier";
  if (!m.has(kKey) || m.number(kKey) == 0) return;
  for (const char* key : {"mscale", "mscale_all_dim"}) c["rope_parameters"][key] = m.number(kKey) / unit;
}

void mistral3(const Metadata& m, Json& c) { read_yarn_slope(m, c, 1); }

void smollm3(const Metadata& m, Json& c) {
  if (m.has("attention.rope_pattern")) c["no_rope_layers"] = m.per_layer("attention.rope_pattern");
}

void granite(const Metadata& m, Json& c) {
  if (m.has("logit_scale")) c["logits_scaling"] = m.number("logit_scale");
}

void qwen3(const Metadata& m, Json& c) {
  if (c.contains("num_experts")) c["norm_topk_prob"] = true;
  if (m.tensor("cls.output.weight") == nullptr) return;
  rename_to(c, "Qwen3ForSequenceClassification");
  c["id2label"] = {{"0", "yes"}};
}

void delta_net(const Metadata& m, Json& c) {
  c["norm_topk_prob"] = true;
  c["linear_num_key_heads"] = m.integer("ssm.group_count");
  c["linear_num_value_heads"] = m.integer("ssm.time_step_rank");
  c["linear_value_head_dim"] = m.integer("ssm.inner_size") / std::max(m.integer("ssm.time_step_rank"), 1);
  if (m.in_any_layer("ssm_in.weight") != nullptr) c["model_type"] = "qwen3_next";
  if (m.integer("nextn_predict_layers", 0) > 0) c["mtp_num_hidden_layers"] = m.integer("nextn_predict_layers");
  if (!m.has("attention.recurrent_layers")) return;
  for (const int recurrent : m.per_layer("attention.recurrent_layers")) {
    c["layer_types"].push_back(recurrent != 0 ? "linear_attention" : "full_attention");
  }
}

// A file lacks the scale of attention's scores, which only the 27B releases do not take from the head's size.
template <int kLayersOf27B>
void gemma(const Metadata& m, Json& c) {
  c["query_pre_attn_scalar"] = m.layers() == kLayersOf27B
                                   ? c.value("hidden_size", 1) / c.value("num_attention_heads", 1)
                                   : c.value("head_dim", 1);
}

// What the file states of heads and rotation is that of the full layers.
void gemma4(const Metadata& m, Json& c) {
  const std::vector<int> slides = m.per_layer("attention.sliding_window_pattern");
  const std::vector<int> kv_heads = m.per_layer("attention.head_count_kv"), inner = m.per_layer("feed_forward_length");
  for (int layer = 0; layer < m.layers(); ++layer) {
    c["per_layer_config"][std::to_string(layer)] = {
        {"head_dim", m.integer(slides[layer] != 0 ? "attention.key_length_swa" : "attention.key_length")},
        {"num_key_value_heads", kv_heads[layer]}};
    if (m.tensor(layer, "attn_k.weight") != nullptr && m.tensor(layer, "attn_v.weight") == nullptr) {
      c["attention_k_eq_v"] = true;
    }
  }
  c["intermediate_size"] = inner.front();
  c["use_double_wide_mlp"] = inner.back() != inner.front();
  c["num_kv_shared_layers"] = m.integer("attention.shared_kv_layers", 0);
  c["hidden_size_per_layer_input"] = m.integer("embedding_length_per_layer_input", 0);
  if (const Tensor* table = m.tensor("per_layer_token_embd.weight")) c["vocab_size_per_layer_input"] = table->rows;
  c["enable_moe_block"] = c.contains("num_experts");
}

void glm(const Metadata& m, Json& /*config*/) {
  if (m.has("rope.dimension_sections")) m.refuse("rope.dimension_sections", "belongs to GLM-4V, which Sluice lacks");
}

void olmo2(const Metadata& m, Json& c) {
  if (m.integer("attention.sliding_window", 0) == 0) return;
  rename_to(c, "Olmo3ForCausalLM");
  if (m.has("rope.freq_base")) c.emplace("rope_local_base_freq", m.number("rope.freq_base"));
}

void stablelm(const Metadata& m, Json& c) {
  c["use_parallel_residual"] = m.in_any_layer("ffn_norm.weight") == nullptr;
  c["qk_layernorm"] = c["use_qk_norm"];
}

void starcoder2(const Metadata& /*metadata*/, Json& c) {
  c["use_bias"] = c["attention_bias"];
  if (c["sliding_window"].is_null()) c["sliding_window"] = 4096;
}

void gpt2(const Metadata& m, Json& c) {
  if (const Tensor* up = m.tensor(0, "ffn_up.weight")) c["n_inner"] = up->rows;
}

void gpt_oss(const Metadata& /*metadata*/, Json& c) { c["rope_parameters"].emplace("truncate", false); }

void grouped_experts(const Metadata& m, Json& c) {
  c["n_shared_experts"] = m.integer("expert_shared_count", 0);
  c["first_k_dense_replace"] = m.integer("leading_dense_block_count", 0);
  c["n_group"] = std::max(m.integer("expert_group_count", 1), 1);
  c["topk_group"] = std::max(m.integer("expert_group_used_count", 1), 1);
  c["routed_scaling_factor"] = m.has("expert_weights_scale") ? m.number("expert_weights_scale") : 1;
  c["norm_topk_prob"] = m.integer("expert_weights_norm", 0) != 0;
}

// Newer files describe the latent as one key and value head, and keep the true sizes under other keys.
void latent_attention(const Metadata& m, Json& c) {
  const std::string suffix = m.has("attention.key_length_mla") ? "_mla" : "";
  const int shared = m.integer("rope.dimension_count");
  c["qk_rope_head_dim"] = shared;
  c["qk_nope_head_dim"] = m.integer("attention.key_length" + suffix) - shared;
  c["v_head_dim"] = m.integer("attention.value_length" + suffix);
  c["kv_lora_rank"] = m.integer("attention.kv_lora_rank");
  c["q_lora_rank"] = m.integer("attention.q_lora_rank", 0) > 0 ? Json(m.integer("attention.q_lora_rank")) : Json();
  c["num_key_value_heads"] = c["num_attention_heads"];
  c["rope_parameters"]["partial_rotary_factor"] = 1;
  grouped_experts(m, c);
}

void deepseek(const Metadata& m, Json& c) {
  constexpr int kExpertsOfV3 = 256;
  latent_attention(m, c);
  read_yarn_slope(m, c, 0.1);
  if (m.in_any_layer("exp_probs_b.bias") == nullptr) {
    c["topk_method"] = c["n_group"] == 1 ? "greedy" : "group_limited_greedy";
    return;
  }
  rename_to(c, "DeepseekV3ForCausalLM");
  if (!m.has("expert_group_count") && c["num_experts"] == kExpertsOfV3) c.update({{"n_group", 8}, {"topk_group", 4}});
}

void kimi_linear(const Metadata& m, Json& c) {
  latent_attention(m, c);
  c["norm_topk_prob"] = true;
  c["linear_num_heads"] = c["num_attention_heads"];
  c["linear_head_dim"] = m.integer("kda.head_dim");
  for (const int heads : m.per_layer("attention.head_count_kv")) {
    c["layer_types"].push_back(heads == 0 ? "linear_attention" : "full_attention");
  }
}

void nemotron_h(const Metadata& m, Json& c) {
  std::string pattern;
  for (int layer = 0; layer < m.layers(); ++layer) {
    const auto has = [&](std::string_view name) { return m.tensor(layer, name) != nullptr; };
    pattern += has("ssm_in.weight") ? 'M' : has("attn_output.weight") ? '*' : has("ffn_gate_inp.weight") ? 'E' : '-';
  }
  c["hybrid_override_pattern"] = pattern;
  c["layer_norm_epsilon"] = m.number(m.has("attention.layer_norm_epsilon") ? "attention.layer_norm_epsilon"
                                                                           : "attention.layer_norm_rms_epsilon");
  c["n_groups"] = m.integer("ssm.group_count");
  c["mamba_num_heads"] = m.integer("ssm.time_step_rank");
  c["mamba_head_dim"] = m.integer("ssm.inner_size") / std::max(m.integer("ssm.time_step_rank"), 1);
  c["ssm_state_size"] = m.integer("ssm.state_size");
  c["conv_kernel"] = m.integer("ssm.conv_kernel");
  c["use_conv_bias"] = m.in_any_layer("ssm_conv1d.bias") != nullptr;
  if (!c.contains("num_experts")) return;
  grouped_experts(m, c);
  c["moe_shared_expert_intermediate_size"] = c.value("shared_expert_intermediate_size", Json());
  if (m.integer("moe_latent_size", 0) > 0) c["moe_latent_size"] = m.integer("moe_latent_size");
}

// XLM-RoBERTa's unused positions have been cut off, which makes it BERT.
void bert(const Metadata& m, Json& c) {
  if (const Tensor* types = m.tensor("token_types.weight")) c["type_vocab_size"] = types->rows;
  const Tensor* classifier = m.tensor("cls.output.weight");
  if (classifier == nullptr) return;
  if (m.tensor("cls.weight") == nullptr) {
    m.file().refuse("cls.weight", "is missing, as the converter drops BERT's pooler; use the original model");
  }
  rename_to(c, "BertForSequenceClassification");
  c["num_labels"] = classifier->rows;
  if (!m.has("classifier.output_labels")) return;
  for (const std::string_view label : m.file().texts(m.key("classifier.output_labels"))) {
    if (std::ssize(c["id2label"]) == std::min(classifier->rows, Config::kMaxCount)) break;
    c["id2label"][std::to_string(c["id2label"].size())] = label;
  }
}

const std::vector<Architecture>& architectures() {
  const auto paired = [](std::string_view name, std::string_view hugging_face, auto complete) {
    return Architecture{name, hugging_face, complete, &kUsualNames, /*pairs_rotary_rows=*/true};
  };
  const auto qwen35 = [](std::string_view name, std::string_view hugging_face) {
    return Architecture{.name = name,
                        .hugging_face = hugging_face,
                        .complete = delta_net,
                        .centres_norms = true,
                        .tiles_value_heads = true};
  };
  const std::vector<std::string_view> glm_endings{"<|user|>", "<|observation|>"};
  static const std::vector<Architecture> all{
      paired("llama", "LlamaForCausalLM", llama),
      paired("mistral3", "Ministral3ForCausalLM", mistral3),
      paired("smollm3", "SmolLM3ForCausalLM", smollm3),
      paired("granite", "GraniteForCausalLM", granite),
      paired("granitemoe", "GraniteMoeForCausalLM", granite),
      {.name = "phi3", .hugging_face = "Phi3ForCausalLM", .names = &kFusedNames, .endings = {"<|end|>"}},
      {"qwen2", "Qwen2ForCausalLM"},
      {"qwen2moe", "Qwen2MoeForCausalLM"},
      {"qwen3", "Qwen3ForCausalLM", qwen3},
      {"qwen3moe", "Qwen3MoeForCausalLM", qwen3},
      {"qwen3vl", "Qwen3VLForConditionalGeneration", qwen3},
      {"qwen3vlmoe", "Qwen3VLMoeForConditionalGeneration", qwen3},
      {.name = "qwen3next",
       .hugging_face = "Qwen3NextForCausalLM",
       .complete = delta_net,
       .names = &kQwen3NextNames,
       .centres_norms = true},
      qwen35("qwen35", "Qwen3_5ForCausalLM"),
      qwen35("qwen35moe", "Qwen3_5MoeForCausalLM"),
      {.name = "gemma2",
       .hugging_face = "Gemma2ForCausalLM",
       .complete = gemma<46>,
       .centres_norms = true,
       .endings = {"<end_of_turn>"}},
      {.name = "gemma3",
       .hugging_face = "Gemma3ForCausalLM",
       .complete = gemma<62>,
       .centres_norms = true,
       .endings = {"<eos>", "<end_of_turn>"}},
      {.name = "gemma4",
       .hugging_face = "Gemma4ForCausalLM",
       .complete = gemma4,
       .names = &kGemma4Names,
       .endings = {"<eos>", "<turn|>", "<|tool_response>"}},
      {.name = "chatglm", .hugging_face = "GlmForCausalLM", .names = &kFusedNames, .endings = glm_endings},
      {.name = "glm4",
       .hugging_face = "Glm4ForCausalLM",
       .complete = glm,
       .names = &kSandwichNames,
       .endings = glm_endings},
      {.name = "glm4moe", .hugging_face = "Glm4MoeForCausalLM", .complete = grouped_experts, .endings = glm_endings},
      {"olmo2", "Olmo2ForCausalLM", olmo2},
      {"olmoe", "OlmoeForCausalLM"},
      {"command-r", "CohereForCausalLM"},
      {"cohere2", "Cohere2ForCausalLM"},
      {"stablelm", "StableLmForCausalLM", stablelm},
      {"starcoder2", "Starcoder2ForCausalLM", starcoder2},
      {"gpt2", "GPT2LMHeadModel", gpt2, &kGpt2Names},
      {.name = "gpt-oss",
       .hugging_face = "GptOssForCausalLM",
       .complete = gpt_oss,
       .endings = {"<|return|>", "<|call|>"}},
      {.name = "deepseek2", .hugging_face = "DeepseekV2ForCausalLM", .complete = deepseek, .endings = glm_endings},
      {"kimi-linear", "KimiLinearForCausalLM", kimi_linear},
      {"nemotron_h", "NemotronHForCausalLM", nemotron_h, &kNemotronNames},
      {"nemotron_h_moe", "NemotronHForCausalLM", nemotron_h, &kNemotronNames},
      {"bert", "BertModel", bert, &kBertNames},
  };
  return all;
}

}  // namespace

const Architecture& architecture_of(const File& file) {
  const std::string_view name = file.text("general.architecture");
  std::vector<std::string> supported;
  for (const Architecture& architecture : architectures()) {
    if (architecture.name == name) return architecture;
    supported.emplace_back(architecture.name);
  }
  file.refuse(sluice::format("general.architecture is {},", name), "but Sluice supports only " + join(supported, ", "));
}

}  // namespace sluice::gguf
