"""/v1/messages through Anthropic's client."""

import anthropic
import pytest
from api import CONTEXT, MODEL, REFERENCE, TOOLS, ok, user

WEATHER = {
    "name": "weather",
    "description": TOOLS["weather"]["function"]["description"],
    "input_schema": TOOLS["weather"]["function"]["parameters"],
}
GREEDY = {"model": MODEL, "max_tokens": 100, "thinking": {"type": "disabled"}, "extra_body": {"temperature": 0}}


@pytest.fixture(scope="module")
def messages(server):
    with anthropic.Anthropic(base_url=server.url, api_key="unused", max_retries=0, timeout=120) as client:
        yield client.messages


def counts(usage):
    """Of the prompt, cached or not, and of the reply."""
    return usage.input_tokens + usage.cache_read_input_tokens, usage.output_tokens


def both_ways(messages, /, **fields):
    """The whole reply, after a check that the streamed one is the same."""
    whole = messages.create(**GREEDY | fields)
    with messages.stream(**GREEDY | fields) as stream:
        streamed = stream.get_final_message()
    varying = {"id": True, "usage": True, "content": {"__all__": {"id"}}}
    first, second = (reply.model_dump(exclude=varying, exclude_none=True) for reply in (whole, streamed))
    assert (first, counts(whole.usage)) == (second, counts(streamed.usage))
    return whole


def test_text_and_usage_are_transformers(messages):
    case = REFERENCE["capital"]
    reply = both_ways(messages, messages=case["messages"])
    assert ([block.text for block in reply.content], reply.stop_reason) == ([case["output_text"]], "end_turn")
    assert counts(reply.usage) == (len(case["prompt_ids"]), len(case["output_ids"]))
    counted = messages.count_tokens(model=MODEL, messages=case["messages"], thinking={"type": "disabled"})
    assert counted.input_tokens == len(case["prompt_ids"])


def test_thinking_and_a_system_prompt(messages):
    system, question = REFERENCE["recall_system"]["messages"]
    reply = both_ways(messages, system=system["content"], messages=[question], thinking={"type": "adaptive"})
    thought, answer = reply.content
    assert (thought.thinking, answer.text) == ("I was told this earlier.", "The code is 73914.")


def test_stop_reasons_and_prefill(messages):
    question = REFERENCE["capital"]["messages"]
    stopped = both_ways(messages, messages=question, stop_sequences=[" is"])
    assert (stopped.content[0].text, stopped.stop_reason, stopped.stop_sequence) == (
        "The capital of Japan",
        "stop_sequence",
        " is",
    )
    assert both_ways(messages, messages=question, max_tokens=1).stop_reason == "max_tokens"
    continued = both_ways(messages, messages=[*question, {"role": "assistant", "content": "The capital of"}])
    assert continued.content[0].text == " Japan is Tokyo."


def test_a_streamed_tool_loop(messages):
    history = user("What is the weather in Oslo?")
    first = both_ways(messages, messages=history, tools=[WEATHER])
    (call,) = first.content
    assert (call.type, call.name, call.input, first.stop_reason) == (
        "tool_use",
        "weather",
        {"city": "Oslo"},
        "tool_use",
    )

    result = {"type": "tool_result", "tool_use_id": call.id, "content": [{"type": "text", "text": "snowy, 3 degrees"}]}
    history += [{"role": "assistant", "content": first.content}, *user([result])]
    second = both_ways(messages, messages=history, tools=[WEATHER])
    assert second.content[0].text == REFERENCE["tool_answer"]["output_text"]
    assert counts(second.usage)[0] == len(REFERENCE["tool_answer"]["prompt_ids"])


def test_parallel_calls_and_one_that_is_cut(messages):
    fields = {"messages": REFERENCE["tool_parallel"]["messages"], "tools": [WEATHER]}
    assert [block.input["city"] for block in both_ways(messages, **fields).content] == ["Paris", "Tokyo"]
    single = {"type": "auto", "disable_parallel_tool_use": True}
    assert len(both_ways(messages, **fields, tool_choice=single).content) == 1
    cut = messages.create(**GREEDY | fields | {"max_tokens": len(REFERENCE["tool_parallel"]["output_ids"]) // 3})
    assert (cut.stop_reason, cut.content[0].input) == ("max_tokens", {})


def test_claude_codes_habits(http):
    def prompt_size(*system):
        body = {
            "model": "claude-haiku-4-5",
            "max_tokens": 1,
            "system": [{"type": "text", "text": text, "cache_control": {"type": "ephemeral"}} for text in system],
            "messages": [
                *user("Hi"),
                {"role": "assistant", "content": [{"type": "thinking", "thinking": "Hm.", "signature": ""}]},
                {"role": "system", "content": [{"type": "text", "text": "A reminder."}]},
                *user("Go on."),
            ],
            "metadata": {"user_id": "me"},
        }
        reply = http.post("/v1/messages?beta=true", json=body, headers={"anthropic-beta": "some-beta"})
        return counts(anthropic.types.Usage(**ok(reply)["usage"]))[0]

    assert prompt_size("x-anthropic-billing-header: cch=1a2b3", "Be brief.") == prompt_size("Be brief.") > prompt_size()


@pytest.mark.parametrize(
    ("fields", "message"),
    [
        ({"messages": user("7 " * CONTEXT)}, r"prompt is too long: \d+ tokens > \d+ maximum"),
        ({"tools": [WEATHER], "tool_choice": {"type": "tool", "name": "other"}}, "tool_choice names"),
        ({"tools": [{"type": "web_search_20250305", "name": "web_search"}]}, r"tools\[0\].type"),
        ({"messages": user([{"type": "document", "source": {}}])}, r"messages\[0\].content\[0\].type"),
        ({"output_config": {"format": {"type": "json_schema", "schema": {"not": {}}}}}, "output_config.format"),
    ],
)
def test_errors_have_anthropics_shape(messages, fields, message):
    with pytest.raises(anthropic.BadRequestError, match=message) as caught:
        messages.create(**GREEDY | {"messages": user("Hi")} | fields)
    assert (caught.value.body["type"], caught.value.body["error"]["type"]) == ("error", "invalid_request_error")
