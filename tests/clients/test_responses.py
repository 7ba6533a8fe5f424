"""/v1/responses through the official client."""

import json

import pydantic
from api import MODEL, REFERENCE, TOOLS, user
from openai.types.responses import Response, ResponseStreamEvent

WEATHER = {"type": "function", **TOOLS["weather"]["function"]}
GREEDY = {"model": MODEL, "temperature": 0, "reasoning": {"effort": "none"}}
EVENT = pydantic.TypeAdapter(ResponseStreamEvent)


def both_ways(client, **fields):
    """The whole reply, after a check that the streamed one is the same and that both fit the published schema."""
    whole = Response.model_validate(client.responses.create(**GREEDY | fields).to_dict())
    events = [
        EVENT.validate_python(event.to_dict()) for event in client.responses.create(**GREEDY | fields, stream=True)
    ]
    assert [event.sequence_number for event in events] == list(range(len(events)))
    assert (events[0].type, events[-1].type) == ("response.created", f"response.{whole.status}")

    streamed = events[-1].response
    ids = {"id": True, "created_at": True, "output": {"__all__": {"id", "call_id"}}}
    varying = ids | {"usage": {"input_tokens_details"}}
    assert streamed.model_dump(exclude=varying) == whole.model_dump(exclude=varying)
    assert [event.item for event in events if event.type == "response.output_item.done"] == streamed.output
    for item in streamed.output:
        text = getattr(item, "arguments", None) or getattr(item, "input", None) or item.content[0].text
        assert "".join(e.delta for e in events if e.type.endswith(".delta") and e.item_id == item.id) == text
    return whole


def test_text_and_usage_are_transformers(client):
    case = REFERENCE["capital"]
    reply = both_ways(client, input=case["messages"][0]["content"])
    assert (reply.output_text, reply.status) == (case["output_text"], "completed")
    assert (reply.usage.input_tokens, reply.usage.output_tokens) == (len(case["prompt_ids"]), len(case["output_ids"]))
    with client.responses.stream(**GREEDY, input=case["messages"]) as stream:
        assert stream.get_final_response().output_text == case["output_text"]


def test_reasoning_and_instructions(client, http):
    system, question = REFERENCE["recall_system"]["messages"]
    reply = both_ways(client, instructions=system["content"], input=[question], reasoning={"effort": "high"})
    assert (reply.output[0].content[0].text, reply.output_text) == ("I was told this earlier.", "The code is 73914.")
    (end_of_thought,) = http.post("/tokenize", json={"prompt": "</think>"}).json()["tokens"]
    thought_tokens = REFERENCE["recall_system"]["output_ids"].index(end_of_thought)
    assert reply.usage.output_tokens_details.reasoning_tokens == thought_tokens


def test_a_reply_that_is_cut_is_incomplete(client):
    reply = both_ways(client, input="Tell me a long story.", max_output_tokens=3)
    assert (reply.status, reply.incomplete_details.reason) == ("incomplete", "max_output_tokens")


def test_a_call_that_a_stop_string_cuts_is_incomplete(client):
    fields = {"input": "What is the weather in Oslo?", "tools": [WEATHER], "extra_body": {"stop": "slo"}}
    (call,) = both_ways(client, **fields).output
    assert (call.status, call.arguments) == ("incomplete", '{"city": "O')


def test_a_tool_loop(client):
    history = user("What is the weather in Oslo?")
    (call,) = both_ways(client, input=history, tools=[WEATHER]).output
    assert (call.type, call.name, json.loads(call.arguments)) == ("function_call", "weather", {"city": "Oslo"})

    history += [call, {"type": "function_call_output", "call_id": call.call_id, "output": "snowy, 3 degrees"}]
    reply = both_ways(client, input=history, tools=[WEATHER])
    assert reply.output_text == REFERENCE["tool_answer"]["output_text"]
    assert reply.usage.input_tokens == len(REFERENCE["tool_answer"]["prompt_ids"])


def test_codexs_habits(client):
    def prompt_size(items, **fields):
        return client.responses.create(**GREEDY, input=items, max_output_tokens=1, **fields).usage.input_tokens

    habitual = [
        {"type": "message", "role": "developer", "content": [{"type": "input_text", "text": "S2"}]},
        *user("U1"),
        {"type": "reasoning", "summary": [], "encrypted_content": None},
        {"type": "message", "role": "assistant", "content": []},
        {"type": "message", "role": "assistant", "content": [{"type": "output_text", "text": "A"}]},
        {"role": "developer", "content": "S3"},
        *user("U2"),
    ]
    extras = {"tools": [{"type": "web_search"}], "tool_choice": "auto", "include": ["reasoning.encrypted_content"]}
    plain = [{"role": "system", "content": "S1\n\nS2"}, *user("U1"), {"role": "assistant", "content": "A"}]
    assert prompt_size(habitual, instructions="S1", store=False, **extras) == prompt_size(plain + user("S3\n\nU2"))
