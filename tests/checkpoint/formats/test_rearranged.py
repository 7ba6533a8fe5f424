"""Weights that are stored transposed, as a convolution's kernel, or as gpt-oss's MXFP4."""

import numpy as np
import pytest
from weights import Refused, drive, write_folder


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
    assert (read(tmp_path, "stack m 3 24 35") == values.ravel()).all()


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


def test_mxfp4_must_be_declared(tmp_path):
    tensors = {"m_blocks": np.zeros((3, 10, 5, 16), "u1"), "m_scales": np.zeros((3, 10, 5), "u1")}
    with pytest.raises(Refused, match="m is stored as mxfp4, which the config does not declare"):
        read(write_folder(tmp_path, tensors, {}), "stack m 3 10 160")
