"""Texts for tokenizers, and a way to hold Sluice's against `tokenizers`'."""

import base64
import json
import random

import outside
import tiktoken
from tokenizers import Tokenizer

FRAGMENTS = [
    *"abcXYZ019 \t\n\r.,'_-<|>",
    *["the", " The", "'S", "'ll", "'ſ", "  ", "\r\n", "\n\n ", "12345", "٣٤", "½", "\x00", "\x04", "\x1c", "\x7f"],
    *["\x85", "\xa0", "\xad", "\u180e", "\u2028", "\u3000", "\ufeff", "\ufffd", "\u200d", "\U00011de0"],
    *["é", "e\u0301", "\u0323", "\u0307", "\u212b", "\u0958", "\u1100", "\u1161", "\u11a7", "\u11a8", "한", "\u1df6"],
    *["你好", "世界。", "こんにちは", "привет", "مرحبا", "नमस्ते", "สวัสดี", "😀", "👩‍👩‍👧", "\U0002ebf0", "\u1c89"],
    *["<|im_start|>", "<|im_end", "<think>", "</think>", "<|endoftext|>", "<|eot_id|>"],
]


def random_texts(count, fragments=FRAGMENTS):
    rng = random.Random(1)
    return ["".join(rng.choices(fragments, k=rng.randrange(24))) for _ in range(count)]


class Pair:
    """One tokenizer.json in both implementations."""

    def __init__(self, driver, path):
        self.ours = driver
        self.size = driver("load", path=str(path))
        self.theirs = Tokenizer.from_file(str(path))
        self.theirs.no_truncation()
        self.theirs.no_padding()

    def check(self, text, add_special=False):
        expected = self.theirs.encode(text, add_special_tokens=add_special).ids
        same = self.ours("encode", text=text, add_special=add_special) == expected
        assert same, ascii(text[:200])
        return expected


def edited_copy(folder, model=None, added=(), base=outside.tiny, **members):
    """Saves a tokenizer with some members replaced."""
    document = json.loads(base().read_text()) | members
    document["model"] |= model or {}
    flags = dict.fromkeys(["single_word", "lstrip", "rstrip", "normalized", "special"], False)
    first = document["added_tokens"][-1]["id"] + 1
    document["added_tokens"] += [{"id": first + i, **flags, **token} for i, token in enumerate(added)]
    (folder / "tokenizer.json").write_text(json.dumps(document))
    return folder / "tokenizer.json"


def tiktoken_folder(folder, ranks):
    """Writes the files of Kimi's tokenizer for these ranks, and returns `tiktoken`'s reading of them."""
    names = {len(ranks) + i: f"<|reserved_token_{len(ranks) + i}|>" for i in range(256)}
    named = {len(ranks): "[BOS]", len(ranks) + 2: "<|im_end|>", len(ranks) + 11: "<|tool_calls_section_begin|>"}
    added = {token: {"content": name, "special": "tool" not in name} for token, name in named.items()}
    config = {"tokenizer_class": "TikTokenTokenizer", "added_tokens_decoder": added}
    (folder / "tokenizer_config.json").write_text(json.dumps(config))
    (folder / "tiktoken.model").write_bytes(b"".join(b"%s %d\n" % (base64.b64encode(t), r) for t, r in ranks.items()))
    special = {name: token for token, name in (names | named).items()}
    return tiktoken.Encoding("kimi", pat_str=outside.KIMI_PATTERN, mergeable_ranks=ranks, special_tokens=special)
