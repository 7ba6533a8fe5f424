"""GGUF files against the `gguf` package, and against the safetensors that llama.cpp's converter was given."""

import json
import random
import struct

import gguf
import numpy as np
import pytest
from gguf import GGMLQuantizationType as Type
from programs import ROOT
from weights import Refused, drive, read_safetensors, read_weights, small_file, write_gguf

TYPES = "F32 F16 BF16 Q8_0 Q4_0 Q4_1 Q5_0 Q5_1 Q2_K Q3_K Q4_K Q5_K Q6_K IQ4_NL IQ4_XS MXFP4 NVFP4"
TYPES += " IQ2_XXS IQ2_XS IQ2_S IQ3_XXS IQ3_S"
SHARED = ROOT.parent / "shared/checkpoints"
TABLE = {"token_embd.weight": np.ones((2, 256), "f4")}
EMBEDDING = "model.embed_tokens.weight"


def random_tensor(kind, *shape):
    """Random bytes as a tensor, and their values according to `gguf`."""
    cols, size = gguf.GGML_QUANT_SIZES[kind]
    data = np.random.default_rng(kind).integers(0, 256, (*shape[:-1], shape[-1] // cols * size), "u1")
    if kind == Type.NVFP4:
        data.reshape(-1, size)[:, :4] &= 0x7F
    with np.errstate(all="ignore"):
        return (data, kind), gguf.dequantize(data, kind)


def assert_same(actual, expected):
    """Random bytes make some scales infinite, and the order of two products may differ in the last bit."""
    ordinary = np.abs(expected) < 1e30
    assert ordinary.mean() > 0.8
    np.testing.assert_allclose(actual[ordinary], expected[ordinary], rtol=3e-7, atol=1e-37)


def tiled(values, axis, key_heads, run):
    """The converter's order of value heads: the first of each key head, then the second of each."""
    heads = np.moveaxis(values, axis, 0)
    swapped = heads.reshape(key_heads, -1, run, *heads.shape[1:]).swapaxes(0, 1)
    return np.moveaxis(swapped.reshape(heads.shape), 0, axis)


@pytest.mark.parametrize("name", TYPES.split())
def test_every_type_decodes_as_gguf_does(tmp_path, name):
    tensor, expected = random_tensor(Type[name], 256, 1024)
    file = write_gguf(tmp_path / "m.gguf", {"token_embd.weight": tensor})
    assert_same(read_weights(file, {EMBEDDING: expected.shape})[EMBEDDING], expected)


@pytest.mark.parametrize("name", ["BF16", "Q8_0", "Q4_K", "Q6_K", "NVFP4"])
def test_value_heads_return_to_their_order(tmp_path, name):
    out, out_values = random_tensor(Type[name], 20, 768)
    fused, fused_values = random_tensor(Type[name], 512 + 768 + 768, 256)
    settings = {".ssm.group_count": 2, ".ssm.time_step_rank": 6, ".ssm.inner_size": 768}
    tensors = TABLE | {"blk.0.ssm_out.weight": out, "blk.0.attn_qkv_gate.weight": fused}
    shapes = {"out_proj": (20, 768), "in_proj_qkv": (1280, 256), "in_proj_z": (768, 256)}
    shapes = {f"model.layers.0.linear_attn.{name}.weight": shape for name, shape in shapes.items()}
    file = write_gguf(tmp_path / "m.gguf", tensors, "qwen35", settings)
    out, qkv, z = read_weights(file, shapes, finish=False).values()
    assert_same(tiled(out, 1, 2, 128), out_values)
    assert_same(np.concatenate([qkv[:512], tiled(qkv[512:], 0, 2, 128), tiled(z, 0, 2, 128)]), fused_values)


@pytest.mark.parametrize("architecture", ["llama", "qwen3"])
def test_only_llama_interleaves_rotary_pairs(tmp_path, architecture):
    tensor, stored = random_tensor(Type.Q4_0, 256 + 128 + 128, 256)
    file = write_gguf(tmp_path / "m.gguf", TABLE | {"blk.0.attn_qkv.weight": tensor}, architecture)
    shapes = {f"model.layers.0.self_attn.{x}_proj.weight": (256 if x == "q" else 128, 256) for x in "qkv"}
    q, k, v, _ = read_weights(file, shapes | {EMBEDDING: (2, 256)}).values()
    if architecture == "llama":
        q, k = (x.reshape(-1, 2, 32, 256).swapaxes(1, 2).reshape(x.shape) for x in (q, k))
    assert_same(np.concatenate([q, k, v]), stored)


def test_quantised_halves_of_latent_attention_are_joined_in_bf16(tmp_path):
    rng = np.random.default_rng(1)
    keys, values = (
        gguf.quantize(rng.normal(size=shape).astype("f4"), Type.Q8_0) for shape in [(3, 64, 32), (3, 20, 64)]
    )
    tensors = TABLE | {"blk.0.attn_k_b.weight": (keys, Type.Q8_0), "blk.0.attn_v_b.weight": (values, Type.Q8_0)}
    shapes = {"model.layers.0.self_attn.kv_b_proj.weight": (3 * 52, 64), EMBEDDING: (2, 256)}
    joined, _ = read_weights(write_gguf(tmp_path / "m.gguf", tensors), shapes).values()
    keys, values = (gguf.dequantize(half, Type.Q8_0) for half in (keys, values))
    np.testing.assert_allclose(joined.reshape(3, 52, 64), np.concatenate([keys.swapaxes(1, 2), values], 1), rtol=2**-8)


def test_older_files_of_qwen3_next_and_deepseek_keep_the_releases_layout(tmp_path):
    tensor, stored = random_tensor(Type.Q8_0, 64, 256)
    for own, name in [("ssm_in", "linear_attn.in_proj_qkvz"), ("attn_kv_b", "self_attn.kv_b_proj")]:
        settings = {".ssm.group_count": 2, ".ssm.time_step_rank": 4, ".ssm.inner_size": 128}
        file = write_gguf(tmp_path / f"{own}.gguf", TABLE | {f"blk.0.{own}.weight": tensor}, "qwen3next", settings)
        assert_same(*read_weights(file, {f"model.layers.0.{name}.weight": (64, 256)}, finish=False).values(), stored)
    assert small_file(tmp_path / "ssm_in.gguf", "config.json")["model_type"] == "qwen3_next"


@pytest.mark.parametrize(
    ("architecture", "endings"), [("gpt-oss", {0, 2, 3}), ("phi3", {0, 1}), ("gemma3", {0, 4}), ("llama", {0})]
)
def test_each_architecture_has_its_own_ends_of_a_reply(tmp_path, architecture, endings):
    tokens = ["<|endoftext|>", "<|end|>", "<|return|>", "<|call|>", "<end_of_turn>"]
    settings = {"tokenizer.ggml.tokens": tokens, "tokenizer.ggml.token_type": [3] * 5}
    file = write_gguf(tmp_path / "m.gguf", TABLE, architecture, settings)
    assert set(small_file(file, "generation_config.json")["eos_token_id"]) == endings


def test_fp8_with_its_scale(tmp_path):
    """The package does not know this type yet, so the tensor is written as I8 and renumbered."""
    codes = np.tile(np.array([0x38, 0x7E, 0x01, 0xC4], "u1"), (2, 64)).view("i1")
    file = write_gguf(tmp_path / "m.gguf", {"token_embd.weight": codes, "token_embd.scale": np.array([0.5], "f4")})
    file.write_bytes(file.read_bytes().replace(struct.pack("<QQI", 256, 2, Type.I8), struct.pack("<QQI", 256, 2, 43)))
    assert_same(read_weights(file, {EMBEDDING: (2, 256)})[EMBEDDING], np.tile([1, 448, 2**-9, -3], (2, 64)) / 2)


def test_fused_experts_with_a_scale_each(tmp_path):
    tensor, stored = random_tensor(Type.NVFP4, 3, 2 * 16, 256)
    scales = np.array([1, 2, 0.25], "f4")
    tensors = TABLE | {"blk.0.ffn_gate_up_exps.weight": tensor, "blk.0.ffn_gate_up_exps.scale": scales}
    shapes = {f"model.layers.0.mlp.experts.{e}.{x}_proj.weight": (16, 256) for e in range(3) for x in ("gate", "up")}
    *experts, _ = read_weights(write_gguf(tmp_path / "m.gguf", tensors), shapes | {EMBEDDING: (2, 256)}).values()
    assert_same(np.reshape(experts, stored.shape), stored * scales[:, None, None])


@pytest.mark.parametrize("name", ["qwen3_5-dense", "qwen3_5-moe"])
def test_converted_models_read_as_their_originals(name):
    file, folder = SHARED / f"gguf/{name}-Q8_0.gguf", SHARED / name
    if not file.exists():
        pytest.skip(f"{file} is missing")
    expected = {}
    for shard in folder.glob("*.safetensors"):
        for key, values in read_safetensors(shard)[0].items():
            key = key.replace("language_model.", "")
            if key.endswith(("experts.gate_up_proj", "experts.down_proj")):
                stem, stacked = key.rsplit(".", 1)
                parts = ["gate", "up"] if stacked == "gate_up_proj" else ["down"]
                for e, expert in enumerate(values):
                    names = [f"{stem}.{e}.{part}_proj.weight" for part in parts]
                    expected |= zip(names, np.split(expert, len(parts)), strict=True)
            elif "visual" not in key:
                expected[key] = values
    actual = read_weights(file, {key: values.shape for key, values in expected.items()})
    for key, values in expected.items():
        step = np.abs(values).max(-1, keepdims=True) / 127 if values.ndim == 2 else 0
        assert np.all(np.abs(actual[key] - values) <= 0.6 * step + 1e-6), key

    ours, theirs = small_file(file, "config.json"), json.loads((folder / "config.json").read_text())["text_config"]
    for key in {*ours, "layer_types", "linear_value_head_dim"} & {*theirs} - {"rope_parameters", "tie_word_embeddings"}:
        assert ours[key] == pytest.approx(theirs[key]), key
    assert int(ours["rope_parameters"]["partial_rotary_factor"] * ours["head_dim"]) == 64
    ours, theirs = (
        small_file(file, "generation_config.json"),
        json.loads((folder / "generation_config.json").read_text()),
    )
    assert set(ours.pop("eos_token_id")) == set(theirs["eos_token_id"])
    assert ours == pytest.approx({key: theirs[key] for key in ("temperature", "top_k", "top_p")})
    settings = small_file(file, "tokenizer_config.json")
    assert settings["eos_token"] == "<|im_end|>"
    assert settings["chat_template"] == [{"name": "default", "template": (folder / "chat_template.jinja").read_text()}]


def test_a_split_file_is_read_from_any_part(tmp_path):
    tensors = TABLE | {"output.weight": np.full((2, 256), 3, "f2")}
    write_gguf(tmp_path / "m.gguf", tensors, split_max_tensors=1)
    first, second = sorted(tmp_path.iterdir())
    shapes = {EMBEDDING: (2, 256), "lm_head.weight": (2, 256)}
    assert [values.mean() for values in read_weights(second, shapes).values()] == [1, 3]
    second.unlink()
    with pytest.raises(Refused, match="cannot read .*m-00002-of-00002.gguf"):
        read_weights(first, shapes)
    with pytest.raises(Refused, match="split.count is 2"):
        read_weights(first.rename(tmp_path / "renamed.gguf"), shapes)


def test_qwen3_experts_are_renormalised_as_in_every_release(tmp_path):
    config = small_file(write_gguf(tmp_path / "m.gguf", TABLE, "qwen3moe", {".expert_count": 4}), "config.json")
    assert (config["architectures"], config["num_experts"]) == (["Qwen3MoeForCausalLM"], 4)
    assert config["norm_topk_prob"]


def test_rope_scaling(tmp_path):
    divisors = np.linspace(1, 8, 32, dtype="f4")
    file = write_gguf(tmp_path / "a.gguf", TABLE | {"rope_freqs.weight": divisors})
    assert small_file(file, "config.json")["rope_parameters"]["divisors"] == divisors.tolist()
    yarn = {".rope.scaling.type": "yarn", ".rope.scaling.factor": 4.0, ".rope.scaling.original_context_length": 16}
    rope = small_file(write_gguf(tmp_path / "b.gguf", TABLE, "qwen3", yarn), "config.json")["rope_parameters"]
    assert (rope["rope_type"], rope["factor"], rope["original_max_position_embeddings"]) == ("yarn", 4, 16)


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        ({"architecture": "rwkv7"}, "general.architecture is rwkv7, but Sluice supports only llama"),
        ({"settings": {".block_count": 2**20}}, "llama.block_count must leave the model 1 to 4096 layers"),
        (
            {"settings": {".attention.head_count_kv": [1], ".block_count": 2}},
            "head_count_kv must have an entry for each",
        ),
        ({"settings": {".attention.causal": False}}, "llama.attention.causal is false"),
        ({"settings": {".block_count": "1"}}, "llama.block_count must be one number"),
        ({"settings": {".attention.head_count": -1}}, "llama.attention.head_count holds -1"),
        ({"tensors": {"output.weight": np.ones((2, 256), "f4")}}, "token_embd.weight is missing"),
        ({"tensors": {"token_embd.weight": np.ones((2, 128), "f4")}}, r"token_embd has shape \[2, 128\]"),
        ({"tensors": TABLE | {"blk.0.attn_q.bias": np.ones(4, "f4")}}, "blk.0.attn_q.bias is a tensor that no part"),
        ({"tensors": TABLE | {"x": (np.zeros((1, 50), "u1"), Type.IQ1_S)}}, "the tensor x has the type IQ1_S"),
    ],
)
def test_what_sluice_cannot_run_is_named(tmp_path, arguments, cause):
    with pytest.raises(Refused, match=cause):
        read_weights(write_gguf(tmp_path / "m.gguf", **{"tensors": TABLE} | arguments), {EMBEDDING: (2, 256)})


def header(tensors=0, keys=0, version=3):
    return b"GGUF" + struct.pack("<IQQ", version, tensors, keys)


def string(text):
    return struct.pack("<Q", len(text)) + text


def one_tensor(sizes, kind=Type.F32, offset=0):
    return header(tensors=1) + string(b"w") + struct.pack(f"<I{len(sizes)}QIQ", len(sizes), *sizes, kind, offset)


def one_key(name, layout, *values):
    return header(keys=1) + string(name) + struct.pack(layout, *values)


LIES = {
    "tensor_count claims 1152921504606846976": header(tensors=2**60),
    "metadata_kv_count claims": header(keys=2**60),
    "the name of key 0 needs 1152921504606846976 bytes": header(keys=1) + struct.pack("<Q", 2**60),
    "the key text needs 1152921504606846976 bytes": one_key(b"text", "<IQ", 8, 2**60),
    "the key numbers claims": one_key(b"numbers", "<IIQ", 9, 10, 2**61),
    "the key texts claims": one_key(b"texts", "<IIQ", 9, 8, 2**60),
    "the key nested has the type 9": one_key(b"nested", "<IIQ", 9, 9, 1),
    r"the key a\?b has the type 13": one_key(b"a\nb", "<I", 13),
    "the key  occurs twice": header(keys=2),
    "general.alignment is not a power of two": one_key(b"general.alignment", "<II", 4, 0),
    "the tensor w runs past the end": one_tensor([32, 32]),
    "tensor w runs past the end": one_tensor([4], offset=2**64 - 8),
    "w runs past the end": one_tensor([2**31 - 1, 2**31 - 1]),
    "the tensor w has a dimension of 4294967296": one_tensor([2**32, 2**32]),
    "the tensor w has a dimension of 0": one_tensor([0]),
    "the tensor w has dimensions whose product": one_tensor([2**30] * 4),
    "the tensor w has 5 dimensions": one_tensor([1] * 5),
    "the tensor w has 33 columns": one_tensor([33], Type.Q8_0),
    "the tensor w has the type 999": one_tensor([32], 999),
    "GGUF version 50331648": header(version=3 << 24),
    "not a GGUF file": b"PK",
    "Git LFS pointer": b"version https://git-lfs.github.com/spec/v1\n",
}


@pytest.mark.parametrize("cause", LIES)
def test_a_file_that_lies_is_refused_by_field(tmp_path, cause):
    (tmp_path / "m.gguf").write_bytes(LIES[cause].ljust(1024, b"\0"))
    with pytest.raises(Refused, match=cause):
        small_file(tmp_path / "m.gguf", "config.json")


def test_no_damage_to_a_header_crashes(tmp_path):
    settings = {".ssm.group_count": 2, ".ssm.time_step_rank": 4, ".ssm.inner_size": 128}
    tensors = TABLE | {"blk.0.attn_qkv_gate.weight": random_tensor(Type.Q8_0, 256, 32)[0]}
    whole = write_gguf(tmp_path / "m.gguf", tensors, "qwen35", settings).read_bytes()
    rng, refusals = random.Random(1), 0
    for _ in range(300):
        damaged = bytearray(whole)
        damaged[rng.randrange(whole.index(b"attn_qkv_gate") + 50)] = rng.choice([0, 1, 0x7F, 0xFF])
        (tmp_path / "m.gguf").write_bytes(damaged)
        try:
            drive(tmp_path / "m.gguf", "weights", "", stdin="matrix model.layers.0.linear_attn.in_proj_z 128 32")
        except Refused:
            refusals += 1
    assert 100 < refusals < 300
