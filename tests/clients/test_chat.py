"""/v1/chat/completions through the official client."""

import json
import re
from concurrent.futures import ThreadPoolExecutor

import huggingface_hub
import pytest
from api import MODEL, NO_THINKING, REFERENCE, TINY, TOOLS, http_client, ok, openai_client, token_counts, user
from programs import DATA, ON_CPU

CHATS = {name: case for name, case in REFERENCE.items() if "messages" in case and case["finish_reason"] == "stop"}


def chat(client, messages, extra=NO_THINKING, **fields):
    return client.chat.completions.create(model=MODEL, messages=messages, temperature=0, extra_body=extra, **fields)


def ask(client, name, extra=None, **fields):
    case = REFERENCE[name]
    extra = {"chat_template_kwargs": case["chat_template_kwargs"], **(extra or {})}
    return chat(client, case["messages"], extra, tools=case.get("tools", []), **fields)


def calls(message):
    return [(call.function.name, json.loads(call.function.arguments)) for call in message.tool_calls or []]


def prompt(http, messages, **fields):
    tokens = ok(http.post("/tokenize", json={"messages": messages, **fields}))["tokens"]
    return ok(http.post("/detokenize", json={"tokens": tokens}))["prompt"]


def test_concurrent_chats_give_transformers_prompts_and_tokens(client):
    with ThreadPoolExecutor(len(CHATS)) as pool:
        replies = pool.map(lambda name: ask(client, name, {"return_token_ids": True}), CHATS)
    for case, reply in zip(CHATS.values(), replies, strict=True):
        assert (reply.prompt_token_ids, reply.choices[0].token_ids) == (case["prompt_ids"], case["output_ids"])
        assert (reply.usage.prompt_tokens, reply.usage.completion_tokens) == (
            len(case["prompt_ids"]),
            len(case["output_ids"]),
        )


def test_smollm2_by_its_hub_id_gives_transformers_tokens(serve):
    expected = json.loads((DATA / "expected/greedy_chats.json").read_text())
    try:
        huggingface_hub.hf_hub_download(expected["model"], "config.json")
    except OSError as error:
        pytest.skip(f"cannot download {expected['model']}: {error}")
    with serve(expected["model"], *ON_CPU, "--max-model-len", 256) as server:
        for case in expected["cases"]:
            reply = openai_client(server).chat.completions.create(
                model=expected["model"],
                messages=case["messages"],
                temperature=0,
                max_completion_tokens=expected["max_tokens"],
                extra_body={"return_token_ids": True},
            )
            assert (reply.prompt_token_ids, reply.choices[0].token_ids) == (case["prompt_ids"], case["output_ids"])
            assert reply.choices[0].message.content == case["output_text"]


@pytest.mark.parametrize("name", ["emoji", "chinese", "sum_thinking", "tool_parallel", "tool_add_thinking"])
def test_a_stream_adds_up_to_the_whole_reply(client, name):
    whole = ask(client, name, n=2, logprobs=True)
    *chunks, last = ask(client, name, n=2, logprobs=True, stream=True, stream_options={"include_usage": True})
    assert (last.choices, token_counts(last.usage)) == ([], token_counts(whole.usage))
    assert {(chunk.id, chunk.object) for chunk in chunks} == {(last.id, "chat.completion.chunk")}
    for choice in whole.choices:
        parts = [part for chunk in chunks for part in chunk.choices if part.index == choice.index]
        assert [part.delta.role for part in parts] == ["assistant"] + [None] * (len(parts) - 1)
        assert [part.finish_reason for part in parts] == [None] * (len(parts) - 1) + [choice.finish_reason]
        for key in ("content", "reasoning", "reasoning_content"):
            assert "".join(getattr(part.delta, key, "") or "" for part in parts) == (getattr(choice.message, key) or "")
        tokens = [entry.bytes for part in parts for entry in part.logprobs.content]
        assert tokens == [entry.bytes for entry in choice.logprobs.content]

        deltas = [call for part in parts for call in part.delta.tool_calls or []]
        assert len({call.id for call in deltas if call.id}) == len(calls(choice.message))
        for index, call in enumerate(choice.message.tool_calls or []):
            own = [delta for delta in deltas if delta.index == index]
            assert (own[0].type, own[0].function.name) == ("function", call.function.name)
            assert "".join(delta.function.arguments for delta in own) == call.function.arguments


def test_logprobs_carry_the_bytes_of_split_characters(client):
    case = REFERENCE["emoji"]
    (choice,) = ask(client, "emoji", logprobs=True, top_logprobs=3).choices
    entries = choice.logprobs.content
    assert choice.message.content == case["output_text"]
    assert b"".join(bytes(entry.bytes) for entry in entries[:-1]).decode() == case["output_text"]
    assert [entry.logprob for entry in entries] == pytest.approx([top[0][1] for top in case["top_logprobs"]], abs=0.1)
    assert all(len(entry.top_logprobs) == 3 and entry.top_logprobs[0].logprob == entry.logprob for entry in entries)


def test_a_stop_string_may_span_tokens_that_split_characters(client):
    chunks = ask(client, "chinese", stop="世界", stream=True)
    assert "".join(chunk.choices[0].delta.content for chunk in chunks) == "你好，"


def test_reasoning_is_split_off_and_stops_spare_it(client):
    message = ask(client, "sum_thinking", stop="8").choices[0].message
    assert (message.reasoning, message.content) == ("I need to add 17 and 8. That makes 25.", "17 + ")
    assert message.reasoning_content == message.reasoning

    (cut,) = ask(client, "sum_thinking", max_tokens=100, max_completion_tokens=2).choices
    assert ask(client, "sum_thinking", max_tokens=3).usage.completion_tokens_details.reasoning_tokens == 3
    assert (cut.message.reasoning, cut.message.content, cut.finish_reason) == ("I need", None, "length")
    assert ask(client, "sum_thinking", {"include_reasoning": False}).choices[0].message.reasoning is None


def test_reasoning_effort_switches_thinking_unless_the_request_does(http):
    def thinks(**fields):
        return prompt(http, user("Hi"), **fields).endswith("<think>\n")

    assert thinks()
    assert thinks(reasoning_effort="low")
    assert not thinks(reasoning_effort="none")
    assert not thinks(reasoning_effort="high", **NO_THINKING)


def test_flags_set_the_parser_and_template_defaults(serve):
    flags = ["--reasoning-parser", "none", "--default-chat-template-kwargs", '{"enable_thinking": false}']
    with serve(*TINY, *flags) as server:
        client = openai_client(server)
        assert ask(client, "sum_thinking").choices[0].message.content == REFERENCE["sum_thinking"]["output_text"]
        assert chat(client, user("What is 17 + 8?"), None).choices[0].message.content == "17 + 8 = 25"


@pytest.mark.parametrize(
    ("name", "expected"),
    [
        ("tool_add_thinking", [("add", {"a": 128, "b": 64})]),
        ("tool_parallel", [("weather", {"city": "Paris"}), ("weather", {"city": "Tokyo"})]),
        ("tool_save", [("save", {"text": "first line of text\nthe second line\nnumber 3"})]),
        ("tool_ping", [("ping", {})]),
    ],
)
def test_calls_are_typed_by_their_schemas(client, name, expected):
    (choice,) = ask(client, name).choices
    assert (calls(choice.message), choice.message.content, choice.finish_reason) == (expected, None, "tool_calls")


def test_tool_choice_and_parallel_calls(client):
    assert len(calls(ask(client, "tool_parallel", parallel_tool_calls=False).choices[0].message)) == 1
    message = ask(client, "tool_ping", tool_choice="none").choices[0].message
    assert (message.content, message.tool_calls) == (REFERENCE["tool_ping"]["output_text"], None)


def test_a_tool_loop_with_the_clients_stream_helper(client):
    messages = user("What is the weather in Oslo?")
    fields = {"model": MODEL, "tools": [TOOLS["weather"]], "temperature": 0, "extra_body": NO_THINKING}
    with client.chat.completions.stream(messages=messages, **fields) as stream:
        message = stream.get_final_completion().choices[0].message
    messages += [message, {"role": "tool", "tool_call_id": message.tool_calls[0].id, "content": "snowy, 3 degrees"}]
    reply = client.chat.completions.create(messages=messages, **fields)
    assert reply.choices[0].message.content == REFERENCE["tool_answer"]["output_text"]


def test_replayed_reasoning_reaches_the_prompt_under_either_name(http):
    def history(**reasoning):
        call = {"id": "1", "type": "function", "function": {"name": "ls", "arguments": '{"path": "/tmp"}'}}
        turn = {"role": "assistant", "content": None, "tool_calls": [call], **reasoning}
        return prompt(http, [*user("List it."), turn, {"role": "tool", "tool_call_id": "1", "content": "a.txt"}])

    text = history(reasoning_content="use ls")
    assert "<think>\nuse ls\n</think>" in text
    assert "<function=ls>\n<parameter=path>\n/tmp\n</parameter>" in text
    assert text == history(reasoning="use ls") == history(reasoning="use ls", reasoning_content="other")


def test_client_habits_do_not_change_the_prompt(http):
    plain = [{"role": "system", "content": "S"}, *user("a\nb"), {"role": "assistant", "content": "A"}, *user("c")]
    habitual = [
        {"role": "developer", "content": "S", "cache_control": {"type": "ephemeral"}},
        *user([{"type": "text", "text": "a"}, {"type": "text", "text": "b"}]),
        {"role": "assistant", "content": "A", "tool_calls": [], "refusal": None, "function_call": None},
        *user("c"),
    ]
    assert prompt(http, habitual, tools=[], tool_choice="auto", user="me", seed=None, unknown=1) == prompt(http, plain)


def test_the_final_message_can_be_continued(client):
    messages = [*user("What is the capital of Japan?"), {"role": "assistant", "content": "The capital of"}]
    reply = chat(client, messages, {"continue_final_message": True, "add_generation_prompt": False})
    assert reply.choices[0].message.content == " Japan is Tokyo."
    echoed = chat(client, messages, {"continue_final_message": True, "add_generation_prompt": False, "echo": True})
    assert echoed.choices[0].message.content == REFERENCE["capital"]["output_text"]


def test_late_and_repeated_system_messages_reach_the_prompt_of_every_api(http):
    roles = ["system", "system", "user", "assistant", "system", "user"]
    messages = [{"role": role, "content": f"text{i}"} for i, role in enumerate(roles)]
    assert re.findall(r"text(\d)", prompt(http, messages)) == list("012345")
    length = ok(http.post("/tokenize", json={"messages": messages}))["count"]
    body = {"messages": messages, "input": messages, "max_tokens": 1, "max_output_tokens": 1}
    for path in ("chat/completions", "messages", "responses"):
        usage = ok(http.post(f"/v1/{path}", json=body))["usage"]
        assert usage.get("prompt_tokens", usage.get("input_tokens")) + usage.get("cache_read_input_tokens", 0) == length


def test_a_call_written_into_the_prompt_keeps_the_models_spelling(serve):
    template = "{% for message in messages %}{{ message.metadata }} {{ message.content }}{% endfor %}"
    call = {"id": "1", "function": {"name": "add", "arguments": '{"a": 1.50, "b": "é"}'}}
    with serve(*TINY, "--chat-template", template, "--tool-call-parser=glm4") as server, http_client(server) as http:
        tokens = ok(http.post("/tokenize", json={"messages": [{"role": "assistant", "tool_calls": [call]}]}))["tokens"]
        assert ok(http.post("/detokenize", json={"tokens": tokens}))["prompt"] == 'add {"a": 1.50, "b": "é"}'
