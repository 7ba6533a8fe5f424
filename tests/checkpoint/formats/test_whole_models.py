"""A whole model in each GGUF type, in AWQ and in GPTQ, on the device, against transformers on the decoded weights."""

import itertools

import gguf
import numpy as np
import pytest
import torch
import transformers
from driving import DEVICE, assert_accurate, drive
from gguf import GGMLQuantizationType as Type
from oracle import log_probabilities, text_state
from test_gguf import TYPES
from test_integers import pack
from weights import write_folder, write_gguf

WIDTH, VOCABULARY, EXPERTS, GROUP = 256, 512, 4, 128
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


def random_integers(method, shape, rng):
    """The tensors of a module in 4 bits, and its values."""
    rows, cols = shape
    groups = (rng.permutation(cols) if method == "gptq_act_order" else np.arange(cols)) // GROUP
    codes, zeros = rng.integers(0, 16, (cols, rows)), rng.integers(7, 9, (cols // GROUP, rows))
    scales = (rng.uniform(0.1, 0.3, zeros.shape) * cols**-0.5).astype("f2")
    if method == "awq":
        order = (np.arange(0, rows, 8)[:, None] + [0, 2, 4, 6, 1, 3, 5, 7]).flatten()
        stored = {"qweight": pack(codes[:, order], 4), "qzeros": pack(zeros[:, order], 4)}
    else:
        stored = {"qweight": pack(codes.T, 4).T, "qzeros": pack(zeros - 1, 4), "g_idx": groups.astype("i4")}
    return stored | {"scales": scales}, ((codes - zeros[groups]) * scales[groups]).T


def released_shapes(model):
    """Those of its tensors, with the experts apart."""
    for key, tensor in model.state_dict().items():
        module, _, leaf = key.rpartition(".")
        if not module.endswith(".experts"):
            yield key, tensor.shape
            continue
        parts = leaf.split("_")[:-1]
        for expert, part in itertools.product(range(EXPERTS), parts):
            yield f"{module}.{expert}.{part}_proj.weight", (tensor.shape[1] // len(parts), tensor.shape[2])


@pytest.fixture
def model():
    return transformers.Qwen3MoeForCausalLM(transformers.Qwen3MoeConfig(**SIZES, experts_implementation="eager")).eval()


def assert_matches(checkpoint, model):
    ours = drive(checkpoint, DEVICE, sequences=[TOKENS])["logprobs"]
    assert_accurate(ours, DEVICE, lambda dtype: log_probabilities(model.to(dtype), TOKENS))


@pytest.mark.parametrize("method", ["awq", "gptq", "gptq_act_order"])
def test_a_model_in_four_bits(method, model, tmp_path):
    rng, tensors, weights = np.random.default_rng(1), {}, {}
    for key, shape in released_shapes(model):
        if key.endswith("_proj.weight"):
            stored, values = random_integers(method, shape, rng)
            tensors |= {key.removesuffix("weight") + leaf: part for leaf, part in stored.items()}
        else:
            values = tensors[key] = rng.normal(len(shape) == 1, shape[-1] ** -0.5, shape).astype("f2")
        weights[key] = torch.tensor(values).float()
    model.load_state_dict(text_state(weights, model.config))
    settings = {"quant_method": method.split("_")[0], "bits": 4, "group_size": GROUP, "sym": False}
    config = model.config.to_dict() | {"architectures": [type(model).__name__]}
    config["quantization_config"] = settings | {"desc_act": method == "gptq_act_order"}
    assert_matches(write_folder(tmp_path, tensors, config), model)


@pytest.mark.parametrize("name", TYPES.split())
def test_a_model_in_this_gguf_type(name, model, tmp_path):
    rng, tensors = np.random.default_rng(1), {}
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
    assert_matches(write_gguf(tmp_path / "m.gguf", tensors, "qwen3moe", SETTINGS), model)
