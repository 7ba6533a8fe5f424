"""The prefix cache, on a hybrid and on an attention-only model, against a server that has it turned off."""

import itertools
import random

import pytest
from api import http_client, metric, ok, user
from programs import DENSE, HYBRID, IN_FLOAT32, ON_CPU

STORY = "Once upon a time there was a little fox who lived in the forest. " * 12
GREEDY = {"temperature": 0, "max_tokens": 8}
SEEDS = itertools.count()


@pytest.fixture(scope="module", params=[HYBRID, DENSE], ids=["hybrid", "attention"])
def model(request):
    return request.param


@pytest.fixture(scope="module")
def servers(serve, model):
    flags = [model, *ON_CPU, IN_FLOAT32, "--max-model-len=4096", "--max-num-batched-tokens=200"]
    with (
        serve(*flags) as cached,
        serve(*flags, "--no-enable-prefix-caching", "--speculative-config=none") as plain,
        http_client(cached) as to_cached,
        http_client(plain) as to_plain,
    ):
        yield to_cached, to_plain


@pytest.fixture
def http(servers):
    assert ok(servers[0].post("/reset_prefix_cache")) == {"success": True}
    return servers[0]


def fresh(count):
    """Tokens that begin as no others do."""
    seed = next(SEEDS)
    return [seed, *random.Random(seed).choices(range(256), k=count - 1)]


def cached_tokens(reply):
    return reply["usage"]["prompt_tokens_details"]["cached_tokens"]


def complete(http, prompt, **fields):
    return ok(http.post("/v1/completions", json=GREEDY | {"prompt": prompt} | fields))


def chat(http, messages, **fields):
    return ok(http.post("/v1/chat/completions", json=GREEDY | {"messages": messages} | fields))


def tokens_of(http, messages, **fields):
    return ok(http.post("/tokenize", json={"messages": messages} | fields))["tokens"]


@pytest.mark.parametrize("shared", [100, 128, 333, 1400])
def test_from_the_third_request_a_shared_head_is_cached(http, shared):
    head = fresh(shared)
    counts = [cached_tokens(complete(http, head + fresh(300), max_tokens=1)) for _ in range(4)]
    assert (counts[0], counts[2:]) == (0, [shared, shared])


def test_a_change_near_the_end_computes_a_short_tail(http):
    head = fresh(1390)
    counts = [cached_tokens(complete(http, head + fresh(10), max_tokens=1)) for _ in range(2)]
    assert 1400 - 32 <= counts[1] <= 1390


@pytest.mark.parametrize("thinking", [True, False])
def test_a_chat_turn_resumes_where_the_last_prompt_and_this_one_part(http, thinking):
    settings = {"chat_template_kwargs": {"enable_thinking": thinking}}
    messages, last = user(STORY), []
    for turn in range(3):
        prompt = tokens_of(http, messages, **settings)
        unchanged = sum(
            1 for _ in itertools.takewhile(lambda pair: pair[0] == pair[1], zip(last, prompt, strict=False))
        )
        assert cached_tokens(chat(http, messages, **settings)) == unchanged >= len(last) - 8
        messages, last = [*messages, {"role": "assistant", "content": "Yes."}, *user(f"And {turn}?")], prompt


def test_a_hit_changes_no_answer(http, servers):
    story = ok(http.post("/tokenize", json={"prompt": STORY * 2}))["tokens"]
    hits = []
    for prompt in (story, story[:-70], story, story[:-70] + story[:9], story, story + story[:5]):
        got, want = (complete(server, prompt, logprobs=1) for server in servers)
        assert got["choices"][0]["text"] == want["choices"][0]["text"]
        scores = [reply["choices"][0]["logprobs"]["token_logprobs"] for reply in (got, want)]
        assert scores[0] == pytest.approx(scores[1], abs=2e-4)
        assert cached_tokens(want) == 0
        hits.append(cached_tokens(got))
    assert hits[-1] >= len(story) - 64
    assert all(hits[2:])


def test_a_cached_prompt_is_still_scored_whole(http):
    prompt = fresh(150)
    first, second = (complete(http, prompt, echo=True, logprobs=0) for _ in range(2))
    assert second["choices"] == first["choices"]
    assert cached_tokens(second) == 0


def test_choices_share_one_prefill(http):
    def computed():
        return metric(http, "prefix_cache_queries_total") - metric(http, "prefix_cache_hits_total")

    before = computed()
    assert cached_tokens(complete(http, fresh(150), n=6, temperature=1)) == 0
    assert computed() - before == 149 + 6


def test_a_salt_or_a_reset_hides_what_was_cached(http):
    def count(**fields):
        return cached_tokens(chat(http, user(STORY), **fields))

    assert [count(cache_salt="a"), count(cache_salt="b"), count()] == [0, 0, 0]
    count(cache_salt="a")
    assert count(cache_salt="a") > 100
    assert metric(http, "prefix_cache_pages") > 0
    assert http.get("/reset_prefix_cache").status_code == 405
    ok(http.post("/reset_prefix_cache"))
    assert count(cache_salt="a") == 0
    for salt in ("x" * 1025, 7):
        refusal = http.post("/v1/completions", json={"prompt": "a", "cache_salt": salt})
        assert (refusal.status_code, refusal.json()["error"]["param"]) == (400, "cache_salt")


def test_every_api_reports_the_same_hit(http):
    *_, reply = (chat(http, user(STORY)) for _ in range(3))
    prompt, hit = reply["usage"]["prompt_tokens"], cached_tokens(reply)
    assert prompt - 8 <= hit < prompt

    usage = ok(http.post("/v1/responses", json={"input": STORY, "max_output_tokens": 1}))["usage"]
    assert (usage["input_tokens"], usage["input_tokens_details"]["cached_tokens"]) == (prompt, hit)
    usage = ok(http.post("/v1/messages", json={"messages": user(STORY), "max_tokens": 1}))["usage"]
    assert (usage["input_tokens"], usage["cache_read_input_tokens"]) == (prompt - hit, hit)
