"""Writes small quantised modules, and what compressed-tensors decodes them to, into tests/data/expected.

Usage: python tools/make_integer_layouts.py
"""

import json
from pathlib import Path
from typing import Any

import torch
from compressed_tensors.compressors import BaseCompressor
from compressed_tensors.entrypoints.convert.converters.autoawq import AutoAWQConverter
from compressed_tensors.quantization import QuantizationArgs, QuantizationScheme
from safetensors.torch import save_file

OUTPUT = Path(__file__).resolve().parent.parent / "tests/data/expected/integer_layouts.safetensors"
ROWS, COLS, GROUP = 16, 64, 32

Case = tuple[dict[str, torch.Tensor], dict[str, Any]]


def round_trip(
    layout: str, state: dict[str, torch.Tensor], scheme: QuantizationScheme, weights: dict[str, Any]
) -> Case:
    compressor = BaseCompressor.get_value_from_registry(layout)
    stored = compressor.compress(state, scheme)
    groups = {"group_0": {"targets": ["Linear"], "weights": weights}}
    config = {"quant_method": "compressed-tensors", "format": layout, "config_groups": groups}
    expected = compressor.decompress(stored, scheme)["weight"]
    return stored | {
        "expected": expected.bfloat16() if torch.equal(expected.bfloat16(), expected) else expected
    }, config


def compressed(layout: str, bits: int, strategy: str, symmetric: bool) -> Case:
    grouped = strategy == "group"
    settings = {"num_bits": bits, "type": "int", "symmetric": symmetric, "strategy": strategy}
    weights = settings | ({"group_size": GROUP} if grouped else {})
    scheme = QuantizationScheme(targets=["Linear"], weights=QuantizationArgs(**weights))
    shape = (1,) if strategy == "tensor" else (ROWS, COLS // GROUP if grouped else 1)
    state = {
        "weight": torch.randn(ROWS, COLS),
        "weight_scale": (torch.rand(shape) + 1).half().float() / 2 ** (bits - 1),
        "weight_zero_point": torch.randint(-8, 8, shape, dtype=torch.int8) * (not symmetric),
    }
    return round_trip(layout, state, scheme, weights)


def floats(layout: str, shape: tuple[int, int], scales: tuple[int, int], **settings: Any) -> Case:
    """The scales have so few bits that the package's results are exact in bfloat16."""
    weights = {"type": "float"} | settings
    narrow = {"nvfp4-pack-quantized": torch.float8_e4m3fn, "mxfp4-pack-quantized": torch.uint8}.get(layout)
    scheme = QuantizationScheme(targets=["Linear"], weights=QuantizationArgs(**weights, scale_dtype=narrow))
    state = {"weight": torch.randn(shape), "weight_scale": 2.0 ** torch.randint(-3, 1, scales)}
    if narrow == torch.float8_e4m3fn:
        state |= {"weight_scale": state["weight_scale"] * 5, "weight_global_scale": torch.tensor([4.0])}
    return round_trip(layout, state, scheme, weights)


def awq() -> Case:
    words = torch.randint(-(2**31), 2**31, (COLS + COLS // GROUP, ROWS // 8), dtype=torch.int32)
    stored = {"qweight": words[:COLS], "qzeros": words[COLS:], "scales": torch.rand(COLS // GROUP, ROWS).half()}
    converted = AutoAWQConverter(bits=4, group_size=GROUP).process({f"m.{k}": v for k, v in stored.items()})
    state = {name.removeprefix("m."): tensor for name, tensor in converted.items()}
    weights = QuantizationArgs(num_bits=4, type="int", symmetric=False, strategy="group", group_size=GROUP)
    decoded = BaseCompressor.get_value_from_registry("pack-quantized").decompress(
        state | {"weight_scale": state["weight_scale"].float()}, QuantizationScheme(targets=["Linear"], weights=weights)
    )
    return stored | {"expected": decoded["weight"]}, {"quant_method": "awq", "bits": 4, "group_size": GROUP}


def main() -> None:
    torch.manual_seed(1)
    cases = {
        "awq": awq(),
        "int4": compressed("pack-quantized", 4, "group", symmetric=True),
        "int4_zero_points": compressed("pack-quantized", 4, "group", symmetric=False),
        "int8_channels": compressed("pack-quantized", 8, "channel", symmetric=True),
        "int8_zero_points": compressed("pack-quantized", 8, "channel", symmetric=False),
        "bytes_zero_points": compressed("int-quantized", 8, "channel", symmetric=False),
        "bytes_one_scale": compressed("int-quantized", 8, "tensor", symmetric=True),
        "nvfp4": floats(
            "nvfp4-pack-quantized", (ROWS, COLS), (ROWS, 4), num_bits=4, strategy="tensor_group", group_size=16
        ),
        "mxfp4": floats("mxfp4-pack-quantized", (ROWS, COLS), (ROWS, 2), num_bits=4, strategy="group", group_size=32),
        "fp8_channels": floats("float-quantized", (ROWS, COLS), (ROWS, 1), num_bits=8, strategy="channel"),
        "fp8_blocks": floats(
            "float-quantized", (130, 136), (2, 2), num_bits=8, strategy="block", block_structure=[128, 128]
        ),
    }
    tensors = {
        f"{case}.{name}": t.contiguous().clone() for case, (held, _) in cases.items() for name, t in held.items()
    }
    save_file(tensors, OUTPUT, {case: json.dumps(config) for case, (_, config) in cases.items()})


if __name__ == "__main__":
    main()
