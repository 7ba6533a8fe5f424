"""/v1/completions through the official client."""

import itertools
import json

import openai
import pytest
from api import CONTEXT, MODEL, PLAIN_COMPLETIONS, REFERENCE, http_client, ok, openai_client, token_counts
from programs import DATA, DENSE, HYBRID, ON_CPU

pytestmark = PLAIN_COMPLETIONS

DAYS = REFERENCE["days"]
COUNTING = REFERENCE["counting"]
LOGPROB_TOLERANCE = 0.1


def complete(client, prompt, extra=None, **fields):
    return client.completions.create(**{"model": MODEL, "prompt": prompt, "temperature": 0, **fields}, extra_body=extra)


def token_ids(client, extra=None, **fields):
    reply = complete(client, "Once upon a time", {"return_token_ids": True, **(extra or {})}, **fields)
    return [choice.token_ids for choice in reply.choices]


def test_greedy_text_tokens_and_usage_are_transformers(client):
    reply = complete(client, DAYS["prompt"], {"return_token_ids": True}, max_tokens=64)
    (choice,) = reply.choices
    assert (choice.text, choice.finish_reason) == (DAYS["output_text"], "length")
    assert (choice.prompt_token_ids, choice.token_ids) == (DAYS["prompt_ids"], DAYS["output_ids"])
    assert (reply.usage.prompt_tokens, reply.usage.completion_tokens) == (len(DAYS["prompt_ids"]), 64)
    assert (reply.object, reply.model, reply.id[:5]) == ("text_completion", MODEL, "cmpl-")
    assert complete(client, DAYS["prompt"]).usage.completion_tokens == 16


@pytest.mark.parametrize("form", ["prompt", "prompt_ids"])
def test_choices_go_by_prompt_and_then_by_n(client, form):
    reply = complete(client, [DAYS[form], COUNTING[form]], {"return_token_ids": True}, n=2, max_tokens=4)
    assert [choice.index for choice in reply.choices] == [0, 1, 2, 3]
    assert [c.token_ids for c in reply.choices] == [case["output_ids"][:4] for case in (DAYS, DAYS, COUNTING, COUNTING)]
    assert reply.usage.prompt_tokens == len(DAYS["prompt_ids"]) + len(COUNTING["prompt_ids"])
    assert reply.usage.completion_tokens == 16


@pytest.mark.parametrize("echo", [False, True])
def test_a_stream_adds_up_to_the_whole_reply(client, echo):
    prompts = [DAYS["prompt"], COUNTING["prompt"]]
    fields = {"n": 2, "echo": echo, "logprobs": 2, "stop": "day, Sun", "max_tokens": 12}
    whole = complete(client, prompts, **fields)
    *chunks, last = complete(client, prompts, **fields, stream=True, stream_options={"include_usage": True})
    assert (last.choices, token_counts(last.usage)) == ([], token_counts(whole.usage))
    for choice in whole.choices:
        parts = [part for chunk in chunks for part in chunk.choices if part.index == choice.index]
        assert "".join(part.text for part in parts) == choice.text
        assert [part.finish_reason for part in parts] == [None] * (len(parts) - 1) + [choice.finish_reason]
        for key in ("tokens", "text_offset"):
            assert [item for part in parts for item in getattr(part.logprobs, key)] == getattr(choice.logprobs, key)


def test_stop_strings_and_tokens(client):
    def stopped(extra=None, **fields):
        (choice,) = complete(client, DAYS["prompt"], extra, **fields).choices
        assert choice.finish_reason == "stop"
        return choice.text, choice.stop_reason

    assert stopped(stop=["Sunday", "y, Sat"]) == (" Thursday, Frida", "y, Sat")
    assert stopped({"include_stop_str_in_output": True}, stop="Fri") == (" Thursday, Fri", "Fri")
    assert stopped({"min_tokens": 2}, stop=",") == (" Thursday, Friday", ",")
    comma = DAYS["output_ids"][1]
    assert stopped({"stop_token_ids": [comma]}) == (" Thursday", comma)


def test_the_end_token_stops_unless_ignored_or_too_early(client):
    case = REFERENCE["capital"]
    natural = len(case["output_ids"])

    def length(**extra):
        return complete(client, case["prompt_ids"], extra, max_tokens=natural + 3).usage.completion_tokens

    assert (length(), length(ignore_eos=True), length(min_tokens=natural + 3)) == (natural, natural + 3, natural + 3)


def test_scoring_as_lm_eval_does_it(client):
    start = len(DAYS["prompt_ids"])
    tokens = DAYS["prompt_ids"] + DAYS["output_ids"][:20]
    (choice,) = complete(client, [tokens], echo=True, logprobs=1, max_tokens=1, seed=1234).choices
    scores = choice.logprobs
    assert (scores.token_logprobs[0], scores.top_logprobs[0]) == (None, None)
    expected = [top[0][1] for top in DAYS["top_logprobs"][:20]]
    assert scores.token_logprobs[start:-1] == pytest.approx(expected, abs=LOGPROB_TOLERANCE)
    assert scores.token_logprobs[start:] == [max(top.values()) for top in scores.top_logprobs[start:]]
    assert "".join(scores.tokens) == choice.text
    assert scores.text_offset == [0, *itertools.accumulate(map(len, scores.tokens[:-1]))]

    (alone,) = complete(client, tokens, echo=True, logprobs=0, max_tokens=0).choices
    assert alone.logprobs.tokens == scores.tokens[:-1]
    assert all(len(top) == 1 for top in alone.logprobs.top_logprobs[1:])


def test_prompt_logprobs_give_ranks(client):
    best, second = ([token for token, _ in DAYS["top_logprobs"][0]])[:2]
    (choice,) = complete(client, [*DAYS["prompt_ids"], second], {"prompt_logprobs": 1}, max_tokens=1).choices
    assert choice.prompt_logprobs[0] is None
    assert {int(token): entry["rank"] for token, entry in choice.prompt_logprobs[-1].items()} == {best: 1, second: 2}


def test_a_long_scored_prompt_with_the_most_alternatives(client):
    (choice,) = complete(client, DAYS["output_ids"] * 4, echo=True, logprobs=20, max_tokens=1).choices
    assert len(choice.logprobs.top_logprobs) == 257


def test_seeds_repeat_and_choices_differ(client):
    first = token_ids(client, temperature=1.5, seed=-5, n=3)
    assert first == token_ids(client, temperature=1.5, seed=-5, n=3)
    assert len(set(map(tuple, first))) == 3
    assert token_ids(client, temperature=1.5, max_tokens=32) != token_ids(client, temperature=1.5, max_tokens=32)


@pytest.mark.parametrize("narrow", [{"top_k": 1}, {"top_p": 1e-6}, {"min_p": 1}, {"temperature": 1e-30}])
def test_each_filter_can_make_sampling_greedy(client, narrow):
    assert token_ids(client, narrow, temperature=2) == token_ids(client)


def test_biases_and_penalties_reach_the_sampler(client):
    def repeats(**extra):
        return token_ids(client, extra, logit_bias={"100": 30}, max_tokens=32)[0].count(100)

    assert token_ids(client, logit_bias={"100": 100}, max_tokens=3) == [[100] * 3]
    assert repeats(frequency_penalty=2) < repeats()
    assert repeats(repetition_penalty=50) < repeats()
    assert token_ids(client, presence_penalty=2, max_tokens=64) != token_ids(client, presence_penalty=-2, max_tokens=64)


def test_the_context_cuts_the_reply_and_refuses_the_prompt(serve):
    with serve(DENSE, *ON_CPU, "--max-model-len", 64) as server:
        client = openai_client(server)
        reply = complete(client, [5] * 60, {"ignore_eos": True}, model="", max_tokens=10**12)
        assert (reply.usage.completion_tokens, reply.choices[0].finish_reason) == (4, "length")
        with pytest.raises(openai.BadRequestError, match="maximum context length is 64 tokens.* 7 output .* 99 input"):
            complete(client, [5] * 99, model="", max_tokens=7)


def test_truncation_keeps_either_end(client):
    def kept(**extra):
        extra |= {"truncate_prompt_tokens": 2, "return_token_ids": True}
        return complete(client, list(range(1, 2000)) * 3, extra, max_tokens=1).choices[0].prompt_token_ids

    assert (kept(), kept(truncation_side="right")) == ([1998, 1999], [1, 2])


def test_a_decode_is_the_same_before_and_after_a_far_larger_prefill(serve):
    """The plan of a small step is kept, so the memory that it names must not move when a large step comes."""
    with serve(HYBRID, *ON_CPU, "--max-model-len", CONTEXT, "--no-enable-prefix-caching") as server:
        client = openai_client(server)
        assert complete(client, DAYS["prompt"], model="", max_tokens=64).choices[0].text == DAYS["output_text"]
        complete(client, [5] * 3000, model="", max_tokens=1)
        assert complete(client, DAYS["prompt"], model="", max_tokens=64).choices[0].text == DAYS["output_text"]


def test_tokenize_and_detokenize(http):
    reply = ok(http.post("/tokenize", json={"prompt": DAYS["prompt"], "return_token_strs": True}))
    assert (reply["tokens"], reply["count"]) == (DAYS["prompt_ids"], len(DAYS["prompt_ids"]))
    assert (reply["max_model_len"], "".join(reply["token_strs"])) == (CONTEXT, DAYS["prompt"])
    assert ok(http.post("/detokenize", json={"tokens": DAYS["prompt_ids"]})) == {"prompt": DAYS["prompt"]}


def test_a_folder_with_only_a_config_serves_token_ids(serve, tmp_path):
    (tmp_path / "config.json").write_bytes((DENSE / "config.json").read_bytes())
    with serve(tmp_path, *ON_CPU, "--load-format", "dummy", "--skip-tokenizer-init") as server:
        extra = {"return_token_ids": True, "ignore_eos": True}
        chunks = complete(openai_client(server), [1, 2], extra, model="", logprobs=1, max_tokens=3, stream=True)
        choices = [chunk.choices[0] for chunk in chunks]
        assert ({choice.text for choice in choices}, sum(len(choice.token_ids) for choice in choices)) == ({""}, 3)
        assert [c.logprobs.tokens for c in choices] == [[f"token_id:{token}" for token in c.token_ids] for c in choices]

        for body, field in (({"prompt": "Hi"}, "prompt"), ({"prompt": [1], "stop": "."}, "stop")):
            error = http_client(server).post("/v1/completions", json=body).json()["error"]
            assert (error["code"], error["param"]) == (400, field)
            assert "--skip-tokenizer-init" in error["message"]


def test_a_repetition_ends_the_reply(http):
    def complete(**limit):
        body = {"prompt": "Monday,", "temperature": 0, "max_tokens": 99, "return_token_ids": True}
        return ok(http.post("/v1/completions", json=body | {"repetition_detection": limit}))["choices"][0]

    tokens = complete(max_pattern_size=0)["token_ids"]
    twice = min(
        end
        for end in range(99)
        for size in range(1, 31)
        if tokens[max(end - 2 * size, 0) : end] == tokens[end - size : end] * 2 != []
    )
    choice = complete(max_pattern_size=30, min_count=2)
    assert (choice["token_ids"], choice["finish_reason"]) == (tokens[:twice], "repetition")
    assert complete(max_pattern_size=3, min_count=2)["finish_reason"] == "length"


@pytest.mark.parametrize("model", [DENSE, HYBRID], ids=lambda model: model.name)
def test_yarn_scores_a_passage_as_transformers_does(serve, model):
    expected = json.loads((DATA / f"expected/{model.name}-yarn.json").read_text())
    with serve(model, *ON_CPU, "--hf-overrides", json.dumps(expected["overrides"])) as server:
        body = {"prompt": expected["tokens"], "echo": True, "logprobs": 0, "max_tokens": 0}
        scores = ok(http_client(server).post("/v1/completions", json=body))["choices"][0]["logprobs"]["token_logprobs"]
    distances = [abs(ours - theirs) for ours, theirs in zip(scores[1:], expected["logprobs"], strict=True)]
    assert sum(distances) / len(distances) <= 2 * expected["bfloat16_distance"]
