"""Writes checkpoints, and reads them through weights_driver."""

import json
import resource
import struct
import subprocess

import gguf
import numpy as np
from programs import program, sanitized

DTYPES = {
    "F32": "<f4",
    "F16": "<f2",
    "BF16": "<u2",
    "I32": "<i4",
    "I64": "<i8",
    "I8": "i1",
    "U8": "u1",
    "F8_E4M3": "V1",
}


class Refused(Exception):
    """Loading threw its Error."""


def drive(model, *arguments, stdin=""):
    """In 512 MB of address space, so that believing a size that lies would crash. Sanitizers need terabytes."""
    run = subprocess.run(
        [program("weights_driver"), model, *arguments],
        input=stdin.encode(),
        capture_output=True,
        preexec_fn=None if sanitized() else lambda: resource.setrlimit(resource.RLIMIT_AS, (2**29, 2**29)),
    )
    if run.returncode == 1:
        raise Refused(run.stderr.decode(errors="replace"))
    assert run.returncode == 0, run.stderr
    return run.stdout


def small_file(model, name):
    return json.loads(drive(model, "file", name))


def read_weights(model, shapes, quantization="", finish=True):
    """The tensors that `shapes` names as transformers does."""
    lines = [
        f"matrix {name.removesuffix('.weight')}" if len(shape) == 2 else f"vector {name}"
        for name, shape in shapes.items()
    ]
    lines = [" ".join([line, *map(str, shape)]) for line, shape in zip(lines, shapes.values(), strict=True)]
    values = np.frombuffer(drive(model, "weights", quantization, stdin="\n".join(lines + finish * ["finish"])), "<f4")
    parts = np.split(values, np.cumsum([np.prod(shape) for shape in shapes.values()])[:-1])
    return {name: part.reshape(shape) for (name, shape), part in zip(shapes.items(), parts, strict=True)}


def read_safetensors(file):
    """Its tensors, with BF16 widened, and its metadata."""
    data = file.read_bytes()
    (size,) = struct.unpack_from("<Q", data)
    header = json.loads(data[8 : 8 + size])
    metadata, tensors = header.pop("__metadata__", {}), {}
    for name, entry in header.items():
        start, end = entry["data_offsets"]
        values = np.frombuffer(data[8 + size + start : 8 + size + end], DTYPES[entry["dtype"]]).reshape(entry["shape"])
        tensors[name] = (values.astype("<u4") << 16).view("<f4") if entry["dtype"] == "BF16" else values
    return tensors, metadata


def write_folder(folder, tensors, config):
    names = {np.dtype(code): name for name, code in DTYPES.items()}
    header, data = {}, b""
    for name, values in tensors.items():
        offsets = [len(data), len(data) + values.nbytes]
        header[name] = {"dtype": names[values.dtype], "shape": values.shape, "data_offsets": offsets}
        data += values.tobytes()
    text = json.dumps(header).encode()
    (folder / "model.safetensors").write_bytes(struct.pack("<Q", len(text)) + text + data)
    (folder / "config.json").write_text(json.dumps(config))
    return folder


def write_gguf(path, tensors, architecture="llama", settings=None, **options):
    """A tensor is an array, or its bytes and its type. A setting that starts with a dot is the architecture's."""
    writer = gguf.GGUFWriter(path, architecture, **options)
    usual = {".block_count": 1, ".context_length": 64, ".embedding_length": 256, ".attention.head_count": 4}
    for key, value in (usual | {".attention.layer_norm_rms_epsilon": 1e-5} | (settings or {})).items():
        writer.add_key_value(architecture + key if key[0] == "." else key, value, gguf.GGUFValueType.get_type(value))
    for name, tensor in tensors.items():
        values, kind = tensor if isinstance(tensor, tuple) else (tensor, None)
        writer.add_tensor(name, values, raw_dtype=kind)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
    return path
