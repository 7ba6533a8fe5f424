"""LiteLLM and lm-eval, as their users call them."""

import json
import os

import pytest
from api import CHECKPOINT, CONTEXT, MODEL, NO_THINKING, REFERENCE, TOOLS, user
from lm_eval_task import evaluate
from programs import DATA, IN_FLOAT32, ON_CPU

# Both would otherwise look things up on the internet as they are imported.
os.environ["LITELLM_LOCAL_MODEL_COST_MAP"] = "True"
os.environ["HF_DATASETS_OFFLINE"] = "1"


@pytest.fixture(scope="module")
def litellm():
    import litellm  # takes seconds

    return litellm


@pytest.mark.parametrize(("provider", "path"), [("hosted_vllm", "/v1"), ("openai", "/v1"), ("anthropic", "")])
def test_litellm_streams_reasoning_and_a_call(litellm, server, provider, path):
    case = REFERENCE["tool_add_thinking"]
    chunks = litellm.completion(
        f"{provider}/{MODEL}",
        case["messages"],
        tools=case["tools"],
        temperature=0,
        stream=True,
        api_base=server.url + path,
        api_key="unused",
    )
    (choice,) = litellm.stream_chunk_builder(list(chunks)).choices
    assert (choice.message.reasoning_content, choice.finish_reason) == ("I should call the add tool.", "tool_calls")
    assert json.loads(choice.message.tool_calls[0].function.arguments) == {"a": 128, "b": 64}


def test_litellm_loops_over_a_tool_and_knows_a_full_context(litellm, server):
    def complete(messages):
        settings = {"api_base": f"{server.url}/v1", "temperature": 0, "extra_body": NO_THINKING}
        return litellm.completion(f"hosted_vllm/{MODEL}", messages, tools=[TOOLS["weather"]], **settings).choices[0]

    messages = user("What is the weather in Oslo?")
    call = complete(messages).message
    messages += [call, {"role": "tool", "tool_call_id": call.tool_calls[0].id, "content": "snowy, 3 degrees"}]
    assert complete(messages).message.content == REFERENCE["tool_answer"]["output_text"]
    with pytest.raises(litellm.ContextWindowExceededError):
        complete(user("a " * CONTEXT))


def test_lm_eval_scores_equal_those_of_its_transformers_back_end(serve):
    expected = json.loads((DATA / "expected/lm_eval.json").read_text())
    # transformers ran in float32. The default's int8 activations move this perplexity by about 1%.
    with serve(CHECKPOINT, *ON_CPU, IN_FLOAT32, "--enable-tokenizer-info-endpoint") as server:
        arguments = {
            "model": str(CHECKPOINT),
            "base_url": f"{server.url}/v1/completions",
            "tokenizer_backend": "remote",
        }
        scores = evaluate("local-completions", arguments | {"batch_size": 4})
    assert scores.pop("perplexity") == pytest.approx(expected["scores"].pop("perplexity"), rel=1e-4)
    assert scores == expected["scores"]
