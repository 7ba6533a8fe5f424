"""Each limit of docs/api.md and docs/structured-output.md: a request at it is served, and one just past it refused."""

import functools
import json
import resource

import pytest
from api import NO_THINKING, TINY, http_client, ok, user
from programs import sanitized

CHAT, COMPLETIONS = "/v1/chat/completions", "/v1/completions"
SMALLEST = {"prompt": [1], "messages": user("Hi"), "max_tokens": 1}


@pytest.fixture(scope="module")
def http(serve):
    """Of a server that dies rather than take more than 2 GiB."""
    with serve(*TINY, "--kv-cache-memory-bytes=64M") as server, http_client(server) as client:
        if not sanitized():  # whose shadow memory counts too
            resource.prlimit(server.process.pid, resource.RLIMIT_DATA, (2 << 30, 2 << 30))
        yield client


def nested(levels, wrap, innermost):
    return functools.reduce(lambda inner, _: wrap(inner), range(levels - 1), innermost)


def numbered(count, value=0):
    return dict.fromkeys(map(str, range(count)), value)


def schema(**keywords):
    return {"guided_json": keywords}


def rules(count):
    return "\n".join(
        ["root ::= " + " | ".join(f"r{i}" for i in range(1, count))] + [f'r{i} ::= "{i}"' for i in range(1, count)]
    )


LIMITS = {
    "nesting": (COMPLETIONS, 128, lambda n: {"unknown": nested(n - 1, lambda inner: [inner], [])}),
    "n": (COMPLETIONS, 128, lambda n: {"n": n}),
    "alternatives": (COMPLETIONS, 20, lambda n: {"logprobs": n}),
    "logit_bias": (COMPLETIONS, 1024, lambda n: {"logit_bias": numbered(n)}),
    "stops": (COMPLETIONS, 128, lambda n: {"stop": ["a"] * n}),
    "stop bytes": (COMPLETIONS, 1024, lambda n: {"stop": "a" * n}),
    "bad_words": (COMPLETIONS, 128, lambda n: {"bad_words": ["a"] * n}),
    "bad_words bytes": (COMPLETIONS, 1024, lambda n: {"bad_words": ["a" * n]}),
    "stop_token_ids": (COMPLETIONS, 128, lambda n: {"stop_token_ids": list(range(n))}),
    "prompts": (f"{COMPLETIONS}/render", 4096, lambda n: {"prompt": [[1]] * n}),
    "chat_template_kwargs": (CHAT, 256, lambda n: {"chat_template_kwargs": numbered(n)}),
    "schema depth": (COMPLETIONS, 32, lambda n: schema(**nested(n + 1, lambda s: {"items": s}, {"type": "null"}))),
    "schema parts": (COMPLETIONS, 2000, lambda n: schema(anyOf=[{"const": i} for i in range(n - 1)])),
    "properties": (COMPLETIONS, 500, lambda n: schema(properties=numbered(n, {"const": 0}), required=[*numbered(n)])),
    "counted properties": (COMPLETIONS, 24, lambda n: schema(properties=numbered(n, {"const": 0}), minProperties=1)),
    "enum": (COMPLETIONS, 5000, lambda n: schema(enum=list(range(n)))),
    "choice": (COMPLETIONS, 5000, lambda n: {"guided_choice": [*numbered(n)]}),
    "regex bytes": (COMPLETIONS, 8 << 10, lambda n: {"guided_regex": "a" * n}),
    "groups": (COMPLETIONS, 1000, lambda n: {"guided_regex": "(a)" * n}),
    "rules": (COMPLETIONS, 1000, lambda n: {"guided_grammar": rules(n)}),
}


@pytest.mark.parametrize("name", LIMITS)
def test_a_limit_is_where_the_docs_say(http, name):
    path, limit, fields = LIMITS[name]
    ok(http.post(path, json=SMALLEST | fields(limit)))
    past = http.post(path, json=SMALLEST | fields(limit + 1))
    assert past.status_code == 400, past.text[:200]
    assert str(limit) in past.json()["error"]["message"]


@pytest.mark.parametrize(
    ("fields", "words"),
    [
        ({"prompt": [[1]] * 241, "n": 17}, "4096 choices"),
        ({"prompt": [[1] * 3972] * 33, "n": 124, "prompt_logprobs": 1}, "16777216 prompt tokens"),
        ({"prompt": "q" * ((4 << 20) + 1), "truncate_prompt_tokens": 1}, "more than 4.00 MiB"),
        ({"guided_choice": ["a" * (256 << 10)]}, "256"),
        ({"unknown": [[]] * (1 << 20)}, "1048576 keys, strings, arrays and objects"),
        ({"unknown": [""] * (1 << 20)}, "1048576 keys, strings, arrays and objects"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_what_would_be_costly_at_the_limit_is_refused_past_it(http, fields, words):
    response = http.post(COMPLETIONS, json=SMALLEST | fields)
    assert response.status_code == 400
    assert words in response.json()["error"]["message"]


def test_brackets_in_a_string_are_no_parts(http):
    ok(http.post(CHAT, json=SMALLEST | NO_THINKING | {"unknown": '\\"[{' * (1 << 20)}))


def test_the_sizes_of_body_and_headers(http):
    body = json.dumps(SMALLEST)
    assert http.post(COMPLETIONS, content=body.ljust((32 << 20) + 1)).status_code == 413
    ok(http.post(COMPLETIONS, content=body, headers={"X-Padding": "a" * (63 << 10)}))
    assert http.post(COMPLETIONS, content=body, headers={"X-Padding": "a" * (64 << 10)}).status_code == 431
