"""200 clients mix every API with grammars, images, cancellations, slow reading and bad requests, in a small cache.

SOAK_SECONDS sets how long, and SLUICE_TEST_DEVICE=cuda where. `pytest -s` shows the figures.
"""

import json
import os
import random
import re
import time
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import httpx
from pictures import data_url, file_of, picture
from programs import HYBRID, sanitized

SECONDS = float(os.environ.get("SOAK_SECONDS", 60))
CLIENTS, CONTEXT = 200, 1024
MOST_GROWTH_MIB = 32  # in the second half
FLAGS = ["--device", os.environ.get("SLUICE_TEST_DEVICE", "cpu"), "--max-model-len", CONTEXT]
FLAGS += ["--max-num-seqs=48", "--kv-cache-memory-bytes=5M", "--served-model-name=tiny"]

# transformers' replies, where no rounding can change a token.
CLEAR = [case for case in json.loads((HYBRID / "reference.json").read_text())["cases"] if min(case["margin"]) > 3]
CHATS = [
    case
    for case in CLEAR
    if case.get("chat_template_kwargs") == {"enable_thinking": False}
    and not case.get("tools")
    and case["finish_reason"] == "stop"
]
IMAGES = [data_url(file_of(picture(40 + 9 * seed, 64, seed))) for seed in range(12)]
CHAT, COMPLETIONS = "/v1/chat/completions", "/v1/completions"
GREEDY = {"model": "tiny", "temperature": 0, "chat_template_kwargs": {"enable_thinking": False}}


def ok(response):
    assert response.status_code == 200, response.text
    return response.json()


def events(response):
    assert response.status_code == 200
    return (json.loads(line[6:]) for line in response.iter_lines() if line.startswith("data: {"))


def completion(http, rng):
    case = rng.choice(CLEAR)
    body = {"prompt": case["prompt_ids"], "max_tokens": len(case["output_ids"]), "return_token_ids": True}
    reply = ok(http.post(COMPLETIONS, json=body | {"temperature": 0, "n": rng.choice([1, 1, 2])}))
    assert all(choice["token_ids"] == case["output_ids"] for choice in reply["choices"])


def long_replies(http, rng):
    """Together they outgrow the cache."""
    case, length = rng.choice(CLEAR), rng.randint(260, 300)
    body = {"prompt": case["prompt_ids"], "max_tokens": length, "ignore_eos": True, "return_token_ids": True}
    for choice in ok(http.post(COMPLETIONS, json=body | {"temperature": 0, "n": 6}))["choices"]:
        assert choice["token_ids"][: len(case["output_ids"])] == case["output_ids"]
        assert len(choice["token_ids"]) == length


def slow_reader(http, rng):
    case, text = rng.choice(CHATS), ""
    with http.stream("POST", CHAT, json=GREEDY | {"messages": case["messages"], "stream": True}) as response:
        for event in events(response):
            text += event["choices"][0]["delta"].get("content") or ""
            time.sleep(rng.random() / 10)
    assert text == case["output_text"]


def anthropic(http, rng):
    case = rng.choice(CHATS)
    body = {"model": "tiny", "temperature": 0, "max_tokens": 64, "thinking": {"type": "disabled"}}
    reply = ok(http.post("/v1/messages", json=body | {"messages": case["messages"]}))
    assert reply["content"][-1]["text"] == case["output_text"]


def responses(http, rng):
    case = rng.choice(CHATS)
    reply = ok(http.post("/v1/responses", json=GREEDY | {"input": case["messages"], "store": False}))
    assert reply["output"][-1]["content"][0]["text"] == case["output_text"]


def grammar(http, rng):
    pattern = f"[a-f]{{{rng.randint(1, 9)}}}-[0-9]{{3}}"
    body = {"prompt": "Once upon a time", "max_tokens": 20, "structured_outputs": {"regex": pattern}}
    assert re.fullmatch(pattern, ok(http.post(COMPLETIONS, json=body))["choices"][0]["text"])


def image(http, rng):
    content = [{"type": "image_url", "image_url": {"url": rng.choice(IMAGES)}}, {"type": "text", "text": "What?"}]
    body = GREEDY | {"messages": [{"role": "user", "content": content}], "max_tokens": 4, "ignore_eos": True}
    assert ok(http.post(CHAT, json=body))["usage"]["completion_tokens"] == 4


def cancellation(http, rng):
    prompt = [rng.randrange(2000) for _ in range(rng.randint(1, 300))]
    body = {"prompt": prompt, "max_tokens": 700, "ignore_eos": True, "stream": True}
    with http.stream("POST", COMPLETIONS, json=body) as response:
        for _ in zip(range(rng.randint(0, 40)), events(response), strict=False):
            pass


def bad_request(http, rng):
    path, body = rng.choice(
        [
            (CHAT, '{"messages": '),
            (CHAT, json.dumps({"messages": [{"role": "user", "content": "Hi"}], "temperature": -1})),
            (COMPLETIONS, json.dumps({"prompt": [1] * (CONTEXT + 1)})),
            (COMPLETIONS, json.dumps({"prompt": "Hi", "structured_outputs": {"regex": "(["}})),
            ("/v1/messages", "[]"),
        ]
    )
    assert http.post(path, content=body, headers={"content-type": "application/json"}).status_code == 400


KINDS = [completion, slow_reader, anthropic, responses, grammar, image, cancellation, bad_request] * 6 + [long_replies]


def client(url, seed, deadline):
    rng, done = random.Random(seed), Counter()
    # Each request has a connection of its own, so that none meets the server closing an idle one.
    with httpx.Client(
        base_url=url, timeout=600, verify=False, limits=httpx.Limits(max_keepalive_connections=0)
    ) as http:
        while time.monotonic() < deadline:
            kind = rng.choice(KINDS)
            kind(http, rng)
            done[kind.__name__] += 1
    return done


def metric(url, name):
    return float(re.search(rf"^vllm:{name}{{.*}} (\S+)$", httpx.get(f"{url}/metrics").text, re.MULTILINE)[1])


def resident_mib(process):
    return int(re.search(r"VmRSS:\s+(\d+)", Path(f"/proc/{process.pid}/status").read_text())[1]) // 1024


def test_nothing_fails_and_nothing_is_left(serve):
    with serve(HYBRID, *FLAGS) as server, ThreadPoolExecutor(CLIENTS) as pool:
        deadline = time.monotonic() + SECONDS
        clients = pool.map(client, [server.url] * CLIENTS, range(CLIENTS), [deadline] * CLIENTS)
        resident = []
        for _ in range(4):
            time.sleep(SECONDS / 4)
            resident.append(resident_mib(server.process))
        done = sum(clients, Counter())
        print(f"\n{sum(done.values())} requests: {dict(done)}; MiB resident after each quarter: {resident}")
        preemptions = metric(server.url, "num_preemptions_total")
        print(f"{preemptions:.0f} preemptions")
        assert preemptions > 0
        assert resident[3] - resident[1] <= MOST_GROWTH_MIB or sanitized()  # ASan holds on to freed memory
        assert len(done) == len(set(KINDS))

        def left():
            names = ["num_requests_running", "num_requests_waiting", "kv_cache_usage_perc"]
            names += ["prefix_cache_pages", "prefix_cache_snapshots"]
            httpx.post(f"{server.url}/reset_prefix_cache").raise_for_status()
            return {name: value for name in names if (value := metric(server.url, name))}

        # The last cancellations may still be on their way.
        for _ in range(100):
            if not left():
                break
            time.sleep(0.1)
        assert left() == {}
