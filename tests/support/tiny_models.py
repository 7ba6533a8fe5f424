"""Tiny checkpoints of every family, with random weights, as transformers saves them."""

import json
import math

import torch
import transformers
from check_real_widths import VOCABULARY, uniform

# The widths are those that the GPU kernels take. Each family adds values that are not its defaults.
ROPE = {"rope_type": "default", "rope_theta": 500.0}
SIZES = {"vocab_size": VOCABULARY, "hidden_size": 256, "num_hidden_layers": 2, "num_attention_heads": 4}
SIZES |= {"max_position_embeddings": 512, "pad_token_id": None, "bos_token_id": 0, "eos_token_id": 0}
ROTARY = SIZES | {"intermediate_size": 128, "num_key_value_heads": 2, "rope_parameters": ROPE}
COMMON = ROTARY | {"head_dim": 64, "rms_norm_eps": 0.01}

YARN = {"rope_type": "yarn", "rope_theta": 500.0, "factor": 3.2, "original_max_position_embeddings": 160}
LONGROPE = {"rope_type": "longrope", "rope_theta": 500.0, "partial_rotary_factor": 0.75}
LONGROPE |= {"short_factor": [1 + j / 20 for j in range(24)], "long_factor": [1 + j / 3 for j in range(24)]}
SLIDING = {"sliding_window": 24, "layer_types": ["sliding_attention", "full_attention"]}
BY_KIND = {"sliding_attention": ROPE | {"rope_theta": 50.0}, "full_attention": YARN}
EXPERTS = {"num_experts": 8, "num_experts_per_tok": 3, "moe_intermediate_size": 128, "intermediate_size": 192}
GROUPED = {"n_routed_experts": 16, "num_experts_per_tok": 5, "moe_intermediate_size": 128, "n_group": 4}
GROUPED |= {"topk_group": 3, "routed_scaling_factor": 1.7, "first_k_dense_replace": 1, "n_shared_experts": 2}
LATENT = {"num_attention_heads": 2, "num_key_value_heads": 2, "kv_lora_rank": 512, "qk_rope_head_dim": 64}
MULTIPLIERS = {"embedding_multiplier": 3.0, "residual_multiplier": 0.22, "attention_multiplier": 0.2}
PIXTRAL = {"hidden_size": 32, "intermediate_size": 32, "num_hidden_layers": 1, "num_attention_heads": 2}
GEMMA3 = COMMON | SLIDING | {"rope_parameters": BY_KIND, "query_pre_attn_scalar": 40}
PROPORTIONAL = {"rope_type": "proportional", "partial_rotary_factor": 0.25, "rope_theta": 500.0}
GEMMA4 = COMMON | SLIDING | {"rope_parameters": BY_KIND | {"full_attention": PROPORTIONAL}, "global_head_dim": 128}
GEMMA4 |= {"final_logit_softcapping": 1.5, "hidden_size_per_layer_input": 0, "pad_token_id": 0}
DELTA = {"layer_types": ["linear_attention", "full_attention"], "linear_num_key_heads": 2, "linear_num_value_heads": 4}
MAMBA = SIZES | {"intermediate_size": 128, "num_key_value_heads": 2, "head_dim": 64, "layer_norm_epsilon": 0.01}
MAMBA |= {"mamba_num_heads": 4, "n_groups": 2, "chunk_size": 8, "time_step_min": 1e-9, "time_step_floor": 1e-9}
MAMBA |= GROUPED | {"moe_shared_expert_intermediate_size": 256}
del MAMBA["first_k_dense_replace"], MAMBA["num_hidden_layers"]

# A name is a model_type, and after a slash, a variant.
TEXT = {
    "llama": COMMON,
    "llama/biased": COMMON | {"attention_bias": True, "mlp_bias": True, "hidden_act": "gelu"},
    "mistral": COMMON | {"sliding_window": 24},
    "ministral": COMMON | SLIDING,
    "ministral3": COMMON
    | {"rope_parameters": YARN | {"original_max_position_embeddings": 32, "factor": 16.0, "llama_4_scaling_beta": 0.5}},
    "mistral3": {
        "text_config": COMMON | {"model_type": "mistral", "sliding_window": None},
        "vision_config": PIXTRAL | {"model_type": "pixtral"},
        "tie_word_embeddings": False,
    },
    # With two experts a token, one near tie that rounding decides the other way doubles the distance.
    "mixtral": COMMON | {"num_local_experts": 8, "num_experts_per_tok": 6},
    "phi3": COMMON | {"rope_parameters": ROPE | {"partial_rotary_factor": 0.75}},
    "phi3/long": COMMON | {"rope_parameters": LONGROPE, "original_max_position_embeddings": 32},
    "smollm3": COMMON | {"no_rope_layers": [0, 1], "rope_parameters": YARN},
    "granite": COMMON
    | MULTIPLIERS
    | {"vocab_size": VOCABULARY + 3, "logits_scaling": 0.7, "tie_word_embeddings": True},
    "granitemoe": COMMON | MULTIPLIERS | {"logits_scaling": 2.0, "num_local_experts": 8, "num_experts_per_tok": 3},
    "qwen2": COMMON | {"use_sliding_window": True, "sliding_window": 24, "max_window_layers": 1},
    "qwen2_moe": COMMON | EXPERTS | {"shared_expert_intermediate_size": 256, "mlp_only_layers": [0]},
    "qwen3": COMMON,
    "qwen3_moe": COMMON | EXPERTS,
    "qwen3_next": COMMON | EXPERTS | DELTA | {"shared_expert_intermediate_size": 128},
    "gemma2": COMMON
    | SLIDING
    | {"query_pre_attn_scalar": 40, "attn_logit_softcapping": 2.0, "final_logit_softcapping": 1.5},
    "gemma3_text": GEMMA3,
    "gemma3": {"text_config": GEMMA3, "vision_config": PIXTRAL | {"image_size": 32}, "mm_tokens_per_image": 4},
    "gemma4_text/borrowing": GEMMA4
    | {"num_hidden_layers": 4, "layer_types": SLIDING["layer_types"] * 2, "num_kv_shared_layers": 2}
    | {"use_double_wide_mlp": True, "hidden_size_per_layer_input": 64, "vocab_size_per_layer_input": VOCABULARY},
    "gemma4/experts": {
        "text_config": GEMMA4
        | {"attention_k_eq_v": True, "num_global_key_value_heads": 1, "enable_moe_block": True}
        | {"num_experts": 8, "top_k_experts": 6, "moe_intermediate_size": 128}
    },
    "glm": COMMON,
    "glm4": COMMON,
    "glm4_moe": COMMON | GROUPED | {"use_qk_norm": True, "attention_bias": True},
    "olmo2": COMMON,
    "olmo3": COMMON | SLIDING | {"rope_parameters": BY_KIND},
    "olmoe": COMMON | {"num_experts": 8, "num_experts_per_tok": 3},
    "cohere": ROTARY | {"layer_norm_eps": 0.01, "use_qk_norm": True, "logit_scale": 1.7},
    "cohere2": ROTARY | SLIDING | {"layer_norm_eps": 0.01, "logit_scale": 1.7},
    "stablelm": ROTARY | {"layer_norm_eps": 0.01, "use_qkv_bias": True},
    "stablelm/parallel": ROTARY | {"layer_norm_eps": 0.01, "qk_layernorm": True, "use_parallel_residual": True},
    "starcoder2": ROTARY | {"norm_epsilon": 0.01, "sliding_window": 24},
    "gpt2": SIZES | {"n_inner": 192, "layer_norm_epsilon": 0.01, "scale_attn_by_inverse_layer_idx": True},
    "opt": SIZES | {"ffn_dim": 192},
    "opt/350m": SIZES | {"ffn_dim": 192, "do_layer_norm_before": False, "word_embed_proj_dim": 128},
    "gpt_oss": COMMON
    | SLIDING
    | {"num_local_experts": 8, "num_experts_per_tok": 6, "rope_parameters": YARN | {"truncate": False}},
    "deepseek_v2": ROTARY
    | GROUPED
    | LATENT
    | {"q_lora_rank": None, "topk_method": "group_limited_greedy"}
    | {"rope_parameters": YARN | {"mscale": 2.0, "mscale_all_dim": 0.7}},
    "deepseek_v3": ROTARY
    | GROUPED
    | LATENT
    | {"q_lora_rank": 128, "rope_parameters": YARN | {"mscale": 1.0, "mscale_all_dim": 1.0}},
    "kimi_linear": SIZES
    | LATENT
    | EXPERTS
    | {"num_experts_per_tok": 6, "rms_norm_eps": 0.01, "linear_num_heads": 2, "layer_types": DELTA["layer_types"]},
    "nemotron_h": MAMBA | {"hybrid_override_pattern": "M*-E"},
    "nemotron_h/latent": MAMBA | {"hybrid_override_pattern": "ME", "moe_latent_size": 128},
}

IMAGE_TOKEN = 7
TOWER = {"depth": 3, "hidden_size": 128, "intermediate_size": 192, "num_heads": 2, "out_hidden_size": 256}
TOWER |= {"patch_size": 8, "num_position_embeddings": 25, "deepstack_visual_indexes": [0, 1]}
MARKERS = {"image_token_id": IMAGE_TOKEN, "vision_start_token_id": 8, "vision_end_token_id": 9, "video_token_id": 10}
SECTIONS = ROPE | {"mrope_section": [14, 10, 8], "mrope_interleaved": True}
VISION = {
    "qwen3_vl": MARKERS | {"text_config": COMMON | {"rope_parameters": SECTIONS}, "vision_config": TOWER},
    "qwen3_vl_moe": MARKERS
    | {
        "text_config": COMMON
        | EXPERTS
        | {"num_experts_per_tok": 6, "moe_intermediate_size": 192, "rope_parameters": SECTIONS},
        "vision_config": TOWER,
    },
    "qwen3_5": MARKERS
    | {
        "text_config": COMMON | DELTA | {"rope_parameters": SECTIONS | {"mrope_section": [3, 3, 2]}},
        "vision_config": TOWER | {"deepstack_visual_indexes": []},
    },
}

ENCODER = SIZES | {"intermediate_size": 192, "layer_norm_eps": 0.01}
ENCODERS = {"bert": ENCODER, "xlm-roberta": ENCODER | {"pad_token_id": 1, "type_vocab_size": 1}}
ENCODERS |= {"qwen2/bidirectional": COMMON | {"is_causal": False}}
OPTIONS = TEXT | VISION | ENCODERS


def loader(family):
    return (
        transformers.AutoModelForImageTextToText
        if "text_config" in OPTIONS[family]
        else transformers.AutoModelForCausalLM
    )


def random_like(name, tensor, module):
    """Every tensor gets values that matter, whatever its initial ones were."""
    shape, kind = tensor.shape, type(module).__name__
    if name.endswith("A_log"):
        return uniform(shape, -3, 2)  # from heads that remember the whole prompt to heads that forget at once
    if name.endswith("dt_bias"):
        return uniform(shape, -5, 0)
    if name.endswith("sinks"):
        return uniform(shape, 0, 4)
    if name.endswith("q_norm.weight") and kind.startswith("Gemma4"):
        return uniform(shape, 0.15, 0.35)  # its scores are not scaled
    if name.endswith(("q_norm.weight", "k_norm.weight")):
        return uniform(shape, 0.6, 1.4)  # attention that is spread evenly averages to nothing, and hides faults
    if len(shape) == 1 or name.endswith("bias"):
        return uniform(shape, -0.3, 0.3) + (tensor == 1).all()
    if isinstance(module, torch.nn.Embedding):
        return torch.randn(shape) / (2 if "pos_embed" in name else 32)  # or a tied head only repeats its input
    fan_in = shape[-2] if kind in ("Conv1D", "GptOssExperts") else math.prod(shape[1:]) if "Conv" in kind else shape[-1]
    if kind == "GptOssExperts":
        return torch.randn(shape) / math.sqrt(fan_in) * (4 if "gate_up" in name else 1 / 8)  # some reach the limit
    # With wide scores, rounding seldom swaps an expert of much weight.
    return torch.randn(shape) / math.sqrt(fan_in) * (2 if name.endswith(("gate.weight", "router.weight")) else 1)


def save_random(family, folder, auto_class=None, **changes):
    options = json.loads(json.dumps(OPTIONS[family] | changes))
    model = (auto_class or loader(family)).from_config(
        transformers.AutoConfig.for_model(family.split("/")[0], **options)
    )
    torch.manual_seed(0)
    for name, tensor in model.state_dict().items():
        tensor.copy_(random_like(name, tensor, model.get_submodule(name.rpartition(".")[0])))
    model.bfloat16().save_pretrained(folder)
    return folder
