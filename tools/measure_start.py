"""Times `sluice serve` from launch to its first token on a full-size checkpoint in the page cache.

It writes the checkpoint, about 20 GB of synthetic weights in the layout of the release, to the temporary folder.
"""

import argparse
import json
import math
import re
import struct
import tempfile
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from functools import cache
from pathlib import Path

import torch
from check_real_widths import (
    CONFIGS,
    MODELS,
    call,
    layout_of,
    random_quantised,
    random_unquantised,
    released_shapes,
    serving,
)
from oracle import Json, Tensors

SHARDS = 16
DTYPES = {torch.uint8: "U8", torch.float8_e4m3fn: "F8_E4M3", torch.bfloat16: "BF16", torch.float32: "F32"}


def repeating_checkpoint(config: Json, device: str) -> Tensors:
    """Modules that differ only in their numbers share their tensors, which keeps this quick and small."""

    @cache
    def parts(kind: str, shape: tuple[int, ...]) -> Tensors:
        with torch.device(device):
            if layout := layout_of(kind.removesuffix(".weight"), config):
                return {leaf: part.cpu() for leaf, part in random_quantised(layout, *shape).items()}
            return {kind.rpartition(".")[2]: random_unquantised(kind, shape).bfloat16().cpu()}

    return {
        f"{name.rpartition('.')[0]}.{leaf}": part
        for name, shape in list(released_shapes(config))
        for leaf, part in parts(re.sub(r"\.\d+\.", ".0.", name), shape).items()
    }


def write_shard(path: Path, tensors: Tensors) -> int:
    """safetensors refuses to save tensors that share memory."""
    header, end = {}, 0
    for name, tensor in tensors.items():
        start, end = end, end + tensor.nbytes
        header[name] = {"dtype": DTYPES[tensor.dtype], "shape": list(tensor.shape), "data_offsets": [start, end]}
    text = json.dumps(header).encode()
    with path.open("wb") as file:
        file.write(struct.pack("<Q", len(text)) + text)
        for tensor in tensors.values():
            file.write(tensor.reshape(-1).view(torch.uint8).numpy())
    return end


def write_checkpoint(folder: Path, config: Json, stored: Tensors) -> int:
    names = list(stored)
    size = math.ceil(len(names) / SHARDS)
    shards = {f"model-{i:05}.safetensors": names[i * size : (i + 1) * size] for i in range(SHARDS)}
    index = {"weight_map": {name: file for file, held in shards.items() for name in held}}
    (folder / "config.json").write_text(json.dumps(config))
    (folder / "model.safetensors.index.json").write_text(json.dumps(index))
    with ThreadPoolExecutor(SHARDS) as pool:
        return sum(pool.map(lambda file: write_shard(folder / file, {n: stored[n] for n in shards[file]}), shards))


def own_kilobytes(folder: str) -> int:
    """What the server of `folder` holds in memory that no file backs."""
    for process in Path("/proc").glob("[0-9]*"):
        try:
            if folder in (process / "cmdline").read_text():
                return sum(map(int, re.findall(r"^Anonymous:\s+(\d+)", (process / "smaps").read_text(), re.MULTILINE)))
        except OSError:
            continue  # it has ended
    return 0


def first_token_seconds(sluice: str, folder: str) -> float:
    start = time.monotonic()
    with serving([sluice, "serve", folder, "--skip-tokenizer-init"]) as address:
        call(f"{address}/v1/completions", {"model": folder, "prompt": [1, 2, 3], "max_tokens": 1})
        return time.monotonic() - start


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("sluice", help="the path of the program")
    parser.add_argument("--model", choices=MODELS, default=MODELS[0])
    options = parser.parse_args()
    config = json.loads((CONFIGS / options.model / "config.json").read_text())
    with tempfile.TemporaryDirectory() as folder:
        written = write_checkpoint(Path(folder), config, repeating_checkpoint(config, "cuda"))
        print(
            f"{options.model}, {written / 1e9:.1f} GB: {first_token_seconds(options.sluice, folder):.2f} s", flush=True
        )

        # Watching slows the server, so that is a run of its own.
        watched = threading.Thread(target=first_token_seconds, args=(options.sluice, folder))
        watched.start()
        peak = 0
        while watched.is_alive():
            peak = max(peak, own_kilobytes(folder))
            time.sleep(0.1)
        print(f"host memory beyond the page cache: {peak / 2**20:.2f} GiB")


if __name__ == "__main__":
    main()
