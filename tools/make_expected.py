"""Writes what transformers computes into tests/data/expected, for the accuracy and rope tests.

Usage: python tools/make_expected.py CHECKPOINT_FOLDER_OR_HUB_ID[:Q8_0]...
"""

import json
import sys
from pathlib import Path
from typing import Any

import gguf
import torch
import transformers
from huggingface_hub import snapshot_download
from oracle import Json, Oracle, Tensors, distance, log_probabilities
from safetensors.torch import load_file
from tokenizers import Tokenizer
from transformers.models.llama.modeling_llama import LlamaRotaryEmbedding

EXPECTED = Path(__file__).resolve().parent.parent / "tests/data/expected"
TOKENS = 700

LLAMA3 = {"factor": 8.0, "low_freq_factor": 1.0, "high_freq_factor": 4.0, "original_max_position_embeddings": 8192}
YARN = {"rope_type": "yarn", "factor": 4.0, "original_max_position_embeddings": 32768}
ROPE_SETTINGS: list[Json] = [
    {},
    {"rope_theta": 1e6, "rope_scaling": None},
    {"rope_theta": 1e4, "rope_scaling": {"type": "linear", "factor": 4.0}},
    {"rope_theta": 5e5, "rope_scaling": {"rope_type": "llama3", **LLAMA3}},
    {"rope_parameters": {"rope_type": "llama3", "rope_theta": 5e5, **LLAMA3, "factor": 32.0}},
    {"rope_theta": 1e6, "rope_scaling": YARN},
    {"rope_parameters": {"rope_type": "yarn", "factor": 2.0, "rope_theta": 1e7, "partial_rotary_factor": 0.25}},
    {"rope_parameters": {**YARN, "rope_theta": 1e4, "beta_fast": 16, "truncate": False, "attention_factor": 1.5}},
    {"rope_parameters": {**YARN, "rope_theta": 1e4, "mscale": 1.0, "mscale_all_dim": 0.7}},
]


def write(name: str, content: Json) -> None:
    made_with = {"torch": torch.__version__, "transformers": transformers.__version__}
    text = json.dumps({"made_with": made_with, **content}, separators=(",", ":"))
    (EXPECTED / f"{name}.json").write_text(text + "\n")


def as_in_gguf(stored: Tensors, kind: str) -> Tensors:
    """The values that llama.cpp's converter writes, in their original places. It leaves routers and vectors alone."""
    quantisation = gguf.GGMLQuantizationType[kind]
    rounded = {
        name: torch.tensor(gguf.dequantize(gguf.quantize(tensor.float().numpy(), quantisation), quantisation))
        for name, tensor in stored.items()
        if tensor.ndim > 1 and not any(part in name for part in ("visual", "conv1d", "mlp.gate.", "expert_gate"))
    }
    return stored | rounded


class Unquantised:
    """An Oracle for a checkpoint that transformers loads by itself."""

    def __init__(self, folder: Path) -> None:
        self.folder = folder

    @torch.no_grad()
    def logprobs(self, sequences: list[list[int]], dtype: torch.dtype) -> list[torch.Tensor]:
        model = transformers.AutoModelForCausalLM.from_pretrained(
            self.folder, dtype=dtype, experts_implementation="eager"
        )
        return [log_probabilities(model, tokens) for tokens in sequences]


def score_passage(argument: str, yarn: bool = False) -> None:
    model, _, kind = argument.partition(":")
    folder = Path(
        model if Path(model).is_dir() else snapshot_download(model, allow_patterns=["*.json", "*.safetensors"])
    )
    tokens = Tokenizer.from_file(str(folder / "tokenizer.json")).encode((EXPECTED / "passage.txt").read_text()).ids
    tokens = tokens[:TOKENS]
    stored = {name: tensor for file in folder.glob("*.safetensors") for name, tensor in load_file(file).items()}
    config = json.loads((folder / "config.json").read_text())
    if yarn:
        text = config.get("text_config", config)
        key = "rope_parameters" if "rope_parameters" in text else "rope_scaling"
        text[key] = (text.get(key) or {}) | YARN | {"original_max_position_embeddings": 256}
    converted = config["model_type"] == "kimi_linear"  # its stored names are not the model's
    oracle: Any = Unquantised(folder) if converted else Oracle(config, as_in_gguf(stored, kind) if kind else stored)
    wide, narrow = (oracle.logprobs([tokens], dtype)[0] for dtype in (torch.float32, torch.bfloat16))
    own = round(distance(narrow, wide), 6)
    logprobs = [round(value, 5) for value in wide.tolist()]
    content = {"bfloat16_distance": own, "tokens": tokens, "logprobs": logprobs}
    dtypes = {tensor.dtype for name, tensor in stored.items() if "scale" not in name}
    for name, dtype in (("fp8_inputs_distance", torch.float8_e4m3fn), ("nvfp4_in_fp8_distance", torch.uint8)):
        if dtype in dtypes and not (dtype == torch.uint8 and any(".experts." in key for key in stored)):
            rounded = oracle.logprobs([tokens], torch.bfloat16, fp8=True, nvfp4_too=dtype == torch.uint8)[0]
            content[name] = round(distance(rounded, wide), 6)
    if yarn:
        content["overrides"] = {"text_config": {key: text[key]}} if text is not config else {key: text[key]}
    write(Path(argument).name.replace(":", "-") + "-yarn" * yarn, content)
    print(f"{model}: {len(tokens)} tokens, mean log probability {wide.mean():.2f}, bfloat16 is {own} away", flush=True)


def rope_case(settings: Json) -> Json:
    config = {"head_dim": 64, "max_position_embeddings": 131072, **settings}
    rotary = LlamaRotaryEmbedding(transformers.LlamaConfig(**json.loads(json.dumps(config))))
    frequencies = [float(f"{value:.8g}") for value in rotary.inv_freq.tolist()]
    return {"config": config, "frequencies": frequencies, "gain": rotary.attention_scaling**2}


if __name__ == "__main__":
    write("rope", {"cases": [rope_case(settings) for settings in ROPE_SETTINGS]})
    for bundled in sorted((EXPECTED.parent / "checkpoints").glob("qwen3*nvfp4*")):
        score_passage(str(bundled), yarn=True)
    for argument in sys.argv[1:]:
        score_passage(argument)
