"""Times diffusers' own blocks of MiniMax-H3 on a GPU, to compare with `sluice bench --measure denoise-N`.

A few blocks with random weights run in bfloat16, and their time is scaled to all of them. It leaves out what lies
before and after the blocks, which Sluice's figure includes.
"""

import argparse
import json
import statistics
import time
from pathlib import Path
from typing import Any

import torch
from diffusers import MiniMaxH3Transformer3DModel, attention_backend

CONFIG = Path(__file__).resolve().parents[1] / "tests/data/models/MiniMax-H3/transformer/config.json"
ROWS = 1024 + 414 + 37 * 24 * 42  # the prompt, the sound and the video of denoise-5
TIMES, MODALITIES = 2, 3


def parse_options() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rows", type=int, default=ROWS)
    parser.add_argument("--blocks", type=int, default=2)
    parser.add_argument("--repeats", type=int, default=5)
    parser.add_argument("--attention", nargs="+", default=["native", "_native_cudnn"], help="diffusers' back ends")
    parser.add_argument("--config", type=Path, default=CONFIG)
    parser.add_argument("--device", default="cuda")
    return parser.parse_args()


def median_seconds(model: Any, options: argparse.Namespace) -> float:
    x = torch.randn(1, options.rows, model.config.hidden_size, dtype=torch.bfloat16)
    embedding = torch.randn(TIMES, model.config.time_embed_dim)
    kinds = torch.randint(TIMES * MODALITIES, (options.rows,))
    rotations = model.rope(32 * torch.rand(options.rows, 3))
    seconds = []
    for _ in range(1 + options.repeats):
        start, y = time.perf_counter(), x
        for block in model.transformer_blocks:
            y = block(y, embedding, kinds, rotations)
        y[0, 0, 0].item()  # waits for the device
        seconds.append(time.perf_counter() - start)
    return statistics.median(seconds[1:])


@torch.inference_mode()
def main() -> None:
    options = parse_options()
    config = json.loads(options.config.read_text())
    torch.set_default_device(options.device)
    model = MiniMaxH3Transformer3DModel.from_config(config | {"num_layers": options.blocks, "num_refiner_layers": 0})
    model.transformer_blocks.to(torch.bfloat16)
    inner = config["num_attention_heads"] * config["attention_head_dim"]
    weights = config["hidden_size"] * (4 * inner + 3 * config["ffn_dim"])
    flops = config["num_layers"] * options.rows * (2 * weights + 4 * options.rows * inner)
    for name in options.attention:
        with attention_backend(name):
            step = median_seconds(model, options) * config["num_layers"] / options.blocks
        print(f"{name:<16}{step:8.3f} s a step{flops / step / 1e12:8.1f} TFLOPS at {options.rows} rows", flush=True)


if __name__ == "__main__":
    main()
