"""Valid inputs for each target, from which libFuzzer starts."""

import json
import struct

import gguf
import numpy as np
from programs import DATA, ROOT
from tokenizers import Regex, Tokenizer, decoders, models, normalizers, pre_tokenizers, processors, trainers
from weights import read_safetensors, write_folder, write_gguf

TEXT = "Hello wörld, hello 你好 <s> 12345\n\n  it's"


def gguf_files(scratch):
    def weights(*shape):
        return gguf.quantize(np.ones(shape, "f4"), gguf.GGMLQuantizationType.Q4_0), gguf.GGMLQuantizationType.Q4_0

    def layer(**shapes):
        return {f"blk.0.{n}.weight": np.ones(s, "f2") if len(s) == 1 else weights(*s) for n, s in shapes.items()}

    usual = {"token_embd.weight": weights(4, 32), "output_norm.weight": np.ones(32, "f2")}
    usual |= layer(attn_norm=[32], ffn_norm=[32], ffn_gate=[32, 32], ffn_up=[32, 32], ffn_down=[32, 32])
    settings = {".embedding_length": 32, ".attention.head_count": 2, ".feed_forward_length": 32}
    vocabulary = {"model": "llama", "tokens": ["<s>", "a", "b", "ab"], "token_type": [3, 1, 1, 1], "bos_token_id": 0}
    settings |= {f"tokenizer.ggml.{key}": value for key, value in (vocabulary | {"scores": [0.0] * 4}).items()}
    delta = layer(attn_qkv_gate=[96, 32], ssm_beta_alpha=[8, 32], ssm_conv1d=[128], ssm_norm=[8])
    delta |= {"blk.0.ssm_a": -np.ones(4, "f2"), "blk.0.ssm_dt.bias": np.ones(4, "f2")}
    delta["blk.0.ssm_out.weight"] = np.ones((32, 32), "f2")
    heads = {".ssm.group_count": 2, ".ssm.time_step_rank": 4, ".ssm.inner_size": 32, ".ssm.state_size": 8}
    latent = layer(attn_q=[68, 32], attn_kv_a_mqa=[34, 32], attn_kv_a_norm=[32], attn_output=[32, 32])
    latent |= layer(attn_k_b=[2, 32, 32], attn_v_b=[2, 16, 32])
    sizes = {".attention.key_length_mla": 34, ".attention.value_length_mla": 16, ".attention.kv_lora_rank": 32}
    for architecture, tensors, own in [
        ("llama", layer(attn_qkv=[96, 32], attn_output=[32, 32]), {}),
        ("qwen35", delta, heads | {".ssm.conv_kernel": 2}),
        ("deepseek2", latent, sizes | {".rope.dimension_count": 2, ".leading_dense_block_count": 1}),
    ]:
        yield write_gguf(scratch / f"{architecture}.gguf", usual | tensors, architecture, settings | own).read_bytes()


def safetensors_files(scratch):
    tensors, configs = read_safetensors(DATA / "expected/integer_layouts.safetensors")
    for case in sorted(set(configs) - {"fp8_blocks"}):
        own = {"m." + name.split(".")[1]: values for name, values in tensors.items() if name.startswith(f"{case}.")}
        del own["m.expected"]
        write_folder(scratch, own, {"quantization_config": json.loads(configs[case])})
        yield (scratch / "config.json").read_bytes() + b"\0" + (scratch / "model.safetensors").read_bytes()


def tokenizer_files(_):
    split = pre_tokenizers.Split(Regex(r"[\p{L}&&[^\p{Han}]]+|\b\d{1,3}|\s+(?!\S)"), "merged_with_next")
    byte_level = pre_tokenizers.Sequence([split, pre_tokenizers.ByteLevel()])
    rules = normalizers.Precompiled(struct.pack("<I", 1024) + bytes(1024) + b"a\0")
    squeeze = normalizers.Sequence([rules, normalizers.Strip(), normalizers.Replace(Regex(" +"), " ")])
    for model, trainer, normalizer, pre_tokenizer, decoder in [
        (models.BPE, trainers.BpeTrainer, normalizers.NFKC(), byte_level, decoders.ByteLevel()),
        (models.Unigram, trainers.UnigramTrainer, squeeze, pre_tokenizers.Metaspace(), decoders.Metaspace()),
        (
            models.WordPiece,
            trainers.WordPieceTrainer,
            normalizers.BertNormalizer(),
            pre_tokenizers.BertPreTokenizer(),
            decoders.WordPiece(),
        ),
    ]:
        tokenizer = Tokenizer(model())
        tokenizer.normalizer, tokenizer.pre_tokenizer, tokenizer.decoder = normalizer, pre_tokenizer, decoder
        tokenizer.train_from_iterator([TEXT], trainer(special_tokens=["<s>", "[UNK]"], show_progress=False))
        tokenizer.post_processor = processors.TemplateProcessing("<s> $A", "$A <s> $B:1", [("<s>", 0)])
        yield f"{tokenizer.to_str()}\0{TEXT}".encode()


def templates(_):
    for name in ("jinja_valid.txt", "jinja_faulty.txt"):
        yield from (ROOT / "tests/text" / name).read_bytes().splitlines()


def replies(_):
    call = '{"name": "ls", "arguments": {"a": "é\\"", "b": [1]}}'
    for parsers, reply in {
        "qwen3_xml qwen3": "<think>Hm</think><tool_call>\n<function=ls>\n<parameter=a>\né\n</parameter>\n</function>",
        "hermes granite": f"<think>Hm</think><response>Yes</response><tool_call>{call}</tool_call> STOP",
        "mistral mistral": f"[THINK]Hm[/THINK][TOOL_CALLS][{call}][TOOL_CALLS]ls[ARGS]{{}}",
        "kimi_k2 qwen3": "<|tool_call_begin|>functions.ls:0<|tool_call_argument_begin|>{}<|tool_call_end|>",
        "glm45 qwen3": "<tool_call>ls\n<arg_key>a</arg_key>\n<arg_value>null</arg_value>\n</tool_call>",
        "deepseek_v31 qwen3": "<｜tool▁call▁begin｜>ls<｜tool▁sep｜>{}<｜tool▁call▁end｜>",
        "gemma4 gemma4": '<|channel>thought\nHm<channel|><|tool_call>call:ls{a:<|"|>é<|"|>,b:[true]}<tool_call|>',
        "pythonic none": '[ls(a=\'\\x41\\u00e9\', b=(1, None,)), ls(a="""é""")]',
        "openai openai_gptoss": "<|channel|>analysis<|message|>Hm<|end|><|start|> to=functions.ls<|message|>{}",
    }.items():
        yield f"{parsers}\n{reply}".encode()


def requests(_):
    schema = {"type": "object", "properties": {"a": {"type": "string"}}}
    question, tool = {"role": "user", "content": [{"type": "text", "text": "Hi"}]}, {"name": "ls", "parameters": schema}
    call = {"name": "ls", "arguments": "{}"}
    for body in [
        {"prompt": ["a", "b"], "max_tokens": 4, "logprobs": 2, "stop": ["x"], "logit_bias": {"1": 2}, "tokens": [1]},
        {
            "messages": [question, {"role": "assistant", "tool_calls": [{"id": "1", "function": call}]}],
            "tools": [{"type": "function", "function": tool}],
            "tool_choice": {"type": "function", "function": {"name": "ls"}},
            "response_format": {"type": "json_schema", "json_schema": {"name": "s", "schema": schema}},
        },
        {
            "input": [{"role": "user", "content": "Hi"}, {"type": "function_call", "call_id": "1", **call}],
            "tools": [{"type": "function", **tool}],
            "reasoning": {"effort": "low"},
        },
        {
            "system": "Be brief.",
            "max_tokens": 9,
            "messages": [
                question,
                {"role": "assistant", "content": [{"type": "tool_use", "id": "1", "input": {}, **tool}]},
            ],
            "tools": [{"name": "ls", "input_schema": schema}],
            "thinking": {"type": "enabled", "budget_tokens": 2},
        },
    ]:
        yield json.dumps(body).encode()


def forms(_):
    yield b"\nprompt=caf%C3%A9+au+lait&seconds=5&empty"
    parts = ['name="prompt"\r\n\r\nRain', 'name=image; filename="a\\"b.png"\r\nContent-Type: image/png\r\n\r\n--']
    body = "".join(f"--b\r\nContent-Disposition: form-data; {part}\r\n" for part in parts)
    yield f'multipart/form-data; charset=utf-8; boundary="b"\n{body}--b--\r\n'.encode()
