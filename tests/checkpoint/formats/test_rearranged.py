"""Weights that are stored transposed, as a convolution's kernel, or as gpt-oss's MXFP4."""

import numpy as np
import pytest
from weights import Refused, drive, write_folder

MXFP4 = {"quantization_config": {"quant_method": "mxfp4"}}


def read(folder, line, quantization=""):
    return np.frombuffer(drive(folder, "weights", quantization, stdin=f"{line}\nfinish"), "f4")


@pytest.mark.parametrize("dtype", ["f2", "f4"])
def test_transposed(tmp_path, dtype):
    values = np.random.default_rng(1).normal(size=(3, 24, 35)).astype(dtype)
    assert (
        read(write_folder(tmp_path, {"m.weight": values[0]}, {}), "transposed m 35 24") == values[0].T.ravel()
    ).all()
    with pytest.raises(Refused, match=r"m.weight has shape \[24, 35\], but the config implies \[35, 24\]"):
        read(tmp_path, "transposed m 24 35")
    assert (read(write_folder(tmp_path, {"m": values}, {}), "stack m 3 35 24") == values.swapaxes(1, 2).ravel()).all()


def test_fp8_at_load_rounds_the_same_rows_however_they_are_stored(tmp_path):
    values = np.random.default_rng(1).normal(size=(130, 32)).astype("f2")
    expected = read(write_folder(tmp_path, {"m.weight": values}, {}), "matrix m 130 32", "fp8")
    assert (expected != values.ravel()).any()
    assert (read(write_folder(tmp_path, {"m.weight": values.T}, {}), "transposed m 130 32", "fp8") == expected).all()


def test_a_kernel_is_a_matrix(tmp_path):
    values = np.arange(4 * 24, dtype="f4").reshape(4, 3, 2, 2, 2)
    assert (read(write_folder(tmp_path, {"m.weight": values}, {}), "matrix m 4 24") == values.ravel()).all()
    with pytest.raises(Refused, match="m.weight has shape"):
        read(tmp_path, "matrix m 12 8")


def test_mxfp4_decodes_as_transformers_does(tmp_path):
    import torch
    from transformers.integrations.mxfp4 import convert_moe_packed_tensors

    rng = np.random.default_rng(1)
    blocks, scales = rng.integers(0, 256, (3, 10, 5, 16), "u1"), rng.integers(100, 150, (3, 10, 5), "u1")
    expected = convert_moe_packed_tensors(torch.tensor(blocks), torch.tensor(scales), dtype=torch.float32).cpu()
    tensors = {"m_blocks": blocks, "m_scales": scales}
    assert (read(write_folder(tmp_path, tensors, MXFP4), "stack m 3 10 160") == expected.mT.numpy().ravel()).all()
    with pytest.raises(Refused, match="m is stored as mxfp4, which the config does not declare"):
        read(write_folder(tmp_path, tensors, {}), "stack m 3 10 160")
