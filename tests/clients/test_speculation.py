"""Each way of drafting, on trained checkpoints, against a server that decodes plainly."""

import collections
import json
import math
from concurrent.futures import ThreadPoolExecutor

import pytest
from api import http_client, metric, ok, user
from programs import DATA, DENSE, HYBRID, IN_FLOAT32, ON_CPU, refusal

MTP = {"method": "mtp", "num_speculative_tokens": 3}
NGRAM = {"method": "ngram", "num_speculative_tokens": 4, "prompt_lookup_min": 1}
FLAGS = [*ON_CPU, IN_FLOAT32, "--max-model-len=2048", "--max-num-batched-tokens=100"]
COPY = "Copy this: v1.4.0 v1.4.1 v1.4.10 v1.4.0 v1.4.1 v1.4.10"
STORY = "Once upon a time there was a little fox who lived in the forest. " * 12


@pytest.fixture(scope="module")
def plain(serve):
    flags = ["--speculative-config=none", "--no-enable-prefix-caching"]
    with serve(HYBRID, *FLAGS, *flags) as server, http_client(server) as client:
        yield client
        assert metric(client, "spec_decode_num_draft_tokens_total") == 0


@pytest.fixture(scope="module", params=[MTP, NGRAM, None], ids=["mtp", "ngram", "default"])
def config(request):
    return request.param


@pytest.fixture(scope="module")
def drafting(serve, config):
    flags = ["--speculative-config", json.dumps(config)] if config else []
    with serve(HYBRID, *FLAGS, *flags) as server, http_client(server) as client:
        yield client
        assert metric(client, "spec_decode_num_draft_tokens_total") > 0


def accepted(http):
    return metric(http, "spec_decode_num_accepted_tokens_total")


def complete(http, prompt, **fields):
    body = {"prompt": prompt, "temperature": 0, "max_tokens": 40, "logprobs": 1, "return_token_ids": True}
    return ok(http.post("/v1/completions", json=body | fields))


def chat(http, text, **fields):
    body = {"messages": user(text), "temperature": 0, "max_tokens": 60, "return_token_ids": True}
    return ok(http.post("/v1/chat/completions", json=body | fields))


def assert_same(got, want):
    assert got["usage"]["completion_tokens"] == want["usage"]["completion_tokens"]
    for ours, theirs in zip(got["choices"], want["choices"], strict=True):
        assert ours | {"logprobs": None} == theirs | {"logprobs": None}
        if theirs["logprobs"]:
            assert ours["logprobs"]["token_logprobs"] == pytest.approx(theirs["logprobs"]["token_logprobs"], abs=2e-4)


@pytest.mark.parametrize(
    "fields",
    [
        {},
        {"temperature": 1, "seed": 5, "n": 3},
        {"temperature": 0.8, "seed": 6, "top_k": 5, "top_p": 0.9, "min_p": 0.05},
        {"repetition_penalty": 1.3, "frequency_penalty": 0.4, "presence_penalty": 0.5},
        {"max_tokens": 2},
        {"max_tokens": 7},
    ],
    ids=str,
)
def test_a_reply_is_that_of_plain_decoding(drafting, plain, fields):
    for prompt in ("Once upon a time", "Monday, Tuesday, Wednesday, Thursday, Friday, Saturday, Sunday, Monday,"):
        assert_same(complete(drafting, prompt, **fields), complete(plain, prompt, **fields))


def test_a_stop_anywhere_in_a_step_ends_text_ids_scores_and_usage(drafting, plain):
    prompt = "Monday, Tuesday, Wednesday, Thursday, Friday, Saturday, Sunday, Monday,"
    whole = complete(plain, prompt, max_tokens=8)["choices"][0]
    for token, text in zip(whole["token_ids"], whole["logprobs"]["tokens"], strict=True):
        for stop in ({"stop": [text]}, {"stop_token_ids": [token]}, {"stop_token_ids": [token], "min_tokens": 5}):
            assert_same(complete(drafting, prompt, **stop), complete(plain, prompt, **stop))


def test_rejected_drafts_and_reused_slots_leave_no_trace(drafting, plain):
    for text in (COPY, "What is 17 + 8?", COPY, "What is the capital of Japan?"):
        assert_same(chat(drafting, text), chat(plain, text))


def test_a_seed_beside_strangers_keeps_its_tokens(drafting, plain):
    seeded = {"temperature": 1, "seed": 5}
    with ThreadPoolExecutor(4) as pool:
        replies = list(
            pool.map(lambda f: complete(drafting, "Once upon a time", **f), [{"temperature": 1}, seeded] * 2)
        )
    assert_same(replies[1], complete(plain, "Once upon a time", **seeded))


def test_a_cache_hit_changes_neither_the_answer_nor_the_drafts(drafting, plain, config):
    story = ok(plain.post("/tokenize", json={"prompt": STORY}))["tokens"]
    gains = []
    for prompt in (story, story[:-25] + story[:9], story):
        before = accepted(drafting)
        reply = complete(drafting, prompt)
        assert_same(reply, complete(plain, prompt))
        gains.append(accepted(drafting) - before)
    assert reply["usage"]["prompt_tokens_details"]["cached_tokens"] >= len(story) - 64
    if config:
        assert gains[2] == gains[0] > 0


@pytest.mark.parametrize("config", [MTP], ids=["mtp"], indirect=True)
def test_sampled_tokens_keep_their_distribution(drafting, plain):
    """Pearson's test of two samples at each position, with seeds that the servers do not share."""

    def sample(http, first_seed):
        fields = {"temperature": 1.2, "top_k": 0, "top_p": 1, "max_tokens": 10, "ignore_eos": True, "n": 12}
        replies = [complete(http, "Once upon a time", seed=first_seed + 12 * i, **fields) for i in range(20)]
        rows = [choice["token_ids"] for reply in replies for choice in reply["choices"]]
        return [collections.Counter(column) for column in zip(*rows, strict=True)]

    before, compared = accepted(drafting), 0
    for ours, theirs in zip(sample(drafting, 0), sample(plain, 10_000), strict=True):
        cells = [(ours[token], theirs[token]) for token, count in (ours + theirs).items() if count >= 10]
        freedom = len(cells)
        cells.append((ours.total() - sum(a for a, _ in cells), theirs.total() - sum(b for _, b in cells)))
        assert sum((a - b) ** 2 / max(a + b, 1) for a, b in cells) < freedom + 5 * math.sqrt(2 * freedom) + 5
        compared += freedom
    assert compared >= 20
    assert accepted(drafting) - before >= 300


def test_a_drafter_that_is_not_there_is_refused():
    assert "no MTP head" in refusal("serve", DENSE, *ON_CPU, "--port=0", "--speculative-config", json.dumps(MTP))


def test_a_block_drafter_changes_no_reply_and_bounds_the_drafts(serve, tmp_path):
    described = json.loads((DATA / "expected/drafts.json").read_text())["dflash"]["config"]
    (tmp_path / "config.json").write_text(json.dumps(described))
    made_up = [DENSE, *FLAGS, "--load-format=dummy", "--speculative-config"]

    def block(drafts):
        return json.dumps({"method": "dflash", "model": str(tmp_path), "num_speculative_tokens": drafts})

    replies = []
    for config in ("none", block(3)):
        with serve(*made_up, config) as server, http_client(server) as http:
            replies.append(complete(http, STORY, temperature=1, seed=1, ignore_eos=True))
            assert (metric(http, "spec_decode_num_draft_tokens_total") > 0) == (config != "none")
    assert_same(*replies)
    assert "fills the drafter's block" in refusal("serve", "--port=0", *made_up, block(described["block_size"]))
