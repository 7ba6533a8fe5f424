"""Grammars, forced calls and thinking budgets. The jsonschema package judges what the model is made to write."""

import datetime
import json
import re
from typing import Annotated, Literal

import anthropic
import jsonschema
import openai
import pydantic
import pytest
from api import MODEL, NO_THINKING, REFERENCE, TINY, TOOLS, http_client, ok, user

CHAT = "/v1/chat/completions"
OK = {"type": "object", "properties": {"ok": {"type": "boolean"}}, "required": ["ok"]}
GRACE = "Grace is 41 years old. Answer in JSON."
# So hot that the model picks almost any token that the grammar allows.
WILD = {"temperature": 50, "top_k": 0, "top_p": 1, "seed": 1, "n": 8, "max_tokens": 1500}


class Person(pydantic.BaseModel):
    name: str
    age: int


class Cat(pydantic.BaseModel):
    kind: Literal["cat"] = "cat"
    lives: Annotated[int, pydantic.Field(ge=1, le=9)]


class Dog(pydantic.BaseModel):
    kind: Literal["dog"] = "dog"
    born: datetime.date | None


class Home(pydantic.BaseModel):
    pets: Annotated[list[Annotated[Cat | Dog, pydantic.Field(discriminator="kind")]], pydantic.Field(max_length=2)]


def with_schema(schema):
    return {"response_format": {"type": "json_schema", "json_schema": {"name": "answer", "schema": schema}}}


def ask(http, question="Write a poem.", **fields):
    return http.post(CHAT, json={"messages": user(question), "temperature": 0, "max_tokens": 200} | fields)


def answer(http, question="Write a poem.", **fields):
    return ok(ask(http, question, **fields))["choices"][0]["message"]


def calls(message):
    return [(call["function"]["name"], json.loads(call["function"]["arguments"])) for call in message["tool_calls"]]


SCHEMAS = [
    OK,
    Home.model_json_schema(),
    {"type": "string", "minLength": 2, "maxLength": 4},
    {"type": "string", "pattern": "^[a-c]{2}-\\d$|^é.{3}$"},
    {"type": "string", "pattern": '^"[a-c]\\\\\\n[é!-#]{3}$'},
    {"type": "string", "format": "uuid"},
    {"type": "number", "exclusiveMinimum": -1.5, "maximum": 2},
    {"type": "integer", "minimum": 10, "maximum": 99, "multipleOf": 7},
    {"type": "array", "prefixItems": [{"const": "a"}], "items": {"type": "null"}, "minItems": 2, "maxItems": 3},
    {"type": "object", "patternProperties": {"^x[0-9]$": {"type": "boolean"}}, "maxProperties": 2},
    {"type": "object", "properties": {"next": {"$ref": "#"}}},
    # XGrammar alone would pass over a part of each of these.
    {"minimum": 3, "maximum": 5},
    {"type": "string", "enum": ["a", 1, None]},
    {"type": "integer", "anyOf": [{"minimum": 1, "maximum": 2}, {"enum": [7, "seven"]}]},
    {"type": "object", "required": ["absent"], "additionalProperties": {"type": "null"}, "maxProperties": 1},
    {"$ref": "#/components/flag", "components": {"flag": {"required": ["on"], "properties": {"on": {"const": 1}}}}},
]


@pytest.mark.parametrize("schema", SCHEMAS, ids=lambda schema: json.dumps(schema)[:50])
def test_whatever_is_sampled_is_valid(http, schema):
    tool = {"function": {"name": "f", "parameters": {"type": "object"}, "strict": True}}
    replies = ok(ask(http, **with_schema(schema), **WILD, **NO_THINKING))["choices"]
    for choice in replies:
        jsonschema.validate(json.loads(choice["message"]["content"]), schema)

    nested = json.loads(json.dumps(schema).replace('"#', '"#/properties/value'))
    tool["function"]["parameters"] |= {"properties": {"value": nested}, "required": ["value"]}
    forced = {"tools": [tool], "tool_choice": {"type": "function", "function": {"name": "f"}}}
    for choice in ok(ask(http, **forced, **WILD, **NO_THINKING))["choices"]:
        ((_, arguments),) = calls(choice["message"])
        assert choice["finish_reason"] == "stop"
        jsonschema.validate(arguments["value"], schema)


def test_a_grammar_that_the_model_would_follow_anyway_changes_nothing(http):
    case = REFERENCE["json"]
    for fields in ({"response_format": {"type": "json_object"}}, with_schema(Person.model_json_schema())):
        reply = ok(ask(http, GRACE, **fields, **NO_THINKING, return_token_ids=True))
        assert reply["choices"][0]["token_ids"] == case["output_ids"]


TAG = {"begin": "<b>", "end": "</b>"}
BOLD = {"type": "tag", "content": {"type": "regex", "pattern": "[0-9]"}, **TAG}


@pytest.mark.parametrize(
    ("fields", "pattern"),
    [
        ({"structured_outputs": {"regex": "[A-Z]{2}\\d"}}, "[A-Z]{2}\\d"),
        ({"structured_outputs": {"choice": ['a "b"', "c|d\n"]}}, 'a "b"|c\\|d\n'),
        ({"structured_outputs": {"grammar": 'root ::= "(" root ")" | "x"'}}, "\\(*x\\)*"),
        ({"structured_outputs": {"grammar": 'start: "n=" DIGIT\nDIGIT: /[0-9]/'}}, "n=\\d"),
        ({"structured_outputs": {"json": json.dumps(OK), "disable_any_whitespace": True}}, '{"ok": (true|false)}'),
        ({"structured_outputs": {"structural_tag": json.dumps({"format": BOLD})}}, "<b>\\d</b>"),
        ({"response_format": {"type": "structural_tag", "format": BOLD}}, "<b>\\d</b>"),
        ({"guided_json": {"enum": [1, 2]}}, "1|2"),
        ({"guided_regex": "你好|🌍"}, "你好|🌍"),
        ({"guided_choice": ["yes", "no"]}, "yes|no"),
        ({"guided_grammar": 'root ::= "a"'}, "a"),
    ],
    ids=lambda value: str(value)[:50],
)
def test_every_spelling_in_chats_and_completions(http, fields, pattern):
    assert re.fullmatch(pattern, answer(http, **fields, **NO_THINKING)["content"])
    for choice in ok(http.post("/v1/completions", json={"prompt": ["Hi", "1, 2,"], **WILD, **fields}))["choices"]:
        assert re.fullmatch(pattern, choice["text"])
        assert choice["finish_reason"] == "stop"


def test_a_trigger_starts_a_structure_in_free_text(http):
    structure = {"begin": "The capital of", "schema": {"enum": [1]}, "end": "."}
    tag = {"type": "structural_tag", "structures": [structure], "triggers": ["The capital"]}
    content = answer(http, "What is the capital of Japan?", response_format=tag, **NO_THINKING)["content"]
    assert content.startswith("The capital of1.")


@pytest.mark.parametrize("speculation", ["none", '{"method": "mtp", "num_speculative_tokens": 3}'])
def test_the_answer_follows_the_schema_wherever_the_reasoning_ends(serve, speculation):
    thought = REFERENCE["sum_thinking"]["output_text"].partition("\n</think>")[0]
    with serve(*TINY, "--speculative-config", speculation) as server:
        http = http_client(server)
        for budget in (-1, *range(9)):
            message = answer(http, "What is 17 + 8?", **with_schema(OK), thinking_token_budget=budget)
            jsonschema.validate(json.loads(message["content"]), OK)
            assert thought.startswith(message["reasoning"] or "")
            assert (message["reasoning"] == thought) == (budget == -1)


def test_a_budget_alone_ends_the_reasoning(http, serve):
    message = answer(http, "What is 17 + 8?", thinking_token_budget=2)
    assert message["reasoning"] == "I need" and message["content"]

    body = {"messages": user("What is 17 + 8?"), "max_tokens": 50, "temperature": 0}
    reply = ok(http.post("/v1/messages", json=body | {"thinking": {"type": "enabled", "budget_tokens": 2}}))
    assert [block.get("thinking") or block["text"] for block in reply["content"]] == ["I need", message["content"]]

    with serve(*TINY, "--reasoning-config.reasoning_end_str", " no more.</think>") as server:
        assert answer(http_client(server), "What is 17 + 8?", thinking_token_budget=2)["reasoning"] == "I need no more."


def test_the_clients_parse_their_models(server, client):
    grace = Person(name="Grace", age=41)
    settings = {"model": MODEL, "temperature": 0, "extra_body": NO_THINKING}
    reply = client.chat.completions.parse(messages=user(GRACE), response_format=Person, **settings)
    assert reply.choices[0].message.parsed == grace
    with client.chat.completions.stream(messages=user(GRACE), response_format=Person, **settings) as stream:
        assert stream.get_final_completion().choices[0].message.parsed == grace
    assert isinstance(client.responses.parse(input="Hi", text_format=Cat, **settings).output_parsed, Cat)

    tools = [openai.pydantic_function_tool(Cat)]
    reply = client.chat.completions.parse(messages=user("Hi"), tools=tools, tool_choice="required", **settings)
    assert isinstance(reply.choices[0].message.tool_calls[0].function.parsed_arguments, Cat)

    with anthropic.Anthropic(base_url=server.url, api_key="unused", max_retries=0) as other:
        greedy = {"model": MODEL, "max_tokens": 100, "extra_body": {"temperature": 0} | NO_THINKING}
        assert other.messages.parse(messages=user(GRACE), output_format=Person, **greedy).parsed_output == grace


def test_tool_choice_forces_and_limits_calls(http):
    def names(question, choice, **fields):
        message = answer(http, question, tools=list(TOOLS.values()), tool_choice=choice, **NO_THINKING, **fields)
        return [name for name, _ in calls(message)] if "tool_calls" in message else message["content"]

    def allowed(mode):
        return {"type": "allowed_tools", "allowed_tools": {"mode": mode, "tools": [TOOLS["ping"]]}}

    both, capital = "What is the weather in Paris and Tokyo?", "What is the capital of Japan?"
    assert names(both, "required") == ["weather", "weather"]
    assert names(both, "required", parallel_tool_calls=False) == ["weather"]
    assert names(both, {"type": "function", "function": {"name": "add"}}) == ["add"]
    assert set(names(both, allowed("auto"))) == set(names(capital, allowed("required"))) == {"ping"}
    assert names(capital, allowed("auto")) == names(capital, "auto") == REFERENCE["capital"]["output_text"]
    assert set(names(capital, "required")) <= set(TOOLS)


def test_the_other_dialects_force_calls(http):
    ping = TOOLS["ping"]["function"]
    question = {"temperature": 0, "max_tokens": 200, "max_output_tokens": 200}
    for choice in ({"type": "any"}, {"type": "tool", "name": "ping"}):
        tools = [{"name": "ping", "input_schema": ping["parameters"]}]
        body = question | {"messages": user("What is 17 + 8?"), "tools": tools, "tool_choice": choice}
        reply = ok(http.post("/v1/messages", json=body))
        assert (reply["stop_reason"], reply["content"][-1]["name"]) == ("tool_use", "ping")
    for choice in ("required", {"type": "function", "name": "ping"}):
        body = question | {"input": "What is 17 + 8?", "tools": [{"type": "function", **ping}], "tool_choice": choice}
        assert ok(http.post("/v1/responses", json=body))["output"][-1]["name"] == "ping"


def test_strict_holds_a_call_that_the_model_chose(http):
    def weather(city, strict):
        parameters = {"type": "object", "properties": {"city": city}, "required": ["city"]}
        return {"tools": [{"function": TOOLS["weather"]["function"] | {"parameters": parameters, "strict": strict}}]}

    question, listed = "What is the weather in Paris?", {"type": "string", "enum": ["Lyon", "Nice"]}
    ((_, arguments),) = calls(answer(http, question, **weather(listed, True), **NO_THINKING))
    assert arguments["city"] in listed["enum"]

    hard = {"type": "string", "not": {"const": "Rome"}}
    assert "`not`" in ask(http, question, **weather(hard, True)).json()["error"]["message"]
    assert calls(answer(http, question, **weather(hard, False), tool_choice="required", **NO_THINKING))


def test_with_a_format_and_tools_the_model_may_choose_either(http):
    fields = {"tools": [TOOLS["weather"]], "guided_choice": ["Tokyo"], **NO_THINKING}
    assert calls(answer(http, "What is the weather in Oslo?", **fields)) == [("weather", {"city": "Oslo"})]
    fields["guided_choice"] = ["The capital"]
    assert answer(http, "What is the capital of Japan?", **fields)["content"] == "The capital"


@pytest.mark.parametrize(
    ("schema", "keyword"),
    [
        ({"type": "string", "pattern": "([a-"}, ""),
        ({"type": "string", "pattern": "(?!a)b"}, "(?!"),
        ({"type": "string", "pattern": "\\bword"}, "\\b"),
        ({"type": "string", "pattern": "a+", "maxLength": 3}, "maxLength"),
        ({"type": "string", "pattern": "a+", "format": "date"}, "pattern"),
        ({"type": "string", "format": "colour"}, "format"),
        ({"type": "number", "multipleOf": 0.5}, "multipleOf"),
        ({"type": "array", "uniqueItems": True}, "uniqueItems"),
        ({"type": "array", "contains": {}}, "contains"),
        ({"not": {}}, "not"),
        ({"if": {}, "then": {}}, "if"),
        ({"dependentRequired": {"a": ["b"]}}, "dependentRequired"),
        ({"allOf": [{"minimum": 1}, {"maximum": 2}]}, "allOf"),
        ({"enum": ["a", "bb"], "minLength": 2}, "minLength"),
        ({"anyOf": [{"type": "integer"}], "minimum": 2}, "minimum"),
        ({"$ref": "other.json"}, "$ref"),
        ({"required": ["absent"], "additionalProperties": False}, "absent"),
    ],
    ids=str,
)
def test_what_cannot_be_enforced_is_named_with_its_place(http, schema, keyword):
    for stream in (False, True):
        response = ask(http, **with_schema({"properties": {"culprit": schema}}), stream=stream)
        assert response.status_code == 400
        assert keyword in response.json()["error"]["message"].partition("#/properties/culprit")[2]
        assert "#/properties/culprit" in response.json()["error"]["message"]


def chain(length):
    links = {f"d{i}": {"type": "array", "items": {"$ref": f"#/$defs/d{i + 1}"}} for i in range(length)}
    return {"$ref": "#/$defs/d0", "$defs": links | {f"d{length}": {}}}


NESTED = "(" * 50_000 + '"a"' + ")" * 50_000
RULES = "root ::= r0\n" + "".join(f"r{i} ::= r{i + 1}\n" for i in range(5000)) + 'r5000 ::= "a"'
MONSTERS = [
    {"regex": NESTED},
    {"grammar": "root ::= " + NESTED},
    {"grammar": "start: " + NESTED},
    {"grammar": RULES},
    {"json": {"pattern": NESTED}},
    {"json": chain(3000)},
    {"json": {"$ref": "#"}},
    {"json": {"properties": {f"k{i}": {} for i in range(300)}, "minProperties": 100, "maxProperties": 200}},
    {"json": {"oneOf": [{"type": "integer"}, {"minimum": 1}]}},
    {"json": '{"items":' * 20_000 + "{}" + "}" * 20_000},
    {"structural_tag": {"format": {"type": "grammar", "grammar": RULES}}},
    {"structural_tag": {"format": {"type": "json_schema", "json_schema": {"not": {}}}}},
    {"structural_tag": {"format": 1}},
    {"choice": ["a" * 300_000]},
    {"grammar": "root ::= missing"},
]


@pytest.mark.parametrize("monster", MONSTERS, ids=lambda monster: str(monster)[:40])
def test_a_grammar_that_is_too_deep_or_broken_is_a_400(http, monster):
    response = ask(http, structured_outputs=monster)
    assert response.status_code == 400
    assert response.json()["error"]["param"] == f"structured_outputs.{next(iter(monster))}"
    assert len(response.text) < 1000 and ".cc" not in response.text
    assert answer(http, guided_choice=["alive"], **NO_THINKING)["content"] == "alive"


def test_a_grammar_that_is_too_costly_to_follow_ends_its_request_alone(http):
    ambiguous = 'root ::= any "\\u0001\\u0002"\nany ::= any any | [a-z ] | ""'
    response = ask(http, guided_grammar=ambiguous, max_tokens=3000, logit_bias={"189": -100}, **NO_THINKING)
    assert (response.status_code, "less ambiguous" in response.text) == (400, True)
    assert answer(http, guided_choice=["alive"], **NO_THINKING)["content"] == "alive"


def test_words_and_tokens_can_be_banned(http):
    question = "What is the capital of Japan?"
    assert "Tokyo" not in answer(http, question, bad_words=["Tokyo"], **NO_THINKING)["content"]
    reply = ok(ask(http, question, allowed_token_ids=[40, 41], return_token_ids=True, **WILD | {"max_tokens": 20}))
    assert {token for choice in reply["choices"] for token in choice["token_ids"]} == {40, 41}
