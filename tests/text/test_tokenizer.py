"""The tokenizer against the `tokenizers` library."""

import functools
import json
import random
import unicodedata

import outside
import pytest
from programs import ROOT
from text_driver import Driver, Refused
from tokenizer_cases import FRAGMENTS, Pair, edited_copy, random_texts


@pytest.fixture(scope="module", params=outside.VOCABULARIES)
def pair(request):
    path = outside.VOCABULARIES[request.param]()
    with Driver() as driver:
        yield Pair(driver, path)


@pytest.fixture
def driver():
    with Driver() as driver:
        yield driver


@pytest.fixture
def edited(tmp_path):
    return functools.partial(edited_copy, tmp_path)


def test_size(pair):
    assert pair.size == pair.theirs.get_vocab_size()


def test_prose_and_code(pair):
    for file in [ROOT / "LICENSE", *sorted((ROOT / "src/text").rglob("*.cpp"))]:
        pair.check(file.read_text(), add_special=True)


def test_random_text(pair):
    for index, text in enumerate(random_texts(2000)):
        pair.check(text, add_special=index % 2 == 0)


def test_every_token_as_a_word(pair):
    """Twice, since the second time takes the shortcut for words that are one token."""
    text = "\n".join(pair.theirs.decode_batch([[token] for token in range(0, pair.size, 3)]))
    assert pair.check(text) == pair.ours("encode", text=text)


@pytest.mark.parametrize("unit", ["a", " ", "\n ", "7", "你", "\u0301\u0323"], ids=ascii)
def test_huge_word(pair, unit):
    pair.check(unit * 100_000)


@pytest.mark.parametrize("skip_special", [False, True])
def test_decoding_and_streaming(pair, skip_special):
    rng = random.Random(2)
    for _ in range(500):
        ranges = [(0, 300), (0, pair.size), (pair.size - 40, pair.size + 5)]
        tokens = [rng.randrange(*rng.choice(ranges)) for _ in range(rng.randrange(16))]
        expected = pair.theirs.decode(tokens, skip_special_tokens=skip_special)
        assert pair.ours("decode", tokens=tokens, skip_special=skip_special) == expected
        assert "".join(pair.ours("stream", tokens=tokens, skip_special=skip_special)) == expected


def test_a_character_streams_as_soon_as_it_is_whole(driver):
    driver("load", path=str(outside.tiny()))
    tokens = [driver("find", text=[byte]) for byte in "a😀".encode() + b"\xf0\x9f"]
    assert driver("stream", tokens=tokens) == ["a", "", "", "", "😀", "", "", "\ufffd"]
    assert driver("decode", tokens=[-1, 10**9]) == ""


def test_the_published_qwen_ids(driver):
    driver("load", path=str(outside.qwen3_5()))
    text = "The capital of France is Paris, and the"
    assert driver("encode", text=text) == [760, 6511, 314, 9338, 369, 11751, 11, 321, 279]
    found = [driver("find", text=text) for text in ["<|im_end|>", "</think>", " capital", "no such token"]]
    assert found == [248046, 248069, 6511, -1]


def test_every_character_has_its_class(driver, edited):
    """A split that keeps one class shows where two versions of Unicode differ."""
    planes = "".join(map(chr, [*range(0xD800), *range(0xF900, 0x32400)]))
    for name in [
        r"\p{Lu}",
        r"\p{Ll}",
        r"\p{Lm}",
        r"\P{L}",
        r"\p{M}",
        r"\p{N}",
        r"\d",
        r"\p{P}",
        r"\p{S}",
        r"\s",
        r"\w",
    ]:
        path = edited(normalizer=None, pre_tokenizer=before_bytes(split(name, "Removed", invert=True)))
        Pair(driver, path).check(planes)


def test_every_mark_and_composite_normalizes_alike(driver):
    characters = [chr(code) for code in range(0x80, 0x20000) if not 0xD800 <= code < 0xF900]
    chosen = [c for c in characters if unicodedata.category(c) in ("Mn", "Mc", "Cn") and c < "\U00012000"]
    chosen += [c for c in characters if unicodedata.decomposition(c) or unicodedata.combining(c)]
    text = " ".join(f"a{c}\u0334\u0301{c}{unicodedata.normalize('NFD', c)}" for c in chosen)
    Pair(driver, outside.tiny()).check(text)


def split(pattern, behavior="Isolated", invert=False, kind="Regex"):
    return {"type": "Split", "pattern": {kind: pattern}, "behavior": behavior, "invert": invert}


def before_bytes(*steps, prefix_space=False, regex=False):
    last = {"type": "ByteLevel", "add_prefix_space": prefix_space, "trim_offsets": False, "use_regex": regex}
    return {"type": "Sequence", "pretokenizers": [*steps, last]}


@pytest.mark.parametrize(
    "pre_tokenizer",
    [
        before_bytes(prefix_space=True, regex=True),
        before_bytes({"type": "Digits", "individual_digits": False}, prefix_space=True),
        before_bytes(split(".", "Removed", kind="String")),
        before_bytes(split(r"\p{Han}+"), split(r"\s+$"), split(r"e*")),
        before_bytes(split(outside.KIMI_PATTERN)),
        before_bytes(split(r"\d{1,3}(?=(?:\d{3})*\b)"), split(r"[^\w\s]+")),
        *(
            before_bytes(split(r"[ a]", behavior, invert))
            for behavior in ["MergedWithPrevious", "MergedWithNext", "Contiguous"]
            for invert in [False, True]
        ),
        before_bytes(split(outside.LLAMA_PATTERN, "Removed", invert=True)),
    ],
)
def test_pre_tokenizers(driver, edited, pre_tokenizer):
    pair = Pair(driver, edited(pre_tokenizer=pre_tokenizer))
    for text in random_texts(500):
        pair.check(text)


def test_added_token_flags(driver, edited):
    added = [
        {"content": "<l>", "lstrip": True},
        {"content": "<r>", "rstrip": True},
        {"content": "<r>>", "lstrip": True, "rstrip": True, "special": True},
        {"content": "wrd", "single_word": True},
        {"content": "<e\u0301>", "normalized": True},
        {"content": "<l><", "normalized": True},
        {"content": "<｜好｜>", "special": True},
    ]
    pair = Pair(driver, edited(added=added))
    for text in random_texts(2000, [token["content"] for token in added] + [*" \n\u3000_a1é<>.", "<é>", "\u0301"]):
        tokens = pair.check(text)
        assert driver("decode", tokens=tokens, skip_special=True) == pair.theirs.decode(tokens)


def metaspace(scheme, split=False):
    step = {"type": "Metaspace", "replacement": "▁", "prepend_scheme": scheme, "split": split}
    return {"normalizer": None, "pre_tokenizer": step}


GEMMA = {
    "normalizer": {"type": "Replace", "pattern": {"String": " "}, "content": "▁"},
    "pre_tokenizer": split(" ", "MergedWithPrevious", kind="String"),
}


@pytest.mark.parametrize(
    "members", [{}, GEMMA, metaspace("always", True), *map(metaspace, ["first", "always", "never"])]
)
def test_sentence_piece(driver, edited, members):
    added = [
        {"id": 32000, "content": "<|end|>", "rstrip": True, "special": True},
        {"id": 32001, "content": "<n n>", "normalized": True},
        {"id": 32002, "content": "[INST]"},
    ]
    pair = Pair(driver, edited(base=outside.llama2, added=added, **members))
    extra = ["<s>", "</s>", "▁", " ", "<0x41>", *(token["content"] for token in added)]
    texts = [(ROOT / "LICENSE").read_text(), "你 " * 20_000, *random_texts(1000, FRAGMENTS + extra * 3)]
    for index, text in enumerate(texts):
        tokens = pair.check(text, add_special=index % 2 == 0)
        for skip in (False, True):
            assert driver("decode", tokens=tokens, skip_special=skip) == pair.theirs.decode(tokens, skip)


def test_sentence_piece_has_the_published_ids_and_a_stream_keeps_its_first_space(driver):
    driver("load", path=str(outside.llama2()))
    assert driver("encode", text="Hello world", add_special=True) == [1, 15043, 3186]
    assert driver("stream", tokens=[15043, 3186]) == [" Hello", " world", ""]


@pytest.mark.parametrize(
    ("members", "named"),
    [
        (metaspace("sometimes"), "sometimes"),
        ({"normalizer": None}, "Metaspace"),
        ({"model": {"byte_fallback": False}}, "byte_fallback"),
    ],
)
def test_other_kinds_of_sentence_piece_are_named(driver, edited, members, named):
    with pytest.raises(Refused, match=named):
        driver("load", path=str(edited(base=outside.llama2, **members)))


def test_tokens_on_both_sides(driver, edited):
    pieces = [("SpecialToken", "two"), ("Sequence", "A"), ("SpecialToken", "two")]
    single = [{kind: {"id": name, "type_id": 0}} for kind, name in pieces]
    special = {"two": {"id": "two", "ids": [2016, 2017], "tokens": ["<|im_start|>", "<|im_end|>"]}}
    path = edited(
        post_processor={"type": "TemplateProcessing", "single": single, "pair": [], "special_tokens": special}
    )
    assert Pair(driver, path).check("", add_special=True) == [2016, 2017, 2016, 2017]


@pytest.mark.parametrize(
    ("members", "named"),
    [
        ({"model": {"type": "WordLevel"}}, "WordLevel"),
        ({"model": {"dropout": 0.1}}, "dropout"),
        ({"model": {"end_of_word_suffix": "</w>"}}, "end_of_word_suffix"),
        ({"model": {"vocab": {"a": 0}, "merges": [], "unk_token": "a"}}, "unk_token"),
        ({"model": {"merges": [["nothing", "such"]]}}, "merge 0"),
        ({"model": {"vocab": {"a": 2**30}}}, "token id"),
        ({"normalizer": {"type": "Nmt"}}, "Nmt"),
        ({"normalizer": 7}, "malformed"),
        ({"pre_tokenizer": {"type": "Metaspace"}}, "Metaspace"),
        ({"pre_tokenizer": None}, "ByteLevel"),
        ({"pre_tokenizer": before_bytes(split("a", "Other"))}, "Other"),
        ({"pre_tokenizer": before_bytes(split(r"[a-z&&[^a]]"))}, "&&"),
        ({"pre_tokenizer": before_bytes(split("("))}, "parenthesis"),
        ({"post_processor": {"type": "Other"}}, "Other"),
        ({"decoder": {"type": "CTC"}}, "CTC"),
    ],
)
def test_what_is_not_supported_is_named(driver, edited, members, named):
    with pytest.raises(Refused, match=f"tokenizer.json: .*{named}"):
        driver("load", path=str(edited(**members)))


def test_files_as_they_arrive(driver, tmp_path):
    whole, path = outside.tiny().read_bytes(), tmp_path / "tokenizer.json"
    for size in [0, 1, *random.Random(3).sample(range(len(whole) - 3), 50)]:
        path.write_bytes(whole[:size])
        with pytest.raises(Refused, match="download the file again"):
            driver("load", path=str(path))
    path.write_bytes(b"\xef\xbb\xbf" + json.dumps(json.loads(whole), indent=1).replace("\n", "\r\n").encode())
    assert driver("load", path=str(path)) == 2048


@pytest.mark.parametrize("text", [b"ab\xff", b"ab\xe4\xbd", b"ab\xed\xa0\x80", b"ab\xc0\x80", b"ab\xf4\x90\x80\x80"])
def test_text_must_be_utf8(driver, text):
    driver("load", path=str(outside.tiny()))
    with pytest.raises(Refused, match="not UTF-8 at byte 2"):
        driver("encode", text=list(text))
