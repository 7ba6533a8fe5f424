"""Folders without a tokenizer.json, against `tiktoken` and against the tokenizer.json of the same release."""

import json
import random
import shutil

import outside
import pytest
from programs import ROOT
from text_driver import Driver
from tokenizer_cases import FRAGMENTS, random_texts, tiktoken_folder
from tokenizers import Tokenizer
from weights import Refused, drive


@pytest.fixture
def load(tmp_path):
    with Driver() as driver:

        def load():
            (tmp_path / "translated.json").write_bytes(drive(tmp_path, "file", "tokenizer.json"))
            driver("load", path=str(tmp_path / "translated.json"))
            return driver

        yield load


def test_kimis_pattern_on_qwens_ranks(load, tmp_path):
    theirs = tiktoken_folder(tmp_path, outside.qwen_ranks())
    ours = load()
    extra = [
        "[BOS]",
        "<|tool_calls_section_begin|>",
        "<|reserved_token_248100|>",
        "camelCase",
        "HTTPServer",
        "々",
        "〇",
    ]
    words = b"".join(theirs.decode_tokens_bytes(range(0, 248_000, 7))).decode(errors="ignore")
    for text in [
        (ROOT / "LICENSE").read_text(),
        words,
        "aB" * 50_000,
        "a" * 20_000,
        *random_texts(2000, FRAGMENTS + extra),
    ]:
        tokens = theirs.encode(text, allowed_special="all")
        same = ours("encode", text=text, add_special=True) == tokens
        assert same, ascii(text[:200])
        assert ours("decode", tokens=tokens) == text
    assert ours("decode", tokens=[248_044, 248_055, 248_100], skip_special=True) == "<|tool_calls_section_begin|>"


def test_ranks_that_no_list_of_merges_would_give(load, tmp_path):
    """Some tokens rank before their parts, and some cannot be reached by merging."""
    rng = random.Random(1)
    words = sorted({bytes(rng.choices(b"abc", k=rng.randrange(2, 6))) for _ in range(90)})
    rng.shuffle(words)
    theirs = tiktoken_folder(tmp_path, {t: rank for rank, t in enumerate([*(bytes([b]) for b in range(256)), *words])})
    ours = load()
    for text in random_texts(1000, [*"abc" * 4, " "]):
        assert ours("encode", text=text) == theirs.encode(text), text


@pytest.mark.parametrize(
    ("model", "names"),
    [
        ("openai-community/gpt2", ["vocab.json", "merges.txt"]),
        ("sentence-transformers/all-MiniLM-L6-v2", ["vocab.txt"]),
        ("google-bert/bert-base-multilingual-cased", ["vocab.txt"]),
    ],
)
def test_older_files_give_the_same_ids(load, tmp_path, model, names):
    for name in names:
        (tmp_path / name).write_bytes(
            b"\xef\xbb\xbf" + outside.hub_file(model, name).read_bytes().replace(b"\n", b"\r\n")
        )
    shutil.copy(outside.hub_file(model, "tokenizer_config.json"), tmp_path)
    ours, theirs = load(), Tokenizer.from_file(str(outside.hub_file(model)))
    theirs.no_padding()
    for text in random_texts(500, [*FRAGMENTS, "[MASK]", "[SEP]"]):
        tokens = theirs.encode(text).ids
        assert ours("encode", text=text, add_special=True) == tokens, ascii(text)
        assert ours("decode", tokens=tokens, skip_special=True) == theirs.decode(tokens)


def test_opt_starts_a_text_with_its_end_token(load, tmp_path):
    for name in ["vocab.json", "merges.txt"]:
        shutil.copy(outside.hub_file("FacebookAI/roberta-base", name), tmp_path)
    (tmp_path / "tokenizer_config.json").write_text(
        json.dumps({"add_bos_token": True, "bos_token": {"content": "</s>"}})
    )
    words = Tokenizer.from_file(str(outside.roberta())).encode("Hello world</s>", add_special_tokens=False).ids
    assert load()("encode", text="Hello world</s>", add_special=True) == [2, *words]


@pytest.mark.parametrize(
    ("files", "cause"),
    [
        ({"tiktoken.model": "YQ== 0\nYg==\n"}, "id is not a number"),
        ({"tiktoken.model": "YQ== 99999999\n"}, "id is not a number"),
        ({"vocab.txt": "a", "tokenizer_config.json": '{"tokenizer_class": "MPNetTokenizer"}'}, "not MPNetTokenizer"),
        ({"vocab.json": '{"a": "b"}', "merges.txt": ""}, "malformed"),
    ],
)
def test_what_cannot_be_read_is_named(load, tmp_path, files, cause):
    for name, text in files.items():
        (tmp_path / name).write_text(text)
    with pytest.raises(Refused, match=f"the tokenizer in .*{cause}"):
        load()
