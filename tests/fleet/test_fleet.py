"""Several servers or replicas as one service: the real vllm-router, KV events, and rendering for a router."""

import contextlib
import json
import random
import re
import socket
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import httpx
import msgpack
import pytest
import zmq
from api import MODEL, NO_THINKING, REFERENCE, TINY, http_client, metric, ok, user, wait_until
from programs import DENSE, HYBRID, ON_CPU, refusal

BLOCK = 64


def free_port():
    with socket.create_server(("127.0.0.1", 0)) as listener:
        return listener.getsockname()[1]


def random_tokens(seed, count):
    return random.Random(seed).choices(range(2000), k=count)


def cached_tokens(reply):
    return reply["usage"]["prompt_tokens_details"]["cached_tokens"]


def complete(http, prompt, **fields):
    return ok(http.post("/v1/completions", json={"prompt": prompt, "max_tokens": 1, "temperature": 0} | fields))


def converse(http, topic):
    """Three turns. Each after the first must find all but the end of the last one's prompt in the cache."""
    messages, known = user(f"{topic} " * 100), 0
    for turn in range(3):
        body = {"model": MODEL, "messages": messages, "max_tokens": 4, "temperature": 0} | NO_THINKING
        reply = ok(http.post("/v1/chat/completions", json=body, headers={"X-Session-ID": topic}))
        assert cached_tokens(reply) >= known - 16
        known = reply["usage"]["prompt_tokens"]
        messages += [
            {"role": "assistant", "content": reply["choices"][0]["message"]["content"]},
            *user(f"Go on {turn}"),
        ]


TOPICS = [f"{letter}{letter}fox" for letter in "abcdefghijklmnop"]


@contextlib.contextmanager
def router_before(servers, *policy):
    port = free_port()
    flags = f"--host 127.0.0.1 --port {port} --prometheus-host 127.0.0.1 --prometheus-port {free_port()}"
    flags += " --worker-startup-check-interval 1 --log-level warning --worker-urls"
    urls = [server.url for server in servers]
    command = [sys.executable, "-m", "vllm_router.launch_router", *flags.split(), *urls, "--policy", *policy]

    def ready():
        assert process.poll() is None
        with contextlib.suppress(httpx.TransportError):
            return http.get("/health").status_code == 200

    with subprocess.Popen(command) as process, httpx.Client(base_url=f"http://127.0.0.1:{port}", timeout=120) as http:
        try:
            wait_until(ready)
            yield http
        finally:
            process.kill()


def test_behind_vllm_router_conversations_keep_their_cache_and_outlive_a_server(serve):
    flags = [*TINY, "--max-num-seqs=1"]
    with (
        serve(*TINY) as first,
        serve(*flags, status=None) as second,
        router_before([first, second], "consistent_hash") as http,
        http_client(first) as to_first,
        http_client(second) as to_second,
        ThreadPoolExecutor(len(TOPICS)) as pool,
    ):
        for topic in TOPICS:
            converse(http, topic)
        assert all(metric(direct, "prefix_cache_hits_total") > 0 for direct in (to_first, to_second))

        # Its only slot is taken, so the requests that come to it wait there.
        endless = {"prompt": "Once", "max_tokens": 4000, "n": 100, "ignore_eos": True, "stream": True}
        with to_second.stream("POST", "/v1/completions", json=endless):
            waiting = metric(to_second, "num_requests_waiting") + metric(to_second, "num_requests_running")
            body = {"model": MODEL, "prompt": "Once upon a time", "max_tokens": 4}
            posts = [pool.submit(http.post, "/v1/completions", json=body, headers={"X-Session-ID": t}) for t in TOPICS]
            wait_until(lambda: metric(to_second, "num_requests_waiting") > waiting)
            second.process.kill()
        assert all(ok(post.result())["usage"]["completion_tokens"] == 4 for post in posts)


@pytest.mark.parametrize("split", ["-dp=2", "-dp=2 -tp=2"])
def test_replicas_share_the_work_and_keep_their_conversations(serve, split):
    with serve(*TINY, *split.split()) as server, http_client(server) as http, ThreadPoolExecutor(2) as pool:
        list(pool.map(lambda topic: converse(http, topic), TOPICS[:4]))
        case = REFERENCE["tool_add_thinking"]
        replies = [complete(http, case["prompt_ids"], max_tokens=8, return_token_ids=True, cache_salt=s) for s in "ab"]
        assert all(reply["choices"][0]["token_ids"] == case["output_ids"][:8] for reply in replies)
        assert metric(http, "request_success_total", finished_reason="length") > 0
        assert metric(http, "num_requests_running") == 0


class Index:
    """What a router makes of the events."""

    def __init__(self, endpoint):
        self.socket = zmq.Context.instance().socket(zmq.DEALER)
        self.socket.linger, self.socket.rcvtimeo = 0, 60_000
        self.socket.connect(endpoint)
        self.prefixes, self.batches, self.removed, self.replicas = {}, 0, 0, set()

    def catch_up(self):
        self.socket.send_multipart([b"", self.batches.to_bytes(8, "big")])
        while (frames := self.socket.recv_multipart())[2] != b"\xff" * 8:
            assert frames[:3] == [b"", b"kv@test", self.batches.to_bytes(8, "big")]
            self.batches += 1
            _, events, replica = msgpack.unpackb(frames[3])
            self.replicas.add(replica)
            for event in events:
                self.apply(event)
        return set(self.prefixes.values())

    def apply(self, event):
        if event["type"] == "AllBlocksCleared":
            self.prefixes.clear()
        elif event["type"] == "BlockRemoved":
            self.removed += len([self.prefixes.pop(block) for block in event["block_hashes"]])
        else:
            assert (event["type"], event["block_size"], event["medium"]) == ("BlockStored", BLOCK, "GPU")
            assert len(event["token_ids"]) == BLOCK * len(event["block_hashes"])
            before = () if event["parent_block_hash"] is None else self.prefixes[event["parent_block_hash"]]
            for i, block in enumerate(event["block_hashes"]):
                assert block not in self.prefixes
                self.prefixes[block] = (*before, *event["token_ids"][: (i + 1) * BLOCK])


def events_flag(**config):
    return "--kv-events-config=" + json.dumps({"enable_kv_cache_events": True, "topic": "kv@test"} | config)


@pytest.mark.parametrize(
    ("model", "memory"), [(DENSE, "4M"), (HYBRID, "4M"), (HYBRID, "40M")], ids=["dense", "few pages", "few snapshots"]
)
def test_events_announce_what_the_cache_serves(serve, model, memory, tmp_path):
    replay = f"ipc://{tmp_path}/replay"
    small = ["--max-model-len=512", "--max-num-seqs=1", f"--kv-cache-memory-bytes={memory}"]
    with (
        serve(
            model, *ON_CPU, *small, events_flag(endpoint=f"ipc://{tmp_path}/events", replay_endpoint=replay)
        ) as server,
        http_client(server) as http,
    ):
        index = Index(replay)
        complete(http, random_tokens("secret", 200), cache_salt="mine")
        prompts = [random_tokens(i % 3, 70) + random_tokens(10 + i, 100 + 7 * i) for i in range(24)]
        for prompt in prompts:
            complete(http, prompt)
        wait_until(lambda: tuple(prompts[-1][: len(prompts[-1]) // BLOCK * BLOCK]) in index.catch_up())
        announced = index.catch_up()
        assert index.removed > 0
        assert all(any(prefix == tuple(prompt[: len(prefix)]) for prompt in prompts) for prefix in announced)

        # A probe changes the cache, so each is held against the events up to then.
        for prompt in prompts[::-3]:
            promised = max((len(p) for p in index.catch_up() if p == tuple(prompt[: len(p)])), default=0)
            served = cached_tokens(complete(http, [*prompt, 5]))
            # Prompts share their first block, and without a snapshot there it only leads to others.
            assert served // BLOCK * BLOCK == promised or (model == HYBRID and (served, promised) == (0, BLOCK))
            wait_until(lambda p=prompt: tuple(p[: len(p) // BLOCK * BLOCK]) in index.catch_up())

        ok(http.post("/reset_prefix_cache"))
        wait_until(lambda: not index.catch_up())


def test_vllm_router_follows_the_events_to_a_cache_that_it_did_not_fill(serve):
    with contextlib.ExitStack() as stack:
        servers = [
            stack.enter_context(serve(*TINY, events_flag(endpoint="tcp://127.0.0.1:*", topic=""))) for _ in range(2)
        ]
        endpoints = [re.search(r"KV events at (\S+)", server.log())[1] for server in servers]
        direct = [stack.enter_context(http_client(server)) for server in servers]
        sources = [f"--kv-event-source={server.url}={end}" for server, end in zip(servers, endpoints, strict=True)]
        policy = ["kv_aware", f"--kv-event-block-size={BLOCK}", f"--kv-event-model={MODEL}", *sources]
        http = stack.enter_context(router_before(servers, *policy))
        # The first rounds may come before it has subscribed.
        for attempt in range(5):
            places = random.Random(attempt).choices(direct, k=16)
            prompts = [random_tokens(f"{attempt} {i}", 2 * BLOCK + 5) for i in range(len(places))]
            for place, prompt in zip(places, prompts, strict=True):
                complete(place, prompt)
            if all(cached_tokens(complete(http, [*prompt, 5], model=MODEL)) > 0 for prompt in prompts):
                return
        pytest.fail("requests went to the server without their prefix")


def test_each_replica_calls_the_router_on_its_own_port(serve):
    with contextlib.ExitStack() as stack:
        subscribers = [stack.enter_context(zmq.Context.instance().socket(zmq.SUB)) for _ in range(2)]
        while True:
            port = free_port()
            with contextlib.suppress(zmq.ZMQError):
                for i, subscriber in enumerate(subscribers):
                    subscriber.bind(f"tcp://127.0.0.1:{port + i}")
                break
        for subscriber in subscribers:
            subscriber.subscribe("kv@")
        server = stack.enter_context(serve(*TINY, "-dp=2", events_flag(endpoint=f"tcp://127.0.0.1:{port}")))
        http = stack.enter_context(http_client(server))
        sent = []
        for replica, subscriber in enumerate(subscribers):
            while not subscriber.poll(50):
                assert len(sent) < 200
                sent.append(random_tokens(len(sent), BLOCK + 5))
                complete(http, sent[-1])
            topic, number, payload = subscriber.recv_multipart()
            _, events, rank = msgpack.unpackb(payload)
            assert (topic, len(number), rank) == (b"kv@test", 8, replica)
            assert events[0]["token_ids"] in [prompt[:BLOCK] for prompt in sent]


@pytest.mark.parametrize(
    ("flag", "message"),
    [
        (events_flag(endpont="ipc://x"), "the key 'endpont' is not supported"),
        (events_flag(hwm=-1), "hwm must be a count"),
        (events_flag(publisher="kafka"), "the publisher must be zmq or null"),
        (events_flag(endpoint="ipc:///no/such/folder/events"), "cannot listen at ipc:///no/such/folder/events"),
        ("--kv-events-config=[]", "takes a JSON object"),
    ],
)
def test_bad_event_configs_are_refused(flag, message):
    assert message in refusal("serve", DENSE, *ON_CPU, "--port=0", flag)


def test_rendering_gives_the_tokens_that_a_request_would_have(serve):
    case = REFERENCE["tool_add_thinking"]
    with serve(*TINY, "--enable-scale-out") as server, http_client(server) as http:
        body = {"messages": case["messages"], "tools": case["tools"], "max_tokens": 7, "temperature": 0.5}
        body["chat_template_kwargs"] = case["chat_template_kwargs"]
        rendered = ok(http.post("/v1/chat/completions/render", json=body))
        assert rendered["token_ids"] == case["prompt_ids"]
        assert (rendered["sampling_params"]["max_tokens"], rendered["sampling_params"]["temperature"]) == (7, 0.5)
        text = ok(http.post("/detokenize", json={"tokens": case["prompt_ids"]}))["prompt"]
        listed = ok(http.post("/v1/completions/render", json={"prompt": [text, [5, 6]]}))
        assert [request["token_ids"] for request in listed] == [case["prompt_ids"], [5, 6]]
        assert http.post("/v1/chat/completions/render", json={"messages": 3}).status_code == 400
        assert metric(http, "prompt_tokens_total") == 0
