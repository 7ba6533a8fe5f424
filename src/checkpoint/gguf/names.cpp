#include "checkpoint/gguf/names.h"

namespace sluice::gguf {
namespace {

using enum Change;

constexpr Name kOutside[] = {
    {"model.embed_tokens", "token_embd"},
    {"lm_head", "output"},
    {"model.norm", "output_norm", norm},
    {"score", "cls.output", yes_and_no},
    {"model.embed_tokens_per_layer", "per_layer_token_embd"},
    {"model.per_layer_model_projection", "per_layer_model_proj"},
    {"model.per_layer_projection_norm", "per_layer_proj_norm"},
};

// These lie under mtp and mtp.layers.N too.
constexpr Name kInside[] = {
    {"mlp.experts.#.gate_proj", "ffn_gate_exps", none, "ffn_gate_up_exps"},
    {"mlp.experts.#.up_proj", "ffn_up_exps", none, "ffn_gate_up_exps", 1},
    {"mlp.experts.#.down_proj", "ffn_down_exps"},
    {"block_sparse_moe.experts.#.w1", "ffn_gate_exps", none, "ffn_gate_up_exps"},
    {"block_sparse_moe.experts.#.w3", "ffn_up_exps", none, "ffn_gate_up_exps", 1},
    {"block_sparse_moe.experts.#.w2", "ffn_down_exps"},
    {"mlp.experts.gate_up_proj_bias", "ffn_gate_exps.bias", bias_halves, "ffn_up_exps.bias"},
    {"mlp.experts.down_proj_bias", "ffn_down_exps.bias"},
    {"mlp.gate", "ffn_gate_inp"},
    {"mlp.router", "ffn_gate_inp"},
    {"block_sparse_moe.gate", "ffn_gate_inp"},
    {"block_sparse_moe.router.layer", "ffn_gate_inp"},
    {"mlp.gate.e_score_correction_bias", "exp_probs_b.bias"},
    {"block_sparse_moe.gate.e_score_correction_bias", "exp_probs_b.bias"},
    {"mlp.shared_expert.gate_proj", "ffn_gate_shexp"},
    {"mlp.shared_expert.up_proj", "ffn_up_shexp"},
    {"mlp.shared_expert.down_proj", "ffn_down_shexp"},
    {"mlp.shared_expert_gate", "ffn_gate_inp_shexp"},
    {"mlp.shared_experts.gate_proj", "ffn_gate_shexp"},
    {"mlp.shared_experts.up_proj", "ffn_up_shexp"},
    {"mlp.shared_experts.down_proj", "ffn_down_shexp"},
    {"block_sparse_moe.shared_experts.gate_proj", "ffn_gate_shexp"},
    {"block_sparse_moe.shared_experts.up_proj", "ffn_up_shexp"},
    {"block_sparse_moe.shared_experts.down_proj", "ffn_down_shexp"},
    {"mlp.gate_proj", "ffn_gate"},
    {"mlp.up_proj", "ffn_up"},
    {"mlp.down_proj", "ffn_down"},
    {"mlp.c_fc", "ffn_up"},
    {"mlp.c_proj", "ffn_down"},

    {"input_layernorm", "attn_norm", norm},
    {"post_attention_layernorm", "post_attention_norm", norm},
    {"post_attention_layernorm", "ffn_norm", norm},
    {"pre_feedforward_layernorm", "ffn_norm", norm},
    {"post_feedforward_layernorm", "post_ffw_norm", norm},

    {"self_attn.q_proj", "attn_q", rotary_pairs, "attn_qkv"},
    {"self_attn.k_proj", "attn_k", rotary_pairs, "attn_qkv", 2},
    {"self_attn.v_proj", "attn_v", none, "attn_qkv", 1},
    {"self_attn.o_proj", "attn_output"},
    {"self_attn.q_norm", "attn_q_norm", norm},
    {"self_attn.k_norm", "attn_k_norm", norm},
    {"self_attn.q_layernorm.norms.#", "attn_q_norm"},
    {"self_attn.k_layernorm.norms.#", "attn_k_norm"},
    {"self_attn.sinks", "attn_sinks.weight"},
    {"self_attn.k_scale", "attn_k.k_scale"},
    {"self_attn.v_scale", "attn_v.v_scale"},

    {"self_attn.q_a_proj", "attn_q_a"},
    {"self_attn.q_a_layernorm", "attn_q_a_norm"},
    {"self_attn.q_b_proj", "attn_q_b"},
    {"self_attn.kv_a_proj_with_mqa", "attn_kv_a_mqa"},
    {"self_attn.kv_a_layernorm", "attn_kv_a_norm"},
    {"self_attn.kv_b_proj", "attn_k_b", latent_halves, "attn_v_b"},
    {"self_attn.kv_b_proj", "attn_kv_b"},

    {"linear_attn.in_proj_qkv", "attn_qkv", value_rows, "attn_qkv_gate"},
    {"linear_attn.in_proj_z", "attn_gate", value_rows, "attn_qkv_gate", 1},
    {"linear_attn.in_proj_b", "ssm_beta", value_scalars, "ssm_beta_alpha"},
    {"linear_attn.in_proj_a", "ssm_alpha", value_scalars, "ssm_beta_alpha", 1},
    {"linear_attn.conv1d", "ssm_conv1d", value_rows},
    {"linear_attn.A_log", "ssm_a", decay},
    {"linear_attn.dt_bias", "ssm_dt.bias", value_scalars},
    {"linear_attn.norm", "ssm_norm"},
    {"linear_attn.out_proj", "ssm_out", value_columns},

    {"self_attn.q_conv1d", "ssm_conv1d_q"},
    {"self_attn.k_conv1d", "ssm_conv1d_k"},
    {"self_attn.v_conv1d", "ssm_conv1d_v"},
    {"self_attn.f_a_proj", "ssm_f_a"},
    {"self_attn.f_b_proj", "ssm_f_b"},
    {"self_attn.g_a_proj", "ssm_g_a"},
    {"self_attn.g_b_proj", "ssm_g_b"},
    {"self_attn.b_proj", "ssm_beta"},
    {"self_attn.A_log", "ssm_a", decay},
    {"self_attn.dt_bias", "ssm_dt.bias"},
    {"self_attn.o_norm", "ssm_norm"},

    {"fc", "nextn.eh_proj"},
    {"pre_fc_norm_embedding", "nextn.enorm", norm},
    {"pre_fc_norm_hidden", "nextn.hnorm", norm},
    {"norm", "nextn.shared_head_norm", norm},
};

constexpr Name kFused[] = {{"mlp.gate_up_proj", "ffn_up"}};

constexpr Name kSandwich[] = {{"mlp.gate_up_proj", "ffn_up"},
                              {"post_self_attn_layernorm", "post_attention_norm"},
                              {"post_attention_layernorm", "ffn_norm"},
                              {"post_mlp_layernorm", "post_ffw_norm"}};

// Older files keep in_proj_qkvz as the release has it.
constexpr Name kQwen3Next[] = {{"linear_attn.in_proj_qkvz", "ssm_in"},
                               {"linear_attn.in_proj_ba", "ssm_ba"},
                               {"linear_attn.in_proj_b", "ssm_ba", gate_halves},
                               {"linear_attn.in_proj_a", "ssm_ba", gate_halves, {}, 1}};

constexpr Name kGemma4[] = {
    {"experts.#.gate_proj", "ffn_gate_exps", none, "ffn_gate_up_exps"},
    {"experts.#.up_proj", "ffn_up_exps", none, "ffn_gate_up_exps", 1},
    {"experts.#.down_proj", "ffn_down_exps"},
    {"router.proj", "ffn_gate_inp"},
    {"router.scale", "ffn_gate_inp.scale"},
    {"router.per_expert_scale", "ffn_down_exps.scale", folded},
    {"pre_feedforward_layernorm_2", "pre_ffw_norm_2"},
    {"post_feedforward_layernorm_1", "post_ffw_norm_1"},
    {"post_feedforward_layernorm_2", "post_ffw_norm_2"},
    {"per_layer_input_gate", "inp_gate"},
    {"per_layer_projection", "proj"},
    {"post_per_layer_input_norm", "post_norm"},
    {"layer_scalar", "layer_output_scale.weight"},
};

constexpr Name kGpt2Outside[] = {
    {"transformer.wte", "token_embd"}, {"transformer.wpe", "position_embd"}, {"transformer.ln_f", "output_norm"}};

constexpr Name kGpt2Inside[] = {
    {"ln_1", "attn_norm"}, {"attn.c_attn", "attn_qkv"}, {"attn.c_proj", "attn_output"}, {"ln_2", "ffn_norm"}};

// RoBERTa's head is BERT's pooler and classifier under other names.
constexpr Name kBertOutside[] = {{"bert.embeddings.word_embeddings", "token_embd"},
                                 {"bert.embeddings.position_embeddings", "position_embd"},
                                 {"bert.embeddings.token_type_embeddings", "token_types"},
                                 {"bert.embeddings.LayerNorm", "token_embd_norm"},
                                 {"bert.pooler.dense", "cls"},
                                 {"classifier", "cls.output"}};

constexpr Name kBertInside[] = {{"attention.self.query", "attn_q", none, "attn_qkv"},
                                {"attention.self.key", "attn_k", none, "attn_qkv", 2},
                                {"attention.self.value", "attn_v", none, "attn_qkv", 1},
                                {"attention.output.dense", "attn_output"},
                                {"attention.output.LayerNorm", "attn_output_norm"},
                                {"intermediate.dense", "ffn_up"},
                                {"output.dense", "ffn_down"},
                                {"output.LayerNorm", "layer_output_norm"}};

constexpr Name kNemotronOutside[] = {{"backbone.embeddings", "token_embd"}, {"backbone.norm_f", "output_norm"}};

// The converter reorders queries and keys alike, which without rotation changes no score.
constexpr Name kNemotronInside[] = {
    {"mixer.experts.#.up_proj", "ffn_up_exps"},
    {"mixer.experts.#.down_proj", "ffn_down_exps"},
    {"mixer.gate", "ffn_gate_inp"},
    {"mixer.gate.e_score_correction_bias", "exp_probs_b.bias"},
    {"mixer.shared_experts.up_proj", "ffn_up_shexp"},
    {"mixer.shared_experts.down_proj", "ffn_down_shexp"},
    {"mixer.fc1_latent_proj", "ffn_latent_down"},
    {"mixer.fc2_latent_proj", "ffn_latent_up"},
    {"mixer.up_proj", "ffn_up"},
    {"mixer.down_proj", "ffn_down"},
    {"norm", "attn_norm"},
    {"mixer.q_proj", "attn_q", none, "attn_qkv"},
    {"mixer.k_proj", "attn_k", none, "attn_qkv", 2},
    {"mixer.v_proj", "attn_v", none, "attn_qkv", 1},
    {"mixer.o_proj", "attn_output"},
    {"mixer.in_proj", "ssm_in"},
    {"mixer.conv1d", "ssm_conv1d"},
    {"mixer.dt_bias", "ssm_dt.bias"},
    {"mixer.A_log", "ssm_a", decay},
    {"mixer.D", "ssm_d"},
    {"mixer.norm", "ssm_norm"},
    {"mixer.out_proj", "ssm_out"},
};

constexpr std::string_view kLayers = "model.layers.";

}  // namespace

constinit const Names kUsualNames{kLayers, kOutside, kInside};
constinit const Names kSandwichNames{kLayers, {}, kSandwich};
constinit const Names kFusedNames{kLayers, {}, kFused};
constinit const Names kQwen3NextNames{kLayers, {}, kQwen3Next};
constinit const Names kGemma4Names{kLayers, {}, kGemma4};
constinit const Names kGpt2Names{"transformer.h.", kGpt2Outside, kGpt2Inside};
constinit const Names kBertNames{"bert.encoder.layer.", kBertOutside, kBertInside};
constinit const Names kNemotronNames{"backbone.layers.", kNemotronOutside, kNemotronInside};

}  // namespace sluice::gguf
