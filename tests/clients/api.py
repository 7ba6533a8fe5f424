"""What the client tests share: the tiny trained model with transformers' answers, and plain HTTP."""

import json
import time

import httpx
import openai
import pytest
from programs import HYBRID, ON_CPU
from prometheus_client.parser import text_string_to_metric_families

CHECKPOINT = HYBRID
REFERENCE = {case["name"]: case for case in json.loads((CHECKPOINT / "reference.json").read_text())["cases"]}
TOOLS = {tool["function"]["name"]: tool for tool in REFERENCE["tool_add_thinking"]["tools"]}

MODEL = "tiny"
CONTEXT = 4096
TINY = [CHECKPOINT, *ON_CPU, "--served-model-name", MODEL, "alias", "--max-model-len", CONTEXT]
NO_THINKING = {"chat_template_kwargs": {"enable_thinking": False}}
# OpenAI's client warns of every call to /v1/completions.
PLAIN_COMPLETIONS = pytest.mark.filterwarnings("ignore:deprecated:DeprecationWarning")
# Far more work than any test waits for.
ENDLESS = {"prompt": "Once upon a time", "max_tokens": 4000, "ignore_eos": True}


def user(text):
    return [{"role": "user", "content": text}]


def openai_client(server, api_key="unused"):
    return openai.OpenAI(base_url=f"{server.url}/v1", api_key=api_key, max_retries=0, timeout=120)


def http_client(server):
    return httpx.Client(base_url=server.url, timeout=120)


def ok(response):
    assert response.status_code == 200, response.text
    return response.json()


def token_counts(usage):
    """Without the cached tokens, which depend on earlier requests."""
    return usage.model_dump(exclude={"prompt_tokens_details"})


def metric(http, name, **labels):
    families = text_string_to_metric_families(http.get("/metrics").text)
    samples = [sample for family in families for sample in family.samples if sample.name == f"vllm:{name}"]
    (value,) = (sample.value for sample in samples if labels.items() <= sample.labels.items())
    return value


def wait_until(condition):
    deadline = time.monotonic() + 60
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.005)
