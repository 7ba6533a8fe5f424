"""Holds each family to the accuracy rule, on a tiny random checkpoint that transformers saves.

SLUICE_TEST_DEVICE=cuda runs the server on the GPU.
"""

import json
import re
import shutil

import pytest
import torch
from check_real_widths import VOCABULARY, Scenario, run_scenario
from driving import BACKENDS, DEVICE, assert_accurate, drive, load
from oracle import FP8_BLOCK, dequantised, distance, log_probabilities
from safetensors.torch import load_file, save_file
from tiny_models import LONGROPE, SLIDING, TEXT, loader, save_random
from transformers.integrations.mxfp4 import convert_moe_packed_tensors

FLAGS = f"--device {DEVICE} --skip-tokenizer-init --threads 1 --max-num-seqs 8 --kv-cache-memory-bytes 20000000".split()
if DEVICE == "cuda":
    FLAGS.append("--precision=fp8_prefill=bf16")  # the oracle here rounds no inputs; accuracy_test has one that does
SCENARIOS = [Scenario("prefill", [150, 101], 0), Scenario("decode", [5, 20, 33, 70], 50)]

# The families whose projections are renamed, split or gathered.
QUANTISED = ["mixtral", "phi3", "qwen3_next", "deepseek_v3"]
PROJECTION = re.compile(r".*(_proj|_qkvz|\.w[123])\.weight")
FP8_WEIGHTS = {"type": "float", "num_bits": 8, "strategy": "block", "block_structure": [FP8_BLOCK, FP8_BLOCK]}


@pytest.fixture(scope="session")
def checkpoint(tmp_path_factory):
    root = tmp_path_factory.mktemp("families")

    def saved(family):
        folder = root / family.replace("/", "-")
        return folder if folder.exists() else save_random(family, folder)

    return saved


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
    return torch.cat([log_probabilities(model, result.tokens)[-len(result.logprobs) :] for result in results])


def shares_of_limit(family, saved, server, served):
    """For each scenario, our distance from float32 over twice that of transformers in bfloat16."""
    wide, narrow = (load(loader(family), saved, dtype) for dtype in (torch.float32, torch.bfloat16))
    for scenario in SCENARIOS:
        results = run_scenario(server.url, str(served), scenario)
        exact = expected(wide, results)
        ours = distance(torch.tensor([value for result in results for value in result.logprobs]), exact)
        limit = 2 * distance(expected(narrow, results), exact)
        print(f"{family}, {served.name}, {scenario.name}: distance {ours:.4f}, limit {limit:.4f}")
        yield ours / limit


@pytest.mark.skipif(DEVICE != "cpu", reason="the reference back end is the same on every machine")
@pytest.mark.parametrize("family", TEXT)
def test_the_reference_back_end_computes_what_transformers_does(family, checkpoint):
    folder, tokens = checkpoint(family), torch.randint(VOCABULARY, (48,), generator=torch.manual_seed(1)).tolist()
    ours = drive(folder, "reference", sequences=[tokens])["logprobs"]
    assert_accurate(ours, "reference", lambda dtype: log_probabilities(load(loader(family), folder, dtype), tokens))


OLDER_YARN = {"type": "yarn", "factor": 3.2, "original_max_position_embeddings": 160}
OLDER_LONGROPE = {"type": "longrope", "short_factor": LONGROPE["short_factor"], "long_factor": LONGROPE["long_factor"]}
# What releases have in place of the keys that transformers saves now. An absent key takes the family's default.
RELEASED = {
    "gemma2": {},
    "gemma3_text": {"rope_scaling": {"rope_type": "linear", "factor": 8.0}, "sliding_window_pattern": 2},
    "gemma4/experts": {"global_head_dim": 128, "num_global_key_value_heads": 1},
    "olmo3": {"rope_scaling": OLDER_YARN | {"rope_type": "yarn"}, "layer_types": SLIDING["layer_types"]},
    "cohere2": {"sliding_window_pattern": 2},
    "qwen2": {"rope_theta": 300.0},
    "glm4": {},
    "stablelm": {},
    "gpt_oss": {},
    "phi3/long": {"rope_scaling": OLDER_LONGROPE, "partial_rotary_factor": 0.75},
    "deepseek_v3": {"rope_scaling": OLDER_YARN | {"mscale": 1.0, "mscale_all_dim": 1.0}},
    "nemotron_h": {"hybrid_override_pattern": "M*-E", "time_step_limit": [0.0, float("inf")]},
}
NEWER = ["rope_parameters", "layer_types", "per_layer_config", "layers_block_type", "_sliding_window_pattern"]
OPTIONAL = ["partial_rotary_factor", "hidden_activation", "rms_norm_eps", "tie_word_embeddings", "attention_bias"]


@pytest.mark.parametrize("family", RELEASED)
def test_older_and_sparser_configs(family, checkpoint, tmp_path):
    folder, tokens = shutil.copytree(checkpoint(family), tmp_path / "older"), list(range(100, 140))
    config = json.loads((folder / "config.json").read_text())
    text = config.get("text_config", config)
    for key in NEWER + OPTIONAL:
        text.pop(key, None)
    text |= RELEASED[family]
    (folder / "config.json").write_text(json.dumps(config))
    ours = drive(folder, "reference", sequences=[tokens])["logprobs"]
    assert_accurate(ours, "reference", lambda dtype: log_probabilities(load(loader(family), folder, dtype), tokens))


def test_gpt_oss_with_its_experts_in_mxfp4(checkpoint, tmp_path):
    folder = checkpoint("gpt_oss")
    stored, plain = load_file(folder / "model.safetensors"), {}
    for name in [name for name in stored if re.fullmatch(r".*\.experts\.\w+_proj", name)]:
        experts, cols, rows = stored.pop(name).shape
        blocks = stored[f"{name}_blocks"] = torch.randint(256, (experts, rows, cols // 32, 16), dtype=torch.uint8)
        scales = stored[f"{name}_scales"] = torch.randint(117, 122, blocks.shape[:-1], dtype=torch.uint8)
        plain[name] = convert_moe_packed_tensors(blocks, scales)
    config = json.loads((folder / "config.json").read_text()) | {"quantization_config": {"quant_method": "mxfp4"}}
    (tmp_path / "config.json").write_text(json.dumps(config))
    save_file(stored, tmp_path / "model.safetensors")

    def compute(dtype):
        model = load(loader("gpt_oss"), folder, dtype)
        model.load_state_dict(plain, strict=False)
        return log_probabilities(model, tokens)

    tokens = list(range(100, 200))
    for backend in BACKENDS:
        assert_accurate(drive(tmp_path, backend, sequences=[tokens])["logprobs"], backend, compute)


def test_longrope_has_its_short_factors_in_a_short_context(checkpoint):
    folder, tokens = checkpoint("phi3/long"), list(range(100, 132))
    ours = drive(folder, "reference", sequences=[tokens], context=32)["logprobs"]
    assert_accurate(ours, "reference", lambda dtype: log_probabilities(load(loader("phi3"), folder, dtype), tokens))


@pytest.mark.parametrize(("family", "form"), [(f, "bf16") for f in TEXT] + [(f, "fp8") for f in QUANTISED])
def test_log_probabilities_are_those_of_transformers(family, form, serve, checkpoint, tmp_path):
    saved = served = checkpoint(family)
    if form == "fp8":
        saved, served = shutil.copytree(saved, tmp_path / "rounded"), tmp_path / form
        quantise(saved, served)
    with serve(served, *FLAGS) as server:
        assert all(share <= 1 for share in shares_of_limit(family, saved, server, served))


@pytest.mark.parametrize(
    ("family", "wrong"),
    [
        ("granitemoe", {"residual_multiplier": 0.3}),
        ("qwen3_moe", {"norm_topk_prob": True}),
        ("smollm3", {"no_rope_layers": [1, 1]}),
        ("gemma2", {"sliding_window": 25}),
        ("deepseek_v3", {"rope_interleave": False}),
    ],
)
def test_a_wrong_detail_shows(family, wrong, serve, checkpoint):
    folder = checkpoint(family)
    with serve(folder, *FLAGS, "--hf-overrides", json.dumps(wrong)) as server:
        assert next(shares_of_limit(family, folder, server, folder)) > 1
