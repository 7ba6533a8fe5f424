#include <algorithm>

#include "base/error.h"
#include "base/json.h"
#include "checkpoint/gguf/translation.h"
#include "checkpoint/gguf/vocabulary.h"

namespace sluice::gguf {
namespace {

struct Architecture {
  std::string_view name, hugging_face;
};

constexpr std::array<Architecture, 5> kArchitectures{{{"llama", "LlamaForCausalLM"},
                                                      {"qwen3", "Qwen3ForCausalLM"},
                                                      {"qwen3moe", "Qwen3MoeForCausalLM"},
                                                      {"qwen35", "Qwen3_5ForCausalLM"},
                                                      {"qwen35moe", "Qwen3_5MoeForCausalLM"}}};

struct Setting {
  const char* key;
  const char* hugging_face;
};

constexpr std::array<Setting, 3> kRequiredSizes{{{"context_length", "max_position_embeddings"},
                                                 {"embedding_length", "hidden_size"},
                                                 {"attention.head_count", "num_attention_heads"}}};

constexpr std::array<Setting, 13> kOptionalSizes{
    {{"feed_forward_length", "intermediate_size"},
     {"attention.head_count_kv", "num_key_value_heads"},
     {"attention.key_length", "head_dim"},
     {"attention.sliding_window", "sliding_window"},
     {"expert_count", "num_experts"},
     {"expert_used_count", "num_experts_per_tok"},
     {"expert_feed_forward_length", "moe_intermediate_size"},
     {"expert_shared_feed_forward_length", "shared_expert_intermediate_size"},
     {"full_attention_interval", "full_attention_interval"},
     {"ssm.conv_kernel", "linear_conv_kernel_dim"},
     {"ssm.state_size", "linear_key_head_dim"},
     {"ssm.group_count", "linear_num_key_heads"},
     {"ssm.time_step_rank", "linear_num_value_heads"}}};

constexpr std::array<Setting, 3> kRopeSettings{{{"rope.scaling.factor", "factor"},
                                                {"rope.scaling.yarn_beta_fast", "beta_fast"},
                                                {"rope.scaling.yarn_beta_slow", "beta_slow"}}};

constexpr std::array<Setting, 4> kSamplingSettings{
    {{"temp", "temperature"}, {"top_p", "top_p"}, {"min_p", "min_p"}, {"penalty_repeat", "repetition_penalty"}}};

// A file keeps one or two ids where generation_config.json had a list, so the others are found by name.
constexpr std::array<std::string_view, 5> kEndingTokens{"<|im_end|>", "<|endoftext|>", "<|eot_id|>", "<|eom_id|>",
                                                        "<|end_of_text|>"};

std::string_view architecture_of(const File& file) {
  const std::string_view name = file.text("general.architecture");
  std::vector<std::string> supported;
  for (const Architecture& architecture : kArchitectures) {
    if (architecture.name == name) return architecture.hugging_face;
    supported.emplace_back(architecture.name);
  }
  file.refuse(sluice::format("general.architecture is {},", name), "but Sluice supports only " + join(supported, ", "));
}

Json rope_parameters(const File& file, const std::string& prefix, int head_dim) {
  Json rope{{"rope_type", "default"}};
  if (file.has(prefix + "rope.freq_base")) rope["rope_theta"] = file.number(prefix + "rope.freq_base");
  // The half keeps the product from rounding down to the wrong count.
  const int dims = file.integer(prefix + "rope.dimension_count", head_dim);
  rope["partial_rotary_factor"] = dims == head_dim ? 1 : (dims + 0.5) / head_dim;
  if (const std::string key = prefix + "rope.scaling.type"; file.has(key) && file.text(key) != "none") {
    rope["rope_type"] = file.text(key);
  }
  for (const Setting& setting : kRopeSettings) {
    if (file.has(prefix + setting.key)) rope[setting.hugging_face] = file.number(prefix + setting.key);
  }
  if (const int context = file.integer(prefix + "rope.scaling.original_context_length", 0); context > 0) {
    rope["original_max_position_embeddings"] = context;
  }
  // Llama 3's scaling is stored as its result.
  if (const auto found = file.tensors().find("rope_freqs.weight"); found != file.tensors().end()) {
    const Tensor& divisors = found->second;
    if (divisors.format != WeightFormat::f32 || divisors.cols != dims / 2 || dims > Config::kMaxCount ||
        rope["rope_type"] != "default") {
      file.refuse("rope_freqs.weight", "must hold an F32 for each rotated pair, and be the only scaling");
    }
    rope["rope_type"] = "divided";
    for (int i = 0; i < divisors.cols; ++i) rope["divisors"].push_back(load_float(DType::f32, divisors.data, i));
  }
  return rope;
}

}  // namespace

std::string config_json(const File& file) {
  Json config{{"architectures", Json::array({architecture_of(file)})}};
  const std::string prefix = std::string(file.text("general.architecture")) + ".";
  if (file.has("prism.hadamard.version"))
    file.refuse("prism.hadamard.version", "asks for rotations, which Sluice lacks");
  for (const Setting& setting : kRequiredSizes) {
    const int size = file.integer(prefix + setting.key);
    if (size == 0) file.refuse(prefix + setting.key, "is 0");
    config[setting.hugging_face] = size;
  }
  for (const Setting& setting : kOptionalSizes) {
    if (const int size = file.integer(prefix + setting.key, 0); size > 0) config[setting.hugging_face] = size;
  }
  if (prefix.ends_with("moe.")) {
    config["norm_topk_prob"] = true;  // a file does not say, and llama.cpp always does so
  } else if (config.contains("num_experts")) {
    file.refuse(prefix + "expert_count", "is set, but Sluice runs experts only in qwen3moe and qwen35moe");
  }
  if (config.contains("linear_num_value_heads")) {
    config["linear_value_head_dim"] =
        file.integer(prefix + "ssm.inner_size") / config.value("linear_num_value_heads", 1);
  }

  const int drafting_layers = file.integer(prefix + "nextn_predict_layers", 0);
  const int layers = file.integer(prefix + "block_count") - drafting_layers;
  config["num_hidden_layers"] = layers;
  if (drafting_layers > 0) config["mtp_num_hidden_layers"] = drafting_layers;
  if (const std::string key = prefix + "attention.recurrent_layers"; file.has(key)) {
    const std::vector<int> recurrent = file.integers(key);
    for (int i = 0; i < std::min({layers, Config::kMaxCount, static_cast<int>(recurrent.size())}); ++i) {
      config["layer_types"].push_back(recurrent[i] != 0 ? "linear_attention" : "full_attention");
    }
  }

  const int head_dim =
      config.value("head_dim", config.value("hidden_size", 1) / config.value("num_attention_heads", 1));
  config["head_dim"] = head_dim;
  config["rope_parameters"] = rope_parameters(file, prefix, head_dim);
  config["rms_norm_eps"] = file.number(prefix + "attention.layer_norm_rms_epsilon");
  config["tie_word_embeddings"] = !file.tensors().contains("output.weight");
  const auto table = file.tensors().find("token_embd.weight");
  if (table == file.tensors().end()) file.refuse("token_embd.weight", "is missing, so this file holds no whole model");
  config["vocab_size"] = table->second.rows;
  return to_text(config);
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
  for (const char* role : {"eos", "eot", "eom"}) {
    if (const std::optional<Token> id = vocabulary.id_of(role)) config["eos_token_id"].push_back(*id);
  }
  for (Token id = 0; id < std::ssize(vocabulary.tokens); ++id) {
    if (vocabulary.kinds[id] == Vocabulary::control && std::ranges::count(kEndingTokens, vocabulary.tokens[id]) > 0) {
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
