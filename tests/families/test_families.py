"""Holds each family to the accuracy rule, on a tiny random checkpoint that transformers saves.

SLUICE_TEST_DEVICE=cuda runs the server on the GPU.
"""

import json
import os
import re

import pytest
import torch
import transformers
from check_real_widths import VOCABULARY, Scenario, random_unquantised, run_scenario
from oracle import FP8_BLOCK, dequantised, distance
from safetensors.torch import load_file, save_file

DEVICE = os.environ.get("SLUICE_TEST_DEVICE", "cpu")
FLAGS = f"--device {DEVICE} --skip-tokenizer-init --threads 1 --max-num-seqs 8 --kv-cache-memory-bytes 20000000".split()
if DEVICE == "cuda":
    FLAGS.append("--precision=fp8_prefill=bf16")  # the oracle here rounds no inputs; accuracy_test has one that does
SCENARIOS = [Scenario("prefill", [150, 101], 0), Scenario("decode", [5, 20, 33, 70], 50)]

# The widths are those that the GPU kernels take. Each family adds values that are not its defaults.
COMMON = {
    "vocab_size": VOCABULARY,
    "hidden_size": 256,
    "intermediate_size": 128,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "head_dim": 64,
    "max_position_embeddings": 512,
    "rms_norm_eps": 0.01,
    "rope_parameters": {"rope_type": "default", "rope_theta": 500.0},
    "pad_token_id": None,
    "bos_token_id": 0,
    "eos_token_id": 0,
}
YARN = {"rope_type": "yarn", "rope_theta": 500.0, "factor": 3.2, "original_max_position_embeddings": 160}
EXPERTS = {"num_experts": 8, "num_experts_per_tok": 3, "moe_intermediate_size": 128, "intermediate_size": 192}
MULTIPLIERS = {"embedding_multiplier": 3.0, "residual_multiplier": 0.22, "attention_multiplier": 0.2}
VISION = {"model_type": "pixtral", "hidden_size": 32, "intermediate_size": 32, "num_hidden_layers": 1}
FAMILIES = {
    "llama": {},
    "mistral": {"sliding_window": 160},
    "ministral": {"sliding_window": 160, "layer_types": ["full_attention", "sliding_attention"]},
    "ministral3": {"rope_parameters": YARN | {"llama_4_scaling_beta": 0.1}},
    "mistral3": {
        "text_config": COMMON | {"model_type": "mistral", "sliding_window": None},
        "vision_config": VISION | {"num_attention_heads": 2},
        "tie_word_embeddings": False,
    },
    # With two experts a token, one near tie that rounding decides the other way doubles the distance.
    "mixtral": {"num_local_experts": 8, "num_experts_per_tok": 6},
    "phi3": {"rope_parameters": COMMON["rope_parameters"] | {"partial_rotary_factor": 0.75}},
    "smollm3": {"no_rope_layers": [0, 1], "rope_parameters": YARN},
    "granite": MULTIPLIERS | {"vocab_size": VOCABULARY + 3, "logits_scaling": 0.7, "tie_word_embeddings": True},
    "granitemoe": MULTIPLIERS | {"logits_scaling": 2.0, "num_local_experts": 8, "num_experts_per_tok": 3},
    "qwen3": {},
    "qwen3_moe": EXPERTS,
    "qwen3_next": EXPERTS
    | {
        "layer_types": ["linear_attention", "full_attention"],
        "shared_expert_intermediate_size": 128,
        "linear_num_key_heads": 2,
        "linear_num_value_heads": 4,
    },
}
# The families whose projections are renamed, split or gathered.
QUANTISED = ["mixtral", "phi3", "qwen3_next"]
PROJECTION = re.compile(r".*(_proj|_qkvz|\.w[123])\.weight")
FP8_WEIGHTS = {"type": "float", "num_bits": 8, "strategy": "block", "block_structure": [FP8_BLOCK, FP8_BLOCK]}


def loader(family):
    return transformers.AutoModelForImageTextToText if family == "mistral3" else transformers.AutoModelForCausalLM


def save_random(family, folder):
    options = FAMILIES[family] if family == "mistral3" else COMMON | FAMILIES[family]
    model = loader(family).from_config(transformers.AutoConfig.for_model(family, **json.loads(json.dumps(options))))
    torch.manual_seed(0)
    for name, weight in model.named_parameters():
        weight.data = random_unquantised(name, weight.shape)
        if name.endswith(("layernorm.weight", "model.norm.weight")) and family != "qwen3_next":
            weight.data += 1
        if "embed_tokens" in name:
            weight.data /= 32  # or a tied head only repeats its input
        if name.endswith(("gate.weight", "router.weight")):
            weight.data *= 2  # so that rounding seldom swaps an expert of much weight
    model.bfloat16().save_pretrained(folder)


def quantise(folder, target):
    """Writes the checkpoint to `target` in blocks of FP8, and leaves in `folder` the values that those stand for."""
    stored = load_file(folder / "model.safetensors")
    for name in list(filter(PROJECTION.fullmatch, stored)):
        blocks = stored[name].float().unflatten(1, (-1, FP8_BLOCK)).unflatten(0, (-1, FP8_BLOCK))
        scales = blocks.abs().amax((1, 3)) / 448
        scales *= 2.0 ** torch.randint(4, scales.shape)
        stored[name] = (blocks / scales[:, None, :, None]).reshape_as(stored[name]).to(torch.float8_e4m3fn)
        stored[f"{name}_scale_inv"] = scales
    config = json.loads((folder / "config.json").read_text())
    groups = {"all": {"targets": ["Linear"], "weights": FP8_WEIGHTS}}
    config["quantization_config"] = {"quant_method": "compressed-tensors", "config_groups": groups}
    target.mkdir()
    (target / "config.json").write_text(json.dumps(config))
    save_file(stored, target / "model.safetensors")
    save_file(dequantised(stored), folder / "model.safetensors")


@torch.no_grad()
def expected(model, results):
    rows = []
    for result in results:
        tokens = torch.tensor(result.tokens)
        logits = model(input_ids=tokens[None, :-1], use_cache=False).logits[0]
        rows.append(logits.float().log_softmax(-1).gather(-1, tokens[1:, None])[-len(result.logprobs) :, 0])
    return torch.cat(rows)


def shares_of_limit(family, saved, server, served):
    """For each scenario, our distance from float32 over twice that of transformers in bfloat16."""
    torch.set_num_threads(1)
    wide, narrow = (
        loader(family).from_pretrained(saved, dtype=dtype, experts_implementation="eager")
        for dtype in (torch.float32, torch.bfloat16)
    )
    for scenario in SCENARIOS:
        results = run_scenario(server.url, str(served), scenario)
        exact = expected(wide, results)
        ours = distance(torch.tensor([value for result in results for value in result.logprobs]), exact)
        limit = 2 * distance(expected(narrow, results), exact)
        print(f"{family}, {served.name}, {scenario.name}: distance {ours:.4f}, limit {limit:.4f}")
        yield ours / limit


@pytest.mark.parametrize(("family", "form"), [(f, "bf16") for f in FAMILIES] + [(f, "fp8") for f in QUANTISED])
def test_log_probabilities_are_those_of_transformers(family, form, serve, tmp_path):
    saved, served = tmp_path / "bf16", tmp_path / form
    save_random(family, saved)
    if form == "fp8":
        quantise(saved, served)
    with serve(served, *FLAGS) as server:
        assert all(share <= 1 for share in shares_of_limit(family, saved, server, served))


@pytest.mark.parametrize(
    ("family", "wrong"),
    [
        ("granitemoe", {"residual_multiplier": 0.3}),
        ("qwen3_moe", {"norm_topk_prob": True}),
        ("smollm3", {"no_rope_layers": [1, 1]}),
    ],
)
def test_a_wrong_detail_shows(family, wrong, serve, tmp_path):
    save_random(family, tmp_path)
    with serve(tmp_path, *FLAGS, "--hf-overrides", json.dumps(wrong)) as server:
        assert next(shares_of_limit(family, tmp_path, server, tmp_path)) > 1
