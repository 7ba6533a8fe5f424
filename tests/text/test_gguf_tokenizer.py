"""The tokenizer of a GGUF file, against llama.cpp's vocabulary tests and the tokenizer.json that it was made from."""

import outside
import pytest
from programs import ROOT
from text_driver import Driver
from tokenizer_cases import FRAGMENTS, random_texts
from tokenizers import Tokenizer
from weights import Refused, drive, write_gguf


@pytest.fixture
def load(tmp_path):
    with Driver() as driver:

        def load(file):
            (tmp_path / "tokenizer.json").write_bytes(drive(file, "file", "tokenizer.json"))
            driver("load", path=str(tmp_path / "tokenizer.json"))
            return driver

        yield load


# What each puts around a text.
FRAMES = {
    **{name: [] for name in ["qwen35", "qwen2", "gpt-2", "starcoder", "refact", "falcon", "mpt"]},
    **{"llama-bpe": [128_000], "llama-spm": [1], "phi-3": [1], "gemma-4": [2], "command-r": [5]},
    **{"deepseek-llm": [100_000], "deepseek-coder": [32_013], "bert-bge": [101, 102]},
}


@pytest.mark.parametrize("name", FRAMES)
def test_llama_cpp_vocabulary_cases(load, name):
    file = outside.llama_cpp_models() / f"ggml-vocab-{name}.gguf"
    separator = "\n__ggml_vocab_test__\n"
    texts = file.with_suffix(".gguf.inp").read_bytes().decode().removesuffix(separator).split(separator)
    expected = [list(map(int, line.split())) for line in file.with_suffix(".gguf.out").read_text().splitlines()]
    ours = load(file)
    assert len(texts) > 40
    assert [ours("encode", text=text) for text in texts] == expected
    assert ours("encode", text="", add_special=True) == FRAMES[name]


def test_a_converted_tokenizer_is_its_original(load):
    file = ROOT.parent / "shared/checkpoints/gguf/qwen3_5-moe-Q8_0.gguf"
    if not file.exists():
        pytest.skip(f"{file} is missing")
    ours, theirs = load(file), Tokenizer.from_file(str(outside.tiny()))
    for text in random_texts(500):
        ids = theirs.encode(text).ids
        assert ours("encode", text=text, add_special=True) == ids, ascii(text)
        assert ours("decode", tokens=ids, skip_special=True) == theirs.decode(ids)


@pytest.mark.parametrize(
    ("name", "original"),
    [("bert-bge", outside.bert), ("nomic-bert-moe", outside.xlm_roberta), ("llama-spm", outside.llama2)],
)
def test_other_models_are_their_originals(load, name, original):
    ours, theirs = load(outside.llama_cpp_models() / f"ggml-vocab-{name}.gguf"), Tokenizer.from_file(str(original()))
    theirs.no_padding()
    # SentencePiece merges runs of spaces from the left, and `tokenizers` by their length.
    texts = [" ".join(text.split()) for text in random_texts(600, [*FRAGMENTS, "[SEP]", "</s>"])]
    for first, second in zip(texts[::2], texts[1::2], strict=True):
        assert ours("encode", text=first, add_special=True) == theirs.encode(first).ids, ascii(first)
        if name != "llama-spm":
            expected = theirs.encode(first, second)
            framed = ours("frame", texts=[first, second], add_special=True, max_tokens=None, left=False)
            assert framed == [expected.ids, expected.type_ids]


def test_the_markers_of_phi_3_take_the_line_break_along(load):
    ours = load(outside.llama_cpp_models() / "ggml-vocab-phi-3.gguf")
    assert ours("encode", text="<|user|>\nHello<|end|>\n") == [32010, 15043, 32007]


@pytest.mark.parametrize(
    ("settings", "cause"),
    [
        ({"model": "rwkv"}, "model is rwkv"),
        ({"model": "gpt2", "pre": "x"}, "pre is x"),
        ({"model": "gpt2"}, "pre is missing"),
    ],
)
def test_other_tokenizers_are_named(load, tmp_path, settings, cause):
    settings = {
        f"tokenizer.ggml.{key}": value for key, value in (settings | {"tokens": ["a"], "token_type": [1]}).items()
    }
    with pytest.raises(Refused, match=f"{cause}, .* --tokenizer"):
        load(write_gguf(tmp_path / "m.gguf", {}, settings=settings))
