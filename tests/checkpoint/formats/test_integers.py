"""Quantised checkpoints against compressed-tensors and GPTQ's definition, and FP8 at load against the OCP format's."""

import json

import numpy as np
import pytest
from programs import DATA
from weights import Refused, read_safetensors, read_weights, write_folder

LAYOUTS, CONFIGS = read_safetensors(DATA / "expected/integer_layouts.safetensors")


def read(folder, tensors, config, shape, quantization=""):
    write_folder(folder, {f"m.{name}": values for name, values in tensors.items()}, {"quantization_config": config})
    return read_weights(folder, {"m.weight": shape}, quantization)["m.weight"]


@pytest.mark.parametrize("case", sorted(CONFIGS))
def test_layouts_decode_as_compressed_tensors_does(tmp_path, case):
    tensors = {name.split(".")[1]: values for name, values in LAYOUTS.items() if name.split(".")[0] == case}
    expected = tensors.pop("expected")
    np.testing.assert_array_equal(read(tmp_path, tensors, json.loads(CONFIGS[case]), expected.shape), expected)


def pack(values, bits):
    """Neighbours along the last axis share a word, the first in the lowest bits."""
    words = values.astype("u4").reshape(*values.shape[:-1], -1, 32 // bits) << np.arange(0, 32, bits, "u4")
    return words.sum(-1, "u4").view("i4")


def gptq(bits=4, group_size=64, sym=False, desc_act=False, checkpoint_format="gptq", rows=72, cols=160):
    config = {"quant_method": "gptq", "bits": bits, "group_size": group_size, "sym": sym, "desc_act": desc_act}
    rng = np.random.default_rng(1)
    groups = (rng.permutation(cols) if desc_act else np.arange(cols)) // (cols if group_size < 0 else group_size)
    codes = rng.integers(0, 2**bits, (rows, cols))
    scales = rng.random((groups.max() + 1, rows)).astype("f2")
    zeros = np.full(scales.shape, 2 ** (bits - 1)) if sym else rng.integers(1, 2**bits, scales.shape)
    tensors = {
        "qweight": pack(codes, bits).T,
        "qzeros": pack(zeros - (checkpoint_format == "gptq"), bits),
        "scales": scales,
        "g_idx": groups.astype("i4"),
        "bias": np.zeros(rows, "f2"),
    }
    return tensors, config | {"checkpoint_format": checkpoint_format}, (codes - zeros[groups].T) * scales[groups].T


@pytest.mark.parametrize("bits", [4, 8])
@pytest.mark.parametrize(
    "options", [{}, {"sym": True}, {"desc_act": True}, {"group_size": -1}, {"checkpoint_format": "gptq_v2"}], ids=str
)
def test_gptq(tmp_path, bits, options):
    tensors, config, expected = gptq(bits, **options)
    np.testing.assert_array_equal(read(tmp_path, tensors, config, expected.shape, "gptq_marlin"), expected)


def test_gptq_settings_of_one_module(tmp_path):
    tensors, config, expected = gptq(8, 32)
    config |= {"bits": 4, "group_size": 128, "dynamic": {"+:m$": {"bits": 8, "group_size": 32}, "-:other": {}}}
    np.testing.assert_array_equal(read(tmp_path, tensors, config, expected.shape), expected)


@pytest.mark.parametrize(
    ("name", "change", "cause"),
    [
        ("g_idx", lambda x: x * 1000, "m.g_idx does not make groups of 64"),
        ("qzeros", lambda x: x[:-1], r"m.qzeros has shape \[2, 9\]"),
        ("scales", lambda x: x.T, "m.scales has shape"),
        ("qweight", lambda x: np.tile(x, (2, 1)), "m is stored as int8, which the config does not declare"),
        ("bias", lambda x: x + 1, "uses the tensor m.bias"),
    ],
)
def test_tensors_that_do_not_fit_are_named(tmp_path, name, change, cause):
    tensors, config, expected = gptq()
    with pytest.raises(Refused, match=cause):
        read(tmp_path, tensors | {name: change(tensors[name])}, config, expected.shape)


def test_fp8_at_load_takes_the_nearest_code_and_the_even_one_of_two(tmp_path):
    codes = np.arange(127)
    levels = np.where(codes < 8, codes / 8 * 2.0**-6, (1 + codes % 8 / 8) * 2.0 ** (codes // 8 - 7))
    ties = (levels[:-1] + levels[1:]) / 2
    given = np.concatenate([levels, ties, ties * 0.999, ties * 1.001])
    nearest = np.concatenate([levels, levels[codes[:-1] + codes[:-1] % 2], levels[:-1], levels[1:]])
    factors = (-2.0) ** np.arange(-64, 64)[:, None]
    weight = (factors * given).astype("f4")
    np.testing.assert_array_equal(read(tmp_path, {"weight": weight}, None, weight.shape, "FP8"), factors * nearest)
    np.testing.assert_array_equal(read(tmp_path, {"weight": weight[:48]}, None, (48, len(given)), "fp8"), weight[:48])
    assert not read(tmp_path, {"weight": 0 * weight}, None, weight.shape, "fp8").any()


def test_quantization_must_fit_the_checkpoint(tmp_path):
    tensors, config, expected = gptq()
    with pytest.raises(Refused, match="--quantization is fp8, but .* is already quantised, as gptq"):
        read(tmp_path, tensors, config, expected.shape, "fp8")
    with pytest.raises(Refused, match="only fp8 can be applied at load"):
        read(tmp_path, {"weight": expected.astype("f2")}, None, expected.shape, "awq")
