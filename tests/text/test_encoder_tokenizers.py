"""WordPiece, Unigram, their normalizers, and pairs of texts, against the `tokenizers` library."""

import base64
import json
import random
import unicodedata

import outside
import pytest
from programs import ROOT
from text_driver import Driver, Refused
from tokenizer_cases import FRAGMENTS, Pair, edited_copy, random_texts

MORE = [
    "[SEP]",
    "<mask>",
    "</s>",
    "<unk>",
    "▁",
    "##",
    "ing",
    "İ",
    "Σ",
    "ﬁ",
    "Ａ",
    "ｶﾞ",
    "①",
    "ª",
    "\ufdfa",
    "n't",
    "\u0600",
]
EVERY_CHARACTER = [chr(code) for code in [*range(0xD800), *range(0xF8FF, 0x20100), *range(0x2B700, 0x2FA30, 16)]]


@pytest.fixture(scope="module", params=outside.ENCODERS)
def pair(request):
    path = outside.ENCODERS[request.param]()
    with Driver() as driver:
        yield Pair(driver, path)


@pytest.fixture
def driver():
    with Driver() as driver:
        yield driver


def test_prose_and_random_text(pair):
    assert pair.size == pair.theirs.get_vocab_size()
    for index, text in enumerate([(ROOT / "LICENSE").read_text(), *random_texts(1500, FRAGMENTS + MORE)]):
        tokens = pair.check(text, add_special=index % 2 == 0)
        skip = index % 3 == 0
        assert pair.ours("decode", tokens=tokens, skip_special=skip) == pair.theirs.decode(tokens, skip), ascii(text)


def test_the_vocabulary_as_text(pair):
    words = pair.theirs.decode_batch([[token] for token in range(0, pair.size, 11)])
    pair.check(" ".join(words))
    pair.check("".join(words))


@pytest.mark.parametrize("text", ["a" * 100, "a" * 101, "é" * 100, "x" * 30_000, "\U00011de0" * 3000], ids=len)
def test_long_words(pair, text):
    pair.check(text)


def test_pairs_and_truncation(pair):
    rng = random.Random(4)
    texts = random_texts(800)
    for first, second in zip(texts[::2], texts[1::2], strict=True):
        given = [first, second][: rng.choice([1, 2, 2])]
        limit, left, add_special = rng.choice([None, rng.randrange(6, 40)]), rng.random() < 0.3, rng.random() < 0.8
        if limit:
            pair.theirs.enable_truncation(limit, direction="left" if left else "right")
        expected = pair.theirs.encode(*given, add_special_tokens=add_special)
        pair.theirs.no_truncation()
        ours = pair.ours("frame", texts=given, add_special=add_special, max_tokens=limit, left=left)
        assert ours == [expected.ids, expected.type_ids]
    with pytest.raises(Refused, match="cannot truncate to 2 tokens"):
        pair.ours("frame", texts=["a", "b"], add_special=True, max_tokens=2, left=False)


def test_berts_own_post_processor(driver, tmp_path):
    processor = {"type": "BertProcessing", "sep": ["[SEP]", 102], "cls": ["[CLS]", 101]}
    expected = Pair(driver, edited_copy(tmp_path, base=outside.bert, post_processor=processor)).theirs.encode(
        "a b", "c"
    )
    ours = driver("frame", texts=["a b", "c"], add_special=True, max_tokens=None, left=False)
    assert ours == [expected.ids, expected.type_ids]


def precompiled():
    return json.loads(outside.xlm_roberta().read_text())["normalizer"]


def bert(**flags):
    usual = {"clean_text": True, "handle_chinese_chars": True, "strip_accents": None, "lowercase": True}
    return {"type": "BertNormalizer"} | usual | flags


BYTES = {"type": "ByteLevel", "add_prefix_space": False, "trim_offsets": False, "use_regex": False}


def through_bytes(driver, folder, normalizer, *steps):
    """Without merges, the ids spell the normalized text."""
    pre_tokenizer = {"type": "Sequence", "pretokenizers": [*steps, BYTES | {"add_prefix_space": bool(steps)}]}
    return Pair(driver, edited_copy(folder, {"merges": []}, normalizer=normalizer, pre_tokenizer=pre_tokenizer))


@pytest.mark.parametrize("normalizer", [bert(), {"type": "NFKC"}, {"type": "Lowercase"}], ids=lambda n: n["type"])
def test_every_character_normalizes_alike(driver, tmp_path, normalizer):
    through_bytes(driver, tmp_path, normalizer).check("".join(EVERY_CHARACTER))


def test_every_character_is_split_alike_by_bert(driver, tmp_path):
    through_bytes(driver, tmp_path, None, {"type": "BertPreTokenizer"}).check("a".join(EVERY_CHARACTER))


def test_every_rule_of_sentence_piece(driver, tmp_path):
    """Python's Unicode is no newer than utf8proc's, whose graphemes these are."""
    known = [c for c in EVERY_CHARACTER if unicodedata.category(c) not in ("Cn", "Lo") or unicodedata.decomposition(c)]
    text = "".join(f"{c} ª{c}{unicodedata.normalize('NFD', c)}" for c in known)
    through_bytes(driver, tmp_path, precompiled()).check(text)


def sequence(*steps):
    return {"type": "Sequence", "normalizers": list(steps)}


SQUEEZE = {"type": "Replace", "pattern": {"Regex": " {2,}"}, "content": "▁"}


@pytest.mark.parametrize(
    "normalizer",
    [
        bert(lowercase=False, strip_accents=True, clean_text=False),
        bert(strip_accents=False, handle_chinese_chars=False),
        {"type": "NFD"},
        sequence({"type": "NFKD"}, {"type": "Strip", "strip_left": True, "strip_right": False}),
        sequence({"type": "Strip", "strip_left": False, "strip_right": True}, SQUEEZE),
    ],
)
def test_normalizers(driver, tmp_path, normalizer):
    pair = through_bytes(driver, tmp_path, normalizer)
    for text in random_texts(400, FRAGMENTS + MORE):
        pair.check(text)


def test_no_damage_to_the_rules_crashes(driver, tmp_path):
    rules, rng = base64.b64decode(precompiled()["precompiled_charsmap"]), random.Random(5)
    size = int.from_bytes(rules[:4], "little")

    def load(blob):
        step = {"type": "Precompiled", "precompiled_charsmap": base64.b64encode(blob).decode()}
        driver("load", path=str(edited_copy(tmp_path, normalizer=step)))

    for blob in [b"", rules[:3], rules[:size]]:
        with pytest.raises(Refused, match="precompiled_charsmap is cut short"):
            load(blob)
    for _ in range(10):
        damaged = bytearray(rules[: size + 8])
        damaged[size + 4 :] = "\0你".encode()
        for at in rng.sample(range(8, size), 3000):
            damaged[at] = rng.randrange(256)
        load(damaged)
        tokens = driver("encode", text="".join(EVERY_CHARACTER[:0x3400:3]).replace("\ufffd", ""))
        assert "\ufffd" not in driver("decode", tokens=tokens)


@pytest.mark.parametrize(
    ("model", "cause"), [({"unk_token": "[NONE]"}, r"lacks its unk_token, \[NONE\]"), ({"type": "Unigram"}, "Unigram")]
)
def test_a_model_that_does_not_fit_is_named(driver, tmp_path, model, cause):
    with pytest.raises(Refused, match=cause):
        driver("load", path=str(edited_copy(tmp_path, model, base=outside.bert)))
