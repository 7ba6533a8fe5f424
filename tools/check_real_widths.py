"""Holds `sluice serve` to the accuracy rule on four random layers at the real widths of Qwen3.6-27B and 35B-A3B.

It needs a GPU with 40 GB free, and 7 GB in the temporary folder. With --small it runs on any CPU.
"""

import argparse
import json
import math
import random
import re
import socket
import subprocess
import sys
import tempfile
import time
import urllib.error
import urllib.request
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path

import torch
from oracle import FP8_BLOCK, NESTED_PREFIX, NVFP4_GROUP, Json, Oracle, Tensors, distance, empty_model
from safetensors.torch import save_file
from torch import Tensor

CONFIGS = Path(__file__).resolve().parent.parent / "tests/data/models"
MODELS = ["Qwen3.6-27B-NVFP4", "Qwen3.6-35B-A3B-NVFP4", "Qwen3.6-35B-A3B-FP8"]
LAYERS = 4
VOCABULARY = 4096
MOST_BF16_ROWS = 128  # larger steps round the inputs of FP8 weights
SMALL = {
    "hidden_size": 256,
    "intermediate_size": 384,
    "num_experts": 16,
    "moe_intermediate_size": 128,
    "shared_expert_intermediate_size": 128,
    "num_attention_heads": 4,
    "linear_num_key_heads": 2,
    "linear_num_value_heads": 4,
}
SERVER_FLAGS = "--skip-tokenizer-init --max-model-len 1024 --max-num-seqs 48 --kv-cache-memory-bytes 500000000"
TIMEOUT_SECONDS = 45
PROJECTION = re.compile(r".*\.((q|k|v|o|gate|up|down|out)_proj|in_proj_(qkv|z))")
LOCAL = urllib.request.build_opener(urllib.request.ProxyHandler({}))


@dataclass(frozen=True)
class Scenario:
    name: str
    prompt_lengths: list[int]
    new_tokens: int  # 0 scores the prompts instead


SCENARIOS = [
    Scenario("prefill", [700], 0),
    Scenario("decode alone", [120], 400),
    Scenario("decode 7 at once", list(range(20, 160, 20)), 100),
    Scenario("decode 40 at once", list(range(5, 45)), 20),
]


@dataclass(frozen=True)
class Scored:
    tokens: list[int]
    logprobs: list[float]  # of the last tokens


def shortened_config(model: str, small: bool) -> Json:
    config: Json = json.loads((CONFIGS / model / "config.json").read_text())
    text = config["text_config"]
    text |= {"num_hidden_layers": LAYERS, "layer_types": text["layer_types"][:LAYERS], "vocab_size": VOCABULARY}
    text |= {"bos_token_id": 0, "eos_token_id": 0}
    if small:
        text |= {key: value for key, value in SMALL.items() if key in text}
    return config


def released_shapes(config: Json) -> Iterator[tuple[str, tuple[int, ...]]]:
    """The unquantised tensors, with the names and the separate experts of a quantised release."""
    for own_name, tensor in empty_model(config).state_dict().items():
        name = re.sub(r"^model\.", NESTED_PREFIX, own_name)
        module, _, leaf = name.rpartition(".")
        if not module.endswith(".experts"):
            yield name, tuple(tensor.shape)
            continue
        experts, rows, cols = tensor.shape
        parts = leaf.removesuffix("_proj").split("_")
        for e in range(experts):
            for part in parts:
                yield f"{module}.{e}.{part}_proj.weight", (rows // len(parts), cols)


def uniform(shape: tuple[int, ...], low: float, high: float) -> Tensor:
    return torch.empty(shape).uniform_(low, high)


def random_unquantised(name: str, shape: tuple[int, ...]) -> Tensor:
    if name.endswith("A_log"):
        return uniform(shape, -3, 2)  # from heads that remember the whole prompt to heads that forget at once
    if name.endswith("dt_bias"):
        return uniform(shape, -5, 0)
    if name.endswith("linear_attn.norm.weight"):
        return uniform(shape, 0.7, 1.3)
    if name.endswith(("q_norm.weight", "k_norm.weight")):
        return uniform(shape, 0.6, 1.4)  # attention that is spread evenly averages to nothing, and hides faults
    if len(shape) == 1:
        return uniform(shape, -0.3, 0.3)
    return torch.randn(shape) / (1 if "embed_tokens" in name else math.sqrt(shape[-1]))


def random_quantised(layout: str, rows: int, cols: int) -> Tensors:
    """Each matrix has a magnitude of its own, so that shards which share a launch disagree in their scales."""
    rms = random.uniform(0.6, 1.6) / math.sqrt(cols)
    if layout == "nvfp4":
        e2m1_rms, scale_rms = 2.93, 268
        return {
            "weight": torch.randint(256, (rows, cols // 2), dtype=torch.uint8),
            "weight_scale": uniform((rows, cols // NVFP4_GROUP), 32, 448).to(torch.float8_e4m3fn),
            "weight_scale_2": torch.full((), rms / e2m1_rms / scale_rms),
            "input_scale": torch.full((), 16 / (6 * 448)),
        }
    code_rms = 100
    codes = (code_rms * torch.randn(rows, cols)).clamp_(-448, 448).to(torch.float8_e4m3fn)
    if layout == "fp8":
        return {
            "weight": codes,
            "weight_scale": torch.full((), rms / code_rms),
            "input_scale": torch.full((), 16 / 448),
        }
    grid = uniform((rows // FP8_BLOCK, cols // FP8_BLOCK), 0.5 * rms / code_rms, 1.5 * rms / code_rms)
    return {"weight": codes, "weight_scale_inv": grid.bfloat16()}


def layout_of(module: str, config: Json) -> str | None:
    if config["quantization_config"]["quant_method"] == "fp8":
        return "fp8_block" if PROJECTION.fullmatch(module) else None
    if module != "lm_head" and not PROJECTION.fullmatch(module):
        return None
    return "fp8" if "_attn." in module else "nvfp4"


def random_checkpoint(config: Json, device: str) -> Tensors:
    stored = {}
    for name, shape in list(released_shapes(config)):
        module = name.removesuffix(".weight")
        with torch.device(device):
            if layout := layout_of(module, config):
                stored.update({f"{module}.{leaf}": part for leaf, part in random_quantised(layout, *shape).items()})
            else:
                stored[name] = random_unquantised(name, shape).bfloat16()
    return stored


def call(url: str, body: Json | None = None) -> bytes:
    data = None if body is None else json.dumps(body).encode()
    request = urllib.request.Request(url, data, {"Content-Type": "application/json"})
    try:
        with LOCAL.open(request, timeout=TIMEOUT_SECONDS) as reply:
            return bytes(reply.read())
    except urllib.error.HTTPError as error:
        raise RuntimeError(f"{url} answered {error.code}: {error.read().decode()}") from error


@contextmanager
def serving(command: list[str]) -> Iterator[str]:
    """The address of a server that is ready. Its log goes to standard error."""
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
    address = f"http://127.0.0.1:{port}"
    with subprocess.Popen([*command, "--port", str(port)]) as server:
        try:
            deadline = time.monotonic() + TIMEOUT_SECONDS
            while True:
                try:
                    call(f"{address}/health")
                    break
                except (OSError, RuntimeError):
                    if server.poll() is not None or time.monotonic() > deadline:
                        raise RuntimeError("the server did not start; see its log above") from None
                    time.sleep(0.1)
            yield address
        finally:
            server.kill()


def run_scenario(address: str, model: str, scenario: Scenario) -> list[Scored]:
    draw = random.Random(scenario.name)
    prompts = [draw.choices(range(VOCABULARY), k=length) for length in scenario.prompt_lengths]
    echo = scenario.new_tokens == 0
    body = {"model": model, "prompt": prompts, "max_tokens": scenario.new_tokens, "echo": echo, "logprobs": 0}
    body |= {"temperature": 1, "seed": 0, "ignore_eos": True, "return_token_ids": True}
    choices = sorted(json.loads(call(f"{address}/v1/completions", body))["choices"], key=lambda c: c["index"])
    results = []
    for prompt, choice in zip(prompts, choices, strict=True):
        logprobs = choice["logprobs"]["token_logprobs"]
        if len(logprobs) != (scenario.new_tokens or len(prompt)):
            raise RuntimeError(f"{scenario.name}: the server gave {len(logprobs)} log probabilities")
        results.append(Scored(prompt, logprobs[1:]) if echo else Scored(prompt + choice["token_ids"], logprobs))
    return results


def ask_sluice(options: argparse.Namespace, config: Json, stored: Tensors) -> list[list[Scored]]:
    with tempfile.TemporaryDirectory() as folder:
        (Path(folder) / "config.json").write_text(json.dumps(config))
        save_file({name: tensor.cpu() for name, tensor in stored.items()}, Path(folder) / "model.safetensors")
        command = [options.sluice, "serve", folder, "--device", options.device, *SERVER_FLAGS.split()]
        with serving(command + options.server_flags.split()) as address:
            return [run_scenario(address, folder, scenario) for scenario in SCENARIOS]


def judge(title: str, oracle: Oracle, results: list[Scored], fp8: bool) -> bool:
    def expected(dtype: torch.dtype) -> Tensor:
        rows = oracle.logprobs([result.tokens for result in results], dtype, fp8=fp8 and dtype == torch.bfloat16)
        return torch.cat([row[-len(result.logprobs) :] for row, result in zip(rows, results, strict=True)])

    wide = expected(torch.float32)
    ours = distance(torch.tensor([value for result in results for value in result.logprobs]), wide)
    limit = 2 * distance(expected(torch.bfloat16), wide)
    passed = ours <= limit
    print(f"{title}: {len(wide)} tokens, distance {ours:.5f}, limit {limit:.5f}, {'ok' if passed else 'FAILED'}")
    return passed


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("sluice", help="the path of the program")
    parser.add_argument("--models", nargs="+", choices=MODELS, default=MODELS)
    parser.add_argument("--small", action="store_true", help="shrink the widths and run on the CPU")
    parser.add_argument("--server-flags", default="", help="further flags of sluice serve, in one argument")
    options = parser.parse_args()
    options.device = "cpu" if options.small else "cuda"
    random.seed(0)
    torch.manual_seed(0)
    torch.backends.cudnn.enabled = False  # its float32 convolutions round to TF32
    torch.backends.cuda.enable_cudnn_sdp(False)

    verdicts = []
    with ThreadPoolExecutor() as pool:
        runs = []
        for model in options.models:
            config = shortened_config(model, options.small)
            stored = random_checkpoint(config, options.device)
            runs.append((model, config, stored, pool.submit(ask_sluice, options, config, stored)))
        for model, config, stored, answers in runs:
            oracle = Oracle(config, stored)
            if error := answers.exception():
                print(f"{model}: FAILED, {error!r}")
                verdicts.append(False)
            else:
                for scenario, results in zip(SCENARIOS, answers.result(), strict=True):
                    fp8 = not options.small and sum(scenario.prompt_lengths) > MOST_BF16_ROWS
                    verdicts.append(judge(f"{model}, {scenario.name}", oracle, results, fp8))
            sys.stdout.flush()
            del oracle
    return 0 if all(verdicts) else 1


if __name__ == "__main__":
    sys.exit(main())
