"""Each kind of op and option that a split must carry, on two ranks against one."""

import json
import random

import pytest
from check_real_widths import VOCABULARY
from programs import CONFIGS, refusal, sluice
from test_ranks import DEVICE, EXPERT, FLAGS, PIPELINE, TENSOR, complete
from tiny_models import save_random

PROMPT = random.Random(0).choices(range(VOCABULARY), k=70)
OF_TOKENS = [*FLAGS, "--max-model-len=128", "--skip-tokenizer-init"]
TOLERANCE = 1e-4 if DEVICE == "cpu" else 0.05
SPLITS = {
    "kimi_linear": [TENSOR, EXPERT],  # KDA, latent attention
    "gpt_oss": [TENSOR, EXPERT],  # sinks, biases everywhere
    "nemotron_h": [TENSOR, PIPELINE],  # Mamba-2 with its grouped norm, experts without a gate
    "gemma4_text/borrowing": [TENSOR],  # shared caches, norms of branches, a soft-capped head
    "gpt2": [TENSOR],  # an MLP without a gate, merged q, k and v
}


def scores(serve, folder, split=""):
    with serve(folder, *OF_TOKENS, *split.split()) as server:
        (choice,) = complete(server, PROMPT, max_tokens=4, prompt_logprobs=0, ignore_eos=True)["choices"]
    prompt = [
        entry[str(token)]["logprob"] for token, entry in zip(PROMPT[1:], choice["prompt_logprobs"][1:], strict=True)
    ]
    return prompt + (choice["logprobs"]["token_logprobs"] if DEVICE == "cpu" else [])


def distance(ours, theirs):
    return sum(abs(a - b) for a, b in zip(ours, theirs, strict=True)) / len(ours)


@pytest.mark.parametrize("family", SPLITS)
def test_two_ranks_score_as_one(serve, family, tmp_path):
    save_random(family, tmp_path)
    alone = scores(serve, tmp_path)
    for split in SPLITS[family]:
        assert distance(scores(serve, tmp_path, split), alone) < TOLERANCE, split


def test_experts_of_three_tiles_are_shared_unequally(serve, tmp_path):
    save_random("gpt_oss", tmp_path, intermediate_size=192)
    assert distance(scores(serve, tmp_path, TENSOR), scores(serve, tmp_path)) < TOLERANCE


def test_memory_is_planned_for_the_larger_share():
    def weight_bytes(width):
        flags = ["--device=cuda", "-tp=2", "--json", f'--hf-overrides={{"intermediate_size": {width}}}']
        return json.loads(sluice("explain", CONFIGS / "gpt-oss-20b", *flags).stdout)["ranks"][0]["weight_bytes"]

    assert weight_bytes(45 * 64) == weight_bytes(46 * 64) > weight_bytes(44 * 64)


@pytest.mark.parametrize(
    ("family", "split", "cause"),
    [
        ("olmo2", TENSOR, "normalises 256 columns at once"),
        ("gemma4_text/borrowing", PIPELINE, "a cache of another stage"),
    ],
)
def test_what_cannot_be_split_is_named(family, split, cause, tmp_path):
    assert cause in refusal("explain", save_random(family, tmp_path), *split.split())
