"""The other forms in which MiniMax-H3's transformer and text encoder are published.

Each generator writes one, and yields its name with a model of diffusers or transformers that has the same weights.
"""

import copy
import json
import re

import comfy_kitchen.backends.eager.quantization as comfy
import gguf
import torch
from check_real_widths import random_quantised
from diffusers.loaders.single_file_utils import convert_minimax_h3_transformer_checkpoint_to_diffusers
from oracle import dequantised
from safetensors.torch import save_file
from weights import write_gguf

TYPES = gguf.GGMLQuantizationType
ORIGINAL_NAMES = [
    ("transformer_blocks", "blocks"),
    ("refiner_blocks", "blocks"),
    ("audio_proj_in", "audio_patch_proj"),
    ("proj_in", "video_patch_proj"),
    ("audio_proj_out", "final_layer.audio_out"),
    ("proj_out", "final_layer.video_out"),
    ("linear_1", "proj_in"),
    ("linear_2", "proj_out"),
    ("context_embedder", "condition_proj"),
    ("norm_out.norm", "final_layer.norm"),
    ("norm_out.linear", "final_layer.adaln_proj.linear"),
    ("norm_q", "q_norm"),
    ("norm_k", "k_norm"),
    ("to_q", "qkv_proj"),
    ("to_out.0", "out_proj"),
    ("ff.net.0.proj", "mlp.fc1"),
    ("ff.net.2", "mlp.fc2"),
]


def with_weights(model, state):
    changed = copy.deepcopy(model)
    changed.load_state_dict(state)
    return changed


def in_a_block(name, tensor):
    return tensor.ndim == 2 and ("blocks." in name or "layers." in name)


def as_original(model):
    """By MiniMax's names. from_original undoes it with diffusers' converter."""
    state, original = model.state_dict(), {"rope.inv_freq": model.rope.inv_freq}
    for name, tensor in state.items():
        if "to_q" in name:
            tensor = torch.cat([state[name.replace("to_q", part)] for part in ("to_q", "to_k", "to_v")])
        if "ff.net.0" in name:
            tensor = tensor.roll(len(tensor) // 2, 0)
        if "to_k" not in name and "to_v" not in name:
            for ours, theirs in ORIGINAL_NAMES:
                name = name.replace(ours, theirs)
            original[name] = tensor
    return original


def from_original(model, original):
    return with_weights(model, convert_minimax_h3_transformer_checkpoint_to_diffusers(dict(original), model.config))


def quantised_for_gguf(state):
    """The tensors for write_gguf, in several types, and their values."""
    stored, values = {name: tensor.numpy() for name, tensor in state.items()}, dict(state)
    for i, name in enumerate(name for name, tensor in state.items() if in_a_block(name, tensor)):
        kind = (TYPES.Q8_0, TYPES.Q4_0, TYPES.Q5_1, TYPES.BF16)[i % 4]
        stored[name] = (gguf.quantize(stored[name], kind), kind)
        values[name] = torch.from_numpy(gguf.dequantize(*stored[name]))
    return stored, values


def pruned(model):
    """The embeddings of time become a table of their first principal components, which lose next to nothing."""
    curve = torch.nn.functional.silu(model.time_embedder(model.time_proj(torch.linspace(0, 1, 1025))))
    basis = torch.linalg.svd(curve, full_matrices=False).Vh[:8].T
    kept = {name: tensor for name, tensor in as_original(model).items() if "time_embedder" not in name}
    return {"adaln_t_table": curve @ basis} | {
        name: tensor @ basis if name.endswith("adaln_proj.linear.weight") else tensor.bfloat16()
        for name, tensor in kept.items()
    }


def save_modelopt(model, config, folder):
    """Random NVFP4 in place of the blocks' matrices."""
    stored = {}
    for name, tensor in model.state_dict().items():
        module, _, leaf = name.rpartition(".")
        parts = random_quantised("nvfp4", *tensor.shape) if in_a_block(name, tensor) else {leaf: tensor.bfloat16()}
        stored |= {f"{module}.{leaf}": part for leaf, part in parts.items()}
    folder.mkdir()
    save_file(stored, folder / "model.safetensors")
    quantization = {"quantization_config": {"quant_method": "modelopt", "quant_algo": "W4A16_NVFP4"}}
    (folder / "config.json").write_text(json.dumps(json.loads(config.read_text()) | quantization))
    return with_weights(model, dequantised(stored))


def save_for_comfyui(state, file):
    """With its maker's quantiser. As in the published text encoder, some inputs are scaled, and a table is in int8."""
    stored, values = {name: tensor.bfloat16() for name, tensor in state.items()}, dict(state)
    for name, tensor in state.items():
        module = name.removesuffix(".weight")
        if "embed_tokens" in name:
            codes, scales = comfy.quantize_int8_rowwise(tensor)
            kind, parts, values[name] = "int8_tensorwise", {}, comfy.dequantize_int8_simple(codes, scales)
        elif in_a_block(name, tensor) and "refiner" in name:
            scales = tensor.abs().max() / 448
            codes = comfy.quantize_per_tensor_fp8(tensor, scales)
            kind, parts, values[name] = "float8_e4m3fn", {}, codes.float() * scales
        elif in_a_block(name, tensor) and "visual" not in name:
            kind, parts = "nvfp4", {"weight_scale_2": tensor.abs().max() / (6 * 448)}
            codes, scales = comfy.quantize_nvfp4(tensor, parts["weight_scale_2"])
            values[name] = comfy.dequantize_nvfp4(codes, parts["weight_scale_2"], scales, torch.float32)
            if "down_proj" in name:
                parts["pre_quant_scale"] = (0.5 + torch.rand(tensor.shape[1])).bfloat16()
                values[name] = (values[name] * parts["pre_quant_scale"]).bfloat16().float()
        else:
            continue
        marker = torch.tensor(list(json.dumps({"format": kind}).encode()), dtype=torch.uint8)
        parts |= {"weight": codes, "weight_scale": scales, "comfy_quant": marker}
        stored |= {f"{module}.{leaf}": part for leaf, part in parts.items()}
    save_file(
        {name.replace("model.visual", "visual").replace("language_model.", ""): t for name, t in stored.items()}, file
    )
    return values


def transformer_formats(model, folder):
    yield "nvfp4", save_modelopt(model, folder / "transformer/config.json", folder / "nvfp4")
    stored, values = quantised_for_gguf(as_original(model))
    yield write_gguf(folder / "mixed.gguf", stored, "minimax_h3").name, from_original(model, values)
    save_file(pruned(model), folder / "pruned.safetensors")
    yield "pruned.safetensors", model
    yield "comfy.safetensors", from_original(model, save_for_comfyui(as_original(model), folder / "comfy.safetensors"))


def encoder_formats(model, folder):
    stored, values = quantised_for_gguf({name: t for name, t in model.state_dict().items() if "visual" not in name})
    layers = model.config.text_config.num_hidden_layers
    names = gguf.get_tensor_name_map(gguf.MODEL_ARCH.QWEN3VL, layers)
    stored = {names.get_name(name.replace("language_model.", ""), [".weight"]): t for name, t in stored.items()}
    write_gguf(folder / "llama.gguf", stored, "qwen3vl", {".block_count": layers})
    yield "llama.gguf", with_weights(model, model.state_dict() | values)

    # ComfyUI's files, and the GGUF files made from them, end with the last layer that is used.
    unused = re.compile(r"layers\.5\d|language_model\.norm|lm_head")
    used = {name: tensor for name, tensor in model.state_dict().items() if not unused.search(name)}
    values = save_for_comfyui(used, folder / "comfy_encoder.safetensors")
    yield "comfy_encoder.safetensors", with_weights(model, model.state_dict() | values)
