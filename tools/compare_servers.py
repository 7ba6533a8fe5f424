"""Sends the same requests to two servers, and prints how their replies differ, field by field.

Usage: python tools/compare_servers.py URL_OF_SLUICE URL_OF_VLLM [API_KEY]

Both serve the same tiny checkpoint under one name. vLLM needs --enable-auto-tool-choice, --tool-call-parser qwen3_coder
and --reasoning-parser qwen3. Each kind of difference is printed once, with its count and an example.
"""

import copy
import itertools
import json
import math
import re
import sys
from collections import defaultdict
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import httpx

Json = dict[str, Any]

REFERENCE = Path(__file__).resolve().parent.parent / "tests/data/checkpoints/qwen3_5-moe-nvfp4/reference.json"
CASES = {case["name"]: case for case in json.loads(REFERENCE.read_text())["cases"]}
CHATS = ["capital", "sum_thinking", "emoji", "json", "tool_add_thinking", "tool_parallel", "tool_save", "tool_answer"]
SCHEMA = {"type": "object", "properties": {"name": {"type": "string"}, "age": {"type": "integer"}}, "required": ["age"]}
STREAM: Json = {"stream": True, "stream_options": {"include_usage": True}}

# Different in every reply, or in wording alone.
VOLATILE = re.compile(r"\.(id|call_id|created|created_at|signature|error\.message|cached_tokens|cache_\w+_tokens)$")

SHARED: list[Json] = [
    {"max_tokens": 3},
    {"n": 2, "temperature": 1, "top_k": 1},
    {"stop": ["a", ","]},
    {"stop": "e", "include_stop_str_in_output": True},
    {"stop_token_ids": [11, 13]},
    {"return_token_ids": True},
    {"ignore_eos": True, "max_tokens": 12, "skip_special_tokens": False},
    {"logit_bias": {"40": 100}, "max_tokens": 2},
]
MISTAKES: list[Json] = [
    {"temperature": -1},
    {"top_p": 0},
    {"top_k": -1},
    {"top_k": -2},
    {"n": 0},
    {"n": 2},
    {"max_tokens": 0},
    {"max_tokens": 100_000, "stop": "a"},
    {"min_tokens": 99, "max_tokens": 5},
    {"model": "other"},
    {"stop": ""},
    {"seed": "x"},
    {"stream_options": {"include_usage": True}},
    {"presence_penalty": 3},
    {"logit_bias": {"999999": 1}},
    {"prompt_logprobs": 1},
    {"truncate_prompt_tokens": 3, "max_tokens": 1},
    {"bad_words": ["Tokyo", "Friday"]},
    {"allowed_token_ids": [40], "max_tokens": 2},
    {"repetition_detection": {"max_pattern_size": 2, "min_count": 3}, "logit_bias": {"40": 100}},
    {"structured_outputs": {"choice": ["Tokyo", "Kyoto"]}},
    {"structured_outputs": {"regex": "([a-"}},
    {"structured_outputs": {"grammar": 'root ::= "a" | "bb"'}},
    {"guided_choice": ["Tokyo"]},
    {"unknown": 1},
]


def chat(name: str) -> Json:
    body = {key: CASES[name][key] for key in ("messages", "tools", "chat_template_kwargs") if CASES[name].get(key)}
    body = copy.deepcopy(body)
    for message in body["messages"]:
        for call in message.get("tool_calls", []):
            call["id"] = "1"
            call["function"]["arguments"] = json.dumps(call["function"]["arguments"])
        if message["role"] == "tool":
            message["tool_call_id"] = "1"
    return body


def requests() -> Iterator[tuple[str, Json]]:
    chat_only: list[Json] = [{}, {"logprobs": True, "top_logprobs": 1}, {"include_reasoning": False}]
    for name, fields, stream in itertools.product(CHATS, chat_only + SHARED, ({}, STREAM)):
        yield "/v1/chat/completions", chat(name) | fields | stream
    named = {"type": "function", "function": {"name": "weather"}}
    for fields, stream in itertools.product(
        [{"tool_choice": choice} for choice in ("none", "required", named)] + [{"parallel_tool_calls": False}],
        ({}, STREAM),
    ):
        yield "/v1/chat/completions", chat("tool_parallel") | fields | stream
    formats = [{"type": "json_object"}, {"type": "json_schema", "json_schema": {"name": "a", "schema": SCHEMA}}]
    extras: list[Json] = [{"tools": []}, {"return_prompt_text": True}, {"messages": []}, {"reasoning_effort": "none"}]
    for fields in [{"response_format": entry} for entry in formats] + extras:
        yield "/v1/chat/completions", chat("json") | fields
    for fields in MISTAKES:
        yield "/v1/chat/completions", chat("capital") | fields
        yield "/v1/completions", {"prompt": CASES["days"]["prompt"], "max_tokens": 8} | fields

    plain_only: list[Json] = [{}, {"echo": True}, {"logprobs": 1}, {"echo": True, "logprobs": 0}]
    prompts = [CASES["days"]["prompt"], CASES["counting"]["prompt_ids"], [CASES["days"]["prompt"], "1, 2, 3,"]]
    for prompt, fields, stream in itertools.product(prompts, plain_only + SHARED, ({}, STREAM)):
        yield "/v1/completions", {"prompt": prompt, "max_tokens": None} | fields | stream
    yield "/v1/completions", {"prompt": [5] * 5000}

    for name in CHATS[:-1]:
        body = chat(name)
        tools = [tool["function"] for tool in body.pop("tools", [])]
        described = [{**tool, "input_schema": tool["parameters"]} for tool in tools]
        yield "/tokenize", chat(name)
        for path in ("/v1/messages", "/v1/messages/count_tokens"):
            yield path, body | ({"tools": described} if tools else {})
        body["input"] = body.pop("messages")
        yield (
            "/v1/responses",
            body | {"tools": [{"type": "function", **tool} for tool in tools], "max_output_tokens": 80},
        )
    yield "/tokenize", {"prompt": "Hello, 世界", "return_token_strs": True}
    yield "/detokenize", {"tokens": CASES["emoji"]["output_ids"]}


def add(total: Any, part: Any, key: str = "") -> Any:
    """Joins a chunk to those before it, as a client does."""
    if total is None or part is None:
        return part if total is None else total
    if isinstance(part, dict):
        return {name: add(total.get(name), part.get(name), name) for name in total | part}
    if key in ("choices", "tool_calls"):
        by_index = {item["index"]: item for item in total}
        for item in part:
            by_index[item["index"]] = add(by_index.get(item["index"]), item)
        return [by_index[index] for index in sorted(by_index)]
    joined = isinstance(part, list) or key in ("text", "content", "reasoning", "reasoning_content", "arguments")
    return total + part if joined else part


def reply(client: httpx.Client, path: str, body: Json) -> Json:
    response = client.post(path, json=body)
    if "event-stream" not in response.headers["content-type"]:
        return {"status": response.status_code, **response.json()}
    *chunks, last = re.findall(r"^data: (.*)", response.text, re.M)
    total: Json = {"status": response.status_code, "last": last}
    for chunk in chunks:
        total = add(total, json.loads(chunk))
    return total


def differences(ours: Any, theirs: Any, path: str = "") -> Iterator[tuple[str, Any, Any]]:
    """An absent field equals null, as it does to clients."""
    if VOLATILE.search(path):
        return
    if isinstance(ours, dict) and isinstance(theirs, dict):
        for key in ["status"] if ours.get("status") != theirs.get("status") else ours | theirs:
            yield from differences(ours.get(key), theirs.get(key), f"{path}.{key}")
    elif isinstance(ours, list) and isinstance(theirs, list) and len(ours) == len(theirs):
        for pair in zip(ours, theirs, strict=True):
            yield from differences(*pair, path=path + "[]")
    elif ours != theirs and not (isinstance(ours, float) and math.isclose(ours, theirs or 0, abs_tol=0.15)):
        yield path, ours, theirs


def main(sluice: str, vllm: str, key: str = "unused") -> None:
    clients = [
        httpx.Client(base_url=url, headers={"Authorization": f"Bearer {key}"}, timeout=300) for url in (sluice, vllm)
    ]
    common = {"model": clients[0].get("/v1/models").json()["data"][0]["id"], "temperature": 0, "max_tokens": 80}
    found = defaultdict(list)
    sent = list(requests())
    for path, body in sent:
        ours, theirs = (reply(client, path, common | body) for client in clients)
        for field, values in {field: values for field, *values in differences(ours, theirs)}.items():
            found[path, field].append((body, *values))
    for (path, field), cases in sorted(found.items()):
        print(f"{path} {field}: {len(cases)} times")
        for body, ours, theirs in cases[: 1 if len(cases) > 4 else None]:
            asked = {
                key: value for key, value in body.items() if key not in ("messages", "tools", "chat_template_kwargs")
            }
            print(f"  {asked!s:.130}: {ours!r:.90} against {theirs!r:.90}")
    print(f"{len(sent)} requests, {len(found)} fields that differ")


if __name__ == "__main__":
    main(*sys.argv[1:])
