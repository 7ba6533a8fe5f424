"""Holds embedders, classifiers and rerankers to transformers and sentence-transformers."""

import json
from pathlib import Path

import pytest
import torch
import transformers
from driving import BACKENDS, DEVICE, Refused, assert_accurate, drive, load
from huggingface_hub import snapshot_download
from oracle import log_probabilities
from programs import DATA
from safetensors.torch import save_file
from tiny_models import save_random

LENGTHS = [70, 2, 19, *range(5, 14)]
SEQUENCES = [[(37 * i * i + 11 * length) % 4000 + 20 for i in range(length)] for length in LENGTHS]
PASSAGE = (DATA / "expected/passage.txt").read_text()
TEXTS = [PASSAGE[start : start + 40 + start // 4] for start in range(0, 1600, 100)]


def released(name):
    try:
        return Path(snapshot_download(name, allow_patterns=["*.json", "model.safetensors"], ignore_patterns=["onnx/*"]))
    except OSError as error:
        pytest.skip(f"{name} cannot be downloaded: {error}")


def declare(folder, pooling, *later):
    """Writes the files of sentence-transformers."""
    kinds = ["Transformer", "Pooling", *later]
    modules = [
        {"path": f"{i}_{kind}" if i else "", "type": f"sentence_transformers.models.{kind}"}
        for i, kind in enumerate(kinds)
    ]
    (folder / "modules.json").write_text(json.dumps(modules))
    (folder / "1_Pooling").mkdir(exist_ok=True)
    (folder / "1_Pooling/config.json").write_text(json.dumps(pooling))


@pytest.mark.parametrize("backend", BACKENDS)
@pytest.mark.parametrize(
    ("family", "auto_class", "pooling", "rows"),
    [
        ("bert", "AutoModel", {"pooling_mode_mean_tokens": True}, slice(None)),
        ("xlm-roberta", "AutoModel", None, slice(1)),
        ("qwen2/bidirectional", "AutoModel", {"pooling_mode": "mean"}, slice(None)),
        ("qwen3", "AutoModel", None, slice(-1, None)),
        ("qwen3", "AutoModelForCausalLM", {"pooling_mode": "lasttoken"}, slice(-1, None)),
    ],
)
def test_embeddings(family, auto_class, pooling, rows, backend, tmp_path):
    save_random(family, tmp_path, getattr(transformers, auto_class))
    if pooling:
        declare(tmp_path, pooling)

    def compute(dtype):
        model = load(transformers.AutoModel, tmp_path, dtype)
        return torch.stack([model(torch.tensor([each])).last_hidden_state[0, rows].mean(0) for each in SEQUENCES])

    reply = drive(tmp_path, backend, sequences=SEQUENCES)
    assert_accurate(reply["vectors"], backend, compute)
    assert reply["normalised"] == (pooling is None)
    assert reply["max_positions"] == (510 if family == "xlm-roberta" else 512)


@pytest.mark.parametrize("backend", BACKENDS)
@pytest.mark.parametrize("family", ["bert", "xlm-roberta", "qwen3"])
def test_classifiers(family, backend, tmp_path):
    auto_class, labels = transformers.AutoModelForSequenceClassification, list("abcdefghijkl")
    save_random(family, tmp_path, auto_class, id2label=dict(enumerate(labels)))
    types = [[int(family == "bert" and 2 * i >= length) for i in range(length)] for length in LENGTHS]

    def compute(dtype):
        model = load(auto_class, tmp_path, dtype)
        pairs = zip(SEQUENCES, types, strict=True)
        return torch.cat(
            [model(torch.tensor([each]), token_type_ids=torch.tensor([kinds])).logits for each, kinds in pairs]
        )

    reply = drive(tmp_path, backend, sequences=SEQUENCES, types=sum(types, []))
    assert_accurate(reply["vectors"], backend, compute)
    assert reply["labels"] == labels


@pytest.mark.parametrize("declared", [False, True])
def test_a_language_model_reranks_by_its_lead_of_yes_over_no(declared, tmp_path):
    save_random("qwen3", tmp_path, tie_word_embeddings=True)
    (tmp_path / "tokenizer.json").write_text(json.dumps({"model": {"vocab": {"no": 0, "yes": 77}}}))
    overrides = {"architectures": ["Qwen3ForSequenceClassification"], "classifier_from_token": ["no", "yes"]}
    if declared:
        overrides = {}
        declare(tmp_path, {}, "LogitScore")
        (tmp_path / "2_LogitScore").mkdir()
        (tmp_path / "2_LogitScore/config.json").write_text('{"true_token_id": 77, "false_token_id": 0}')
        modules = json.loads((tmp_path / "modules.json").read_text())
        (tmp_path / "modules.json").write_text(json.dumps(modules[::2]))

    def compute(dtype):
        model = load(transformers.AutoModelForCausalLM, tmp_path, dtype)
        return torch.cat([model(torch.tensor([each])).logits[0, -1, [0, 77]].diff() for each in SEQUENCES])

    reply = drive(tmp_path, "reference", sequences=SEQUENCES, overrides=json.dumps(overrides))
    assert_accurate(reply["vectors"], "reference", compute)


def test_a_dense_module_follows_the_pooling(tmp_path):
    save_random("bert", tmp_path, transformers.AutoModel)
    declare(tmp_path, {"pooling_mode": "cls"})
    before = torch.tensor(drive(tmp_path, "reference", sequences=SEQUENCES[1:3])["vectors"])
    declare(tmp_path, {"pooling_mode": "cls"}, "Dense", "Normalize")
    (tmp_path / "2_Dense").mkdir()
    (tmp_path / "2_Dense/config.json").write_text(json.dumps({"in_features": 256, "out_features": 10}))
    linear = torch.nn.Linear(256, 10)
    save_file(linear.state_dict(prefix="linear."), tmp_path / "2_Dense/model.safetensors")
    reply = drive(tmp_path, "reference", sequences=SEQUENCES[1:3])
    assert_accurate(reply["vectors"], "reference", lambda _: linear(before).tanh())
    assert reply["normalised"]


def test_what_sentence_transformers_would_do_otherwise_is_refused(tmp_path):
    save_random("bert", tmp_path, transformers.AutoModel)
    for pooling, later, named in [
        ({"pooling_mode_max_tokens": True}, [], "pooling_mode_max_tokens"),
        ({"pooling_mode": "weightedmean"}, [], "weightedmean"),
        ({"pooling_mode_cls_token": True, "pooling_mode_mean_tokens": True}, [], "one way at a time"),
        ({"include_prompt": False}, [], "include_prompt"),
        ({}, ["LayerNorm"], "models.LayerNorm"),
    ]:
        declare(tmp_path, pooling, *later)
        with pytest.raises(Refused, match=named):
            drive(tmp_path, "reference", sequences=SEQUENCES)


def test_released_gpt2():
    folder = released("openai-community/gpt2")
    tokens = transformers.AutoTokenizer.from_pretrained(folder)(PASSAGE).input_ids[:64]
    ours = drive(folder, DEVICE, sequences=[tokens])["logprobs"]
    assert_accurate(
        ours, DEVICE, lambda dtype: log_probabilities(load(transformers.AutoModelForCausalLM, folder, dtype), tokens)
    )


def test_released_embedder():
    folder = released("sentence-transformers/all-MiniLM-L6-v2")
    sequences = transformers.AutoTokenizer.from_pretrained(folder)(TEXTS).input_ids

    def compute(dtype):
        model = load(transformers.AutoModel, folder, dtype)
        return torch.cat([model(torch.tensor([each])).last_hidden_state.float().mean(1) for each in sequences])

    reply = drive(folder, DEVICE, sequences=sequences)
    assert_accurate(reply["vectors"], DEVICE, compute)
    assert (reply["normalised"], reply["max_positions"]) == (True, 256)


def test_released_reranker():
    folder = released("cross-encoder/ms-marco-MiniLM-L6-v2")
    pairs = transformers.AutoTokenizer.from_pretrained(folder)(
        [TEXTS[5][:40]] * len(TEXTS), TEXTS, return_token_type_ids=True
    )

    def compute(dtype):
        model = load(transformers.AutoModelForSequenceClassification, folder, dtype)
        inputs = zip(pairs.input_ids, pairs.token_type_ids, strict=True)
        return torch.cat(
            [model(torch.tensor([each]), token_type_ids=torch.tensor([kinds])).logits for each, kinds in inputs]
        )

    reply = drive(folder, DEVICE, sequences=pairs.input_ids, types=sum(pairs.token_type_ids, []))
    assert_accurate(reply["vectors"], DEVICE, compute)
    assert reply["raw_scores"]
