"""A client's mistake, or a wish that cannot be met, is a 4xx that names the field."""

import random
import re

import pytest
from api import CONTEXT, TINY, TOOLS, http_client, ok, user

CHAT = "/v1/chat/completions"
COMPLETIONS = "/v1/completions"
CALL = {"id": "1", "type": "function", "function": {"name": "ping", "arguments": "{}"}}
HISTORY = [*user("Hi"), {"role": "assistant", "tool_calls": [CALL]}, {"role": "tool", "content": "up"}]
VALID = {
    CHAT: {"messages": HISTORY, "tools": [TOOLS["ping"]], "max_tokens": 1, "stop": ["a"], "logit_bias": {"5": 1}},
    COMPLETIONS: {"prompt": [[1, 2], "Hi"], "max_tokens": 1, "logprobs": 1, "echo": True, "n": 1, "temperature": 1},
    "/v1/messages": {
        "system": [{"type": "text", "text": "S"}],
        "messages": user(
            [{"type": "tool_result", "tool_use_id": "1", "content": "up"}, {"type": "text", "text": "Hi"}]
        ),
        "max_tokens": 1,
    },
    "/v1/responses": {
        "input": [*user("Hi"), {"type": "custom_tool_call", "call_id": "1", "name": "patch", "input": "+"}],
        "tools": [{"type": "namespace", "name": "files", "tools": [{"type": "custom", "name": "patch"}]}],
        "max_output_tokens": 1,
    },
    "/tokenize": {"prompt": "Hi"},
    "/detokenize": {"tokens": [1]},
}

SAMPLING = [
    {"temperature": -1},
    {"temperature": "hot"},
    {"top_p": 0},
    {"top_k": -2},
    {"top_k": 1.5},
    {"min_p": 2},
    {"presence_penalty": 3},
    {"repetition_penalty": 0},
    {"n": 0},
    {"n": 100_000_000},
    {"max_tokens": -1},
    {"min_tokens": 2},
    {"seed": 2**64},
    {"stream": "yes"},
    {"stop": ""},
    {"stop": 5},
    {"stop": ["a"] * 129},
    {"stop_token_ids": ["a"]},
    {"logit_bias": {"word": 1}},
    {"logit_bias": {"999999": 1}},
    {"prompt_logprobs": 21},
    {"request_id": "a\r\nb"},
    {"best_of": 2},
    {"use_beam_search": True},
    {"bad_words": [" "]},
    {"bad_words": ["a"], "guided_regex": "b"},
    {"allowed_token_ids": []},
    {"allowed_token_ids": [999999]},
    {"guided_choice": []},
    {"guided_regex": "a", "guided_json": {}},
    {"min_tokens": 1, "guided_regex": "a"},
    {"structured_outputs": {"disable_any_whitespace": True}},
    {"thinking_token_budget": -2},
    {"logprob_token_ids": [1]},
]
MISTAKES = [
    *((path, fields, next(iter(fields))) for path in (CHAT, COMPLETIONS) for fields in SAMPLING),
    (COMPLETIONS, {"prompt": None}, "prompt"),
    (COMPLETIONS, {"prompt": ""}, "prompt"),
    (COMPLETIONS, {"prompt": []}, "prompt"),
    (COMPLETIONS, {"prompt": [999999]}, "prompt"),
    (COMPLETIONS, {"prompt": [[1], [-1]]}, "prompt[1]"),
    (COMPLETIONS, {"prompt": [[1]] * 100, "n": 100}, "n"),
    (COMPLETIONS, {"prompt": [[1] * 4000] * 2, "n": 128, "logprobs": 20}, "n"),
    (COMPLETIONS, {"logprobs": 5_000_000}, "logprobs"),
    (COMPLETIONS, {"suffix": "end"}, "suffix"),
    (COMPLETIONS, {"max_tokens": 0, "echo": False}, "max_tokens"),
    (CHAT, {"messages": []}, "messages"),
    (CHAT, {"messages": [{"role": "system", "content": "The template wants a user."}]}, "messages"),
    (CHAT, {"messages": [{"role": "robot"}]}, "messages[0].role"),
    (CHAT, {"messages": user([{"type": "input_audio", "input_audio": {}}])}, "messages[0].content[0].type"),
    (
        CHAT,
        {"messages": [{"role": "assistant", "tool_calls": [{"function": {"name": "ping", "arguments": "{"}}]}]},
        "messages[0].tool_calls[0].function.arguments",
    ),
    (CHAT, {"logprobs": True, "top_logprobs": 5_000_000}, "top_logprobs"),
    (CHAT, {"top_logprobs": 2}, "top_logprobs"),
    (CHAT, {"tool_choice": "required", "tools": []}, "tool_choice"),
    (CHAT, {"tool_choice": {"type": "function", "function": {"name": "pong"}}}, "tool_choice"),
    (CHAT, {"response_format": {"type": "xml"}}, "response_format.type"),
    (CHAT, {"repetition_detection": {"max_pattern_size": 2}}, "repetition_detection.min_count"),
    (CHAT, {"chat_template": "{{ 1 }}"}, "chat_template"),
    (CHAT, {"chat_template_kwargs": {"chat_template": "{{ 1 }}"}}, "chat_template_kwargs"),
    (CHAT, {"continue_final_message": True, "add_generation_prompt": True}, "continue_final_message"),
    ("/v1/responses", {"previous_response_id": "resp_1"}, "previous_response_id"),
    ("/v1/responses", {"text": {"format": {"type": "json_schema"}}}, "text.format.schema"),
    ("/v1/responses", {"tool_choice": {"type": "web_search"}}, "tool_choice.type"),
    ("/v1/responses", {"tools": [{"type": "file_search"}]}, "tools[0].type"),
    ("/detokenize", {"tokens": [999999]}, "tokens"),
]


@pytest.mark.parametrize(("path", "fields", "param"), MISTAKES, ids=lambda value: str(value)[:40])
def test_a_mistake_is_a_400_that_names_the_field(http, path, fields, param):
    response = http.post(path, json=VALID[path] | fields)
    assert response.status_code == 400, response.text
    error = response.json()["error"]
    assert (error["param"], error["code"], error["type"]) == (param, 400, "BadRequestError")
    assert param in error["message"]


@pytest.mark.parametrize("body", [b"", b"{", b"[]", b"null", b'{"prompt": "\xff"}', b"[" * 100_000], ids=len)
def test_a_body_that_is_no_json_object(http, body):
    response = http.post(COMPLETIONS, content=body)
    assert response.status_code == 400
    assert "the body" in response.json()["error"]["message"]


def test_other_statuses(http):
    assert http.post(COMPLETIONS, content=b" " * (33 << 20)).json()["error"]["code"] == 413
    assert http.post(COMPLETIONS, json={"model": "other", "prompt": "Hi"}).json()["error"]["type"] == "NotFoundError"
    assert http.get("/v1/nothing").status_code == 404
    assert (http.get(CHAT).status_code, http.get(CHAT).headers["allow"]) == (405, "POST")


def test_harmless_spellings_are_accepted(http):
    defaults = {"stop": [], "bad_words": [], "best_of": 1, "response_format": {"type": "text"}, "suffix": None}
    ok(http.post(COMPLETIONS, json=VALID[COMPLETIONS] | defaults | {"model": "alias", "top_k": -1, "max_tokens": 1.0}))
    ok(http.post(COMPLETIONS, content=b'\xef\xbb\xbf{"prompt": "Hi", "max_tokens": 1}'))


def mutated(value, dice):
    """`value` with one of its parts replaced."""
    if not value or not isinstance(value, dict | list) or dice.random() < 0.2:
        return dice.choice([None, True, -1, 1, 1e300, "", "text", [], [None], [[]], {}, {"type": None}])
    copy = value.copy()
    key = dice.choice(list(copy) if isinstance(copy, dict) else range(len(copy)))
    copy[key] = mutated(copy[key], dice)
    return copy


@pytest.mark.parametrize("path", VALID)
def test_no_shape_of_body_is_a_server_error(http, path):
    ok(http.post(path, json=VALID[path]))
    dice = random.Random(path)
    for _ in range(60):
        body = mutated(VALID[path], dice)
        if isinstance(body, dict):
            body |= {"max_tokens": 1, "max_output_tokens": 1}
        assert http.post(path, json=body).status_code in (200, 400), body


def test_no_shape_of_schema_is_a_server_error(http):
    branch = {"properties": {"kind": {"const": 1}, "name": {"type": "string", "pattern": "a", "minLength": 0}}}
    schema = {
        "type": "object",
        "properties": {"a": {"oneOf": [{"$ref": "#/$defs/b"}]}, "b": {"type": ["array"], "items": {"enum": [1]}}},
        "required": ["a"],
        "$defs": {"b": branch},
    }
    dice = random.Random(1)
    for _ in range(150):
        broken = mutated(schema, dice)
        for fields in (
            {"guided_json": broken},
            {"tools": [{"function": {"name": "f", "parameters": broken, "strict": True}}]},
        ):
            assert http.post(CHAT, json=VALID[CHAT] | fields).status_code in (200, 400), fields


def test_a_prompt_far_too_long_is_refused_without_counting_it(http):
    for path, body in ((COMPLETIONS, {"prompt": "a b " * 5_000_000}), (CHAT, {"messages": user("a b " * 1_000_000)})):
        message = http.post(path, json=body).json()["error"]["message"]
        assert message.startswith(f"This model's maximum context length is {CONTEXT} tokens")
        assert CONTEXT < int(re.search(r"at least (\d+) input tokens", message)[1]) < 10 * CONTEXT
    ok(http.post(COMPLETIONS, json={"prompt": "a b " * 50_000, "truncate_prompt_tokens": 5, "max_tokens": 1}))


def test_a_template_that_runs_away_is_stopped(serve):
    loops = "{% for a in range(2000) %}" * 3 + "{% endfor %}" * 3
    with serve(*TINY, "--chat-template", "{% if spin %}" + loops + "{% endif %}Hi") as server:
        http = http_client(server)
        body = {"messages": user("Hi"), "max_tokens": 1}
        assert http.post(CHAT, json=body | {"chat_template_kwargs": {"spin": True}}).status_code == 400
        ok(http.post(CHAT, json=body))


def test_a_body_has_a_limited_number_of_fields(http):
    def post(fields):
        return http.post("/tokenize", json={"prompt": "Hi"} | {f"unknown{i}": 0 for i in range(fields - 1)})

    ok(post(1024))
    assert "more than 1024 fields" in post(1025).json()["error"]["message"]


def test_text_that_the_tokenizer_gives_up_on_is_the_clients_mistake(http):
    text = "a" + " " * 20_000_000 + "x"
    for path, body in ((COMPLETIONS, {"prompt": text}), (CHAT, {"messages": user(text)})):
        error = http.post(path, json=body | {"truncate_prompt_tokens": 1}).json()["error"]
        assert (error["code"], [error["param"]]) == (400, list(body))
        assert "cannot split" in error["message"]
