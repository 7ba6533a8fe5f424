"""Whole models that llama.cpp's converter wrote, against transformers on the checkpoints that it was given."""

import itertools
import json
import os
import subprocess
import sys
from pathlib import Path

import outside
import pytest
import torch
import transformers
from driving import BACKENDS, Refused, assert_accurate, drive, load
from oracle import log_probabilities
from safetensors.torch import load_file, save_file
from test_vectors import SEQUENCES, declare
from test_vision import assert_reads_images, save_as_released
from tiny_models import IMAGE_TOKEN, ROPE, TEXT, VISION, VOCABULARY, YARN, loader, save_random
from transformers.integrations.mxfp4 import convert_moe_packed_tensors
from weights import write_gguf

TOKENS = torch.randint(VOCABULARY, (40,), generator=torch.manual_seed(1)).tolist()
LLAMA3 = {"rope_type": "llama3", "factor": 8.0, "low_freq_factor": 1.0, "high_freq_factor": 4.0}
LLAMA3 |= {"original_max_position_embeddings": 32}
SLOPES = {"mscale": 0.7, "mscale_all_dim": 0.7}
USUAL_BASE = {"rope_theta": 1e4}
SIX_LAYERS = {"num_hidden_layers": 6, "layer_types": 5 * ["sliding_attention"] + ["full_attention"]}

# A file cannot hold every option, so these take the values that the family's releases have.
CHANGES = {
    "llama": {"rope_parameters": ROPE | LLAMA3},
    "llama/biased": {"hidden_act": "silu"},
    "mistral": {"sliding_window": None},
    "ministral3": {"rope_parameters": TEXT["ministral3"]["rope_parameters"] | SLOPES},
    "phi3": {"sliding_window": 24},
    "qwen2": {"use_sliding_window": False},
    "qwen2_moe": {"mlp_only_layers": []},
    "qwen3_moe": {"norm_topk_prob": True},
    "gemma2": {"query_pre_attn_scalar": 64, "rope_parameters": ROPE | USUAL_BASE},
    "gemma3_text": {"query_pre_attn_scalar": 64} | SIX_LAYERS,
    "glm": {"rope_parameters": ROPE | USUAL_BASE, "rms_norm_eps": 1e-5},
    "olmoe": {"rms_norm_eps": 1e-5},
    "cohere2": {"num_hidden_layers": 4, "layer_types": SIX_LAYERS["layer_types"][2:]},
    "stablelm": {"rope_parameters": ROPE | USUAL_BASE},
    "stablelm/parallel": {"rope_parameters": ROPE | USUAL_BASE, "qk_layernorm": False},
    "starcoder2": {"sliding_window": 4096},
    "gpt2": {"scale_attn_by_inverse_layer_idx": False},
    "deepseek_v2": {"rope_parameters": YARN | SLOPES},
    "kimi_linear": {"mlp_layer_types": ["sparse", "sparse"]},
    "nemotron_h": {"hybrid_override_pattern": "M*E"},
    "nemotron_h/dense": {"hybrid_override_pattern": "M*-"},
}
NOT_CONVERTED = {"ministral", "opt", "opt/350m", "gemma3"}  # the last is gemma3_text with a tower
FAMILIES = [family for family in TEXT if family not in NOT_CONVERTED] + ["nemotron_h/dense"]


def as_released(family, config):
    """The converter reads keys that releases have, and that transformers no longer writes."""
    config |= {"n_ctx": 512, "rotary_pct": 1.0} if family in ("gpt2", "cohere2") else {}
    if family == "phi3":
        config["original_max_position_embeddings"] = 512
    if family == "kimi_linear":
        config["linear_attn_config"] = {"full_attn_layers": [2], "short_conv_kernel_size": 4, "head_dim": 128}
        config["num_shared_experts"], config["first_k_dense_replace"] = 1, 0
    return config


@pytest.fixture(scope="module")
def convert():
    environment = os.environ | {"PYTHONPATH": str(outside.llama_cpp_converter())}
    command = [sys.executable, Path(__file__).with_name("convert.py")]
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True, env=environment) as child:

        def run(folder, kind="ALL_F32", **options):
            file = folder / ("mmproj.gguf" if options.get("tower") else "model.gguf")
            request = {"folder": str(folder), "file": str(file), "kind": kind, **options}
            print(json.dumps(request), file=child.stdin, flush=True)
            failure = json.loads(child.stdout.readline())
            assert not failure, failure
            return file

        yield run


def saved_for_conversion(family, folder):
    """Returns a function that gives transformers' result in a dtype."""
    known = family.removesuffix("/dense")
    save_random(known, folder, **CHANGES.get(family, {}))
    models = {dtype: load(loader(known), folder, dtype) for dtype in (torch.float32, torch.bfloat16)}
    (folder / "config.json").write_text(
        json.dumps(as_released(family, json.loads((folder / "config.json").read_text())))
    )
    # Gemma's converter counts the tokens.
    vocabulary = {"model": {"vocab": list(range(VOCABULARY))}, "added_tokens": []}
    (folder / "tokenizer.json").write_text(json.dumps(vocabulary))
    return lambda dtype: log_probabilities(models[dtype], TOKENS)


@pytest.mark.parametrize("family", FAMILIES)
def test_a_converted_family_computes_what_transformers_does(family, convert, tmp_path):
    compute = saved_for_conversion(family, tmp_path)
    assert_accurate(drive(convert(tmp_path), "reference", sequences=[TOKENS])["logprobs"], "reference", compute)


@pytest.mark.parametrize("family", ["llama/biased", "qwen3_next", "gemma4/experts", "deepseek_v3"])
def test_fused_tensors_in_bf16(family, convert, tmp_path):
    compute = saved_for_conversion(family, tmp_path)
    file = convert(tmp_path, "MOSTLY_BF16", fuse_qkv=True, fuse_gate_up_exps=family != "deepseek_v3")
    for backend in BACKENDS:
        assert_accurate(drive(file, backend, sequences=[TOKENS])["logprobs"], backend, compute)


@pytest.mark.parametrize("family", VISION)
def test_a_projector_beside_its_model(family, convert, tmp_path):
    save_as_released(family, tmp_path)
    model = convert(tmp_path, tokens=[*map(str, range(IMAGE_TOKEN)), "<|image_pad|>"])
    projector = convert(tmp_path, "MOSTLY_BF16", tower=True)
    # These sort first: one is damaged, and one is another model's.
    (tmp_path / "a-mmproj.gguf").write_bytes(projector.read_bytes()[:100])
    other = {"clip.projector_type": "qwen3vl_merger", "clip.vision.projection_dim": 512}
    write_gguf(tmp_path / "b-mmproj.gguf", {}, "clip", other)
    assert_reads_images(family, tmp_path, model, "reference")


def test_gpt_oss_in_mxfp4_as_released_and_converted(convert, tmp_path):
    wide, narrow = save_random("gpt_oss", tmp_path / "wide"), tmp_path / "mxfp4"
    tensors = load_file(wide / "model.safetensors")
    packed = dict(tensors)
    for name in [name for name in tensors if name.endswith(("experts.gate_up_proj", "experts.down_proj"))]:
        experts, cols, rows = packed.pop(name).shape
        blocks = packed[f"{name}_blocks"] = torch.randint(256, (experts, rows, cols // 32, 16), dtype=torch.uint8)
        scales = packed[f"{name}_scales"] = torch.randint(118, 122, blocks.shape[:-1], dtype=torch.uint8)
        tensors[name] = convert_moe_packed_tensors(blocks, scales).cpu().contiguous()
    narrow.mkdir()
    save_file(tensors, wide / "model.safetensors")
    save_file(packed, narrow / "model.safetensors")
    config = json.loads((wide / "config.json").read_text()) | {"quantization_config": {"quant_method": "mxfp4"}}
    (narrow / "config.json").write_text(json.dumps(config))
    for backend, model in itertools.product(BACKENDS, [narrow, convert(narrow)]):
        ours = drive(model, backend, sequences=[TOKENS])["logprobs"]
        assert_accurate(ours, backend, lambda dtype: log_probabilities(load(loader("gpt_oss"), wide, dtype), TOKENS))


@pytest.mark.parametrize(
    ("family", "mode", "rows"),
    [("bert", "mean", slice(None)), ("xlm-roberta", "cls", slice(1)), ("qwen3", "lasttoken", slice(-1, None))],
)
def test_embedders(family, mode, rows, convert, tmp_path):
    declare(save_random(family, tmp_path, transformers.AutoModel), {"pooling_mode": mode})
    model = load(transformers.AutoModel, tmp_path, torch.float32)
    reply = drive(convert(tmp_path), "reference", sequences=SEQUENCES[:3])
    assert_accurate(
        reply["vectors"],
        "reference",
        lambda _: torch.stack(
            [model(torch.tensor([each])).last_hidden_state[0, rows].mean(0) for each in SEQUENCES[:3]]
        ),
    )


def test_rerankers(convert, tmp_path):
    auto_class = transformers.AutoModelForSequenceClassification
    for family in ("xlm-roberta", "bert"):
        save_random(family, tmp_path / family, auto_class, id2label={0: "relevant"})
    model = load(auto_class, tmp_path / "xlm-roberta", torch.float32)
    reply = drive(convert(tmp_path / "xlm-roberta"), "reference", sequences=SEQUENCES[:3])
    assert reply["labels"] == ["relevant"]
    assert_accurate(
        reply["vectors"],
        "reference",
        lambda _: torch.cat([model(torch.tensor([each])).logits for each in SEQUENCES[:3]]),
    )
    with pytest.raises(Refused, match="the converter drops BERT's pooler"):
        drive(convert(tmp_path / "bert"), "reference", sequences=SEQUENCES[:3])
