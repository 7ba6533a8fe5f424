"""The tokenizer of a GGUF file, against llama.cpp's vocabulary tests and the tokenizer.json that it was made from."""

import outside
import pytest
from programs import ROOT
from test_tokenizer import random_texts
from text_driver import Driver
from tokenizers import Tokenizer
from weights import Refused, drive


@pytest.fixture
def load(tmp_path):
    with Driver() as driver:

        def load(file):
            (tmp_path / "tokenizer.json").write_bytes(drive(file, "file", "tokenizer.json"))
            driver("load", path=str(tmp_path / "tokenizer.json"))
            return driver

        yield load


@pytest.mark.parametrize("name", ["qwen35", "qwen2", "llama-bpe", "gpt-2", "starcoder", "refact"])
def test_llama_cpp_vocabulary_cases(load, name):
    file = outside.llama_cpp_models() / f"ggml-vocab-{name}.gguf"
    texts = file.with_suffix(".gguf.inp").read_bytes().decode().split("\n__ggml_vocab_test__\n")[:-1]
    expected = [list(map(int, line.split())) for line in file.with_suffix(".gguf.out").read_text().splitlines()]
    ours = load(file)
    assert len(texts) > 40
    assert [ours("encode", text=text) for text in texts] == expected
    assert ours("encode", text="", add_special=True) == ([128_000] if name == "llama-bpe" else [])


def test_a_converted_tokenizer_is_its_original(load):
    file = ROOT.parent / "shared/checkpoints/gguf/qwen3_5-moe-Q8_0.gguf"
    if not file.exists():
        pytest.skip(f"{file} is missing")
    ours, theirs = load(file), Tokenizer.from_file(str(outside.tiny()))
    for text in random_texts(500):
        ids = theirs.encode(text).ids
        assert ours("encode", text=text, add_special=True) == ids, ascii(text)
        assert ours("decode", tokens=ids, skip_special=True) == theirs.decode(ids)


@pytest.mark.parametrize(("name", "cause"), [("llama-spm", "ggml.model is llama"), ("falcon", "ggml.pre is falcon")])
def test_other_tokenizers_are_named(load, name, cause):
    with pytest.raises(Refused, match=f"{cause}, .* --tokenizer"):
        load(outside.llama_cpp_models() / f"ggml-vocab-{name}.gguf")
