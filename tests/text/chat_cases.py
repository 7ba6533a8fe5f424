"""Jinja as transformers configures it, and conversations to render."""

import json
from datetime import datetime

import jinja2
import jinja2.ext
import jinja2.sandbox


class Generation(jinja2.ext.Extension):
    tags = {"generation"}

    def parse(self, parser):
        next(parser.stream)
        body = parser.parse_statements(["name:endgeneration"], drop_needle=True)
        return jinja2.nodes.CallBlock(self.call_method("_body"), [], [], body)

    def _body(self, caller):
        return caller()


class Raised(Exception):
    """A template called raise_exception."""


def raise_exception(message):
    raise Raised(message)


def tojson(value, ensure_ascii=False, indent=None, separators=None, sort_keys=False):
    return json.dumps(value, ensure_ascii=ensure_ascii, indent=indent, separators=separators, sort_keys=sort_keys)


ENVIRONMENT = jinja2.sandbox.ImmutableSandboxedEnvironment(
    trim_blocks=True, lstrip_blocks=True, extensions=[Generation, jinja2.ext.loopcontrols]
)
ENVIRONMENT.filters["tojson"] = tojson
ENVIRONMENT.globals |= {"raise_exception": raise_exception, "strftime_now": lambda form: datetime.now().strftime(form)}


def tool(name):
    properties = {
        "city": {"type": "string", "description": "The <city>, such as \"Zürich\" or 'Köln' & so on"},
        "unit": {"type": "string", "enum": ["C", "F"], "default": "C", "description": "Unit"},
        "days": {"type": "array", "items": {"type": "integer", "maximum": 2**64 - 1}, "description": "Days\nahead"},
        "near": {"type": "object", "properties": {"km": {"type": "number", "minimum": 1e-7}}, "description": "Area"},
    }
    parameters = {"type": "object", "properties": properties, "required": ["city"], "additionalProperties": False}
    return {
        "type": "function",
        "function": {"name": name, "description": "Gives the weather.", "parameters": parameters},
    }


ARGUMENTS = {"city": "東京 <b>", "days": [1, 2], "near": {"km": 2.0, "of": None}, "exact": True}


def call(number, arguments=ARGUMENTS):
    return {"id": f"call{number:05}", "type": "function", "function": {"name": "weather", "arguments": arguments}}


def result(number, content='{"celsius": 21.5}'):
    return {"role": "tool", "tool_call_id": f"call{number:05}", "name": "weather", "content": content}


def says(role, content, **fields):
    return {"role": role, "content": content, **fields}


def parts(*texts):
    return [{"type": "text", "text": text} for text in texts]


SYSTEM = says("system", " Be brief.\n")
ASK = says("user", "Dr. Müller's weather on 3 May 2024, at 10:30?\nIt cost $1,250.50 😀 ")
THINKS = says("assistant", "Sunny.", reasoning_content="Let me see.\n", thinking="Let me see.\n")
TOOLS = [tool("weather"), tool("tides")]
CONVERSATIONS = {
    "one turn": {"messages": [ASK]},
    "system": {"messages": [SYSTEM, ASK, says("assistant", "Sunny. "), ASK], "enable_thinking": False},
    "no prompt": {"messages": [ASK, says("assistant", "Sunny.")], "add_generation_prompt": False},
    "reasoning": {"messages": [ASK, THINKS, ASK, THINKS], "enable_thinking": True, "reasoning_effort": "low"},
    "inline reasoning": {"messages": [ASK, says("assistant", "<think>\nHm.\n</think>\n\nSunny."), ASK]},
    "tools": {"messages": [SYSTEM, ASK], "tools": TOOLS, "functions": json.dumps(TOOLS), "datetime": "Monday"},
    "tool call": {"messages": [ASK, says("assistant", "", tool_calls=[call(1)]), result(1)], "tools": TOOLS},
    "two calls": {
        "messages": [SYSTEM, ASK, {**THINKS, "tool_calls": [call(1), call(2)]}, result(1), result(2), THINKS, ASK],
        "tools": TOOLS,
    },
    "arguments as text": {
        "messages": [ASK, says("assistant", None, tool_calls=[call(1, json.dumps(ARGUMENTS))]), result(1)],
        "tools": TOOLS,
    },
    "parts": {"messages": [says("system", parts("Be brief.")), says("user", parts("One.", " Two."))]},
    "image": {"messages": [says("user", [{"type": "image"}, *parts("What is it?")])]},
    "translation": {
        "messages": [says("user", [{**parts("Hi")[0], "source_lang_code": "en", "target_lang_code": "de"}])]
    },
    "documents": {"messages": [ASK], "documents": [{"title": "Report", "text": "Sunny.", "doc_id": 1}], "tools": None},
    "out of order": {"messages": [says("assistant", "Hi."), SYSTEM, says("critic", "No.")]},
    "empty": {"messages": []},
}


def variables(conversation):
    return {"add_generation_prompt": True, "bos_token": "<s>", "eos_token": "</s>"} | conversation


def long_conversation():
    """50 tools and 401 messages, of some 100,000 tokens."""
    prose = 'The quick brown fox jumps over the lazy dog, and then "rests" a while.\n' * 21
    messages = [SYSTEM]
    for turn in range(100):
        calls = says("assistant", "", tool_calls=[call(turn)])
        messages += [says("user", prose), calls, result(turn, prose), says("assistant", prose)]
    return variables({"messages": messages, "tools": [tool(f"tool{number}") for number in range(50)]})
