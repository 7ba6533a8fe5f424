"""A whole model in each GGUF type, on the device, against transformers on the values that `gguf` decodes."""

import gguf
import numpy as np
import pytest
import torch
import transformers
from driving import DEVICE, assert_accurate, drive
from gguf import GGMLQuantizationType as Type
from oracle import log_probabilities
from test_gguf import TYPES
from weights import write_gguf

WIDTH, VOCABULARY, EXPERTS = 256, 512, 4
TOKENS = torch.randint(VOCABULARY, (120,), generator=torch.manual_seed(1)).tolist()
SIZES = {"vocab_size": VOCABULARY, "hidden_size": WIDTH, "num_hidden_layers": 2, "num_attention_heads": 4}
SIZES |= {"num_key_value_heads": 2, "head_dim": 64, "intermediate_size": 512, "moe_intermediate_size": 256}
# Every expert is chosen, since a near tie between two would dwarf the rounding.
SIZES |= {"num_experts": EXPERTS, "num_experts_per_tok": EXPERTS, "mlp_only_layers": [0], "rms_norm_eps": 1e-5}
SETTINGS = {".block_count": 2, ".context_length": 128, ".attention.head_count_kv": 2, ".feed_forward_length": 512}
SETTINGS |= {".expert_count": EXPERTS, ".expert_used_count": EXPERTS, ".rope.freq_base": 1e4}
SPARSE = {"gate": "ffn_gate_inp", "experts.gate_up_proj": "ffn_gate_up_exps", "experts.down_proj": "ffn_down_exps"}

# Where a block keeps its scale in f16, and any scale of its offsets. The others have one, at the start.
SCALES = {"Q2_K": (80, 82), "Q3_K": (108,), "Q6_K": (208,), **dict.fromkeys(["Q4_1", "Q5_1", "Q4_K", "Q5_K"], (0, 2))}


def random_weights(name, shape, rng):
    """Bytes of a type whose values have a mean near 0 and a variance near 1 / columns. Few types have an encoder."""
    kind, rms = Type[name], shape[-1] ** -0.5
    if name in ("F32", "F16", "BF16", "MXFP4"):
        return gguf.quantize(rng.normal(0, rms, shape).astype("f4"), kind)
    cols, size = gguf.GGML_QUANT_SIZES[kind]
    blocks = rng.integers(0, 256, (*shape[:-1], shape[-1] // cols, size), "u1")

    def decoded(*scales):
        for at, scale in zip(SCALES.get(name, (0,)), scales, strict=False):
            blocks[..., at : at + 2] = np.array([scale], "f2").view("u1")
        return gguf.dequantize(blocks.reshape(*shape[:-1], -1), kind)

    if name == "NVFP4":
        blocks[..., :4] = rng.integers(0x08, 0x10, blocks[..., :4].shape)
    else:
        offset = -decoded(1, 0).mean() / decoded(0, 1).mean() if len(SCALES.get(name, ())) == 2 else 0
        scale = rms / decoded(1, offset).std()
        decoded(scale, scale * offset)
    return blocks.reshape(*shape[:-1], -1)


@pytest.mark.parametrize("name", TYPES.split())
def test_a_model_in_this_type(name, tmp_path):
    rng, tensors = np.random.default_rng(1), {}
    model = transformers.Qwen3MoeForCausalLM(
        transformers.Qwen3MoeConfig(**SIZES, experts_implementation="eager")
    ).eval()
    names = gguf.get_tensor_name_map(gguf.MODEL_ARCH.QWEN3, 2)
    for key, tensor in model.state_dict().items():
        module = key.removesuffix(".weight")
        stored = f"{names.get_name(module) or 'blk.1.' + SPARSE[module.partition('.mlp.')[2]]}.weight"
        if tensor.ndim == 1 or key.endswith("gate.weight"):
            values = tensors[stored] = rng.normal(tensor.ndim == 1, 0.1, tensor.shape).astype("f4")
        else:
            tensors[stored] = (random_weights(name, tensor.shape, rng), Type[name])
            values = gguf.dequantize(*tensors[stored])
        tensor.copy_(torch.tensor(values))
    file = write_gguf(tmp_path / "m.gguf", tensors, "qwen3moe", SETTINGS)
    ours = drive(file, DEVICE, sequences=[TOKENS])["logprobs"]
    assert_accurate(ours, DEVICE, lambda dtype: log_probabilities(model.to(dtype), TOKENS))
