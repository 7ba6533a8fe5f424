"""Access, metrics, cancellation, the queue and shutdown."""

import contextlib
import json
import select
import signal
import socket
from urllib.parse import urlsplit

import httpx
import openai
import pytest
from api import (
    CHECKPOINT,
    CONTEXT,
    ENDLESS,
    MODEL,
    PLAIN_COMPLETIONS,
    TINY,
    http_client,
    metric,
    ok,
    openai_client,
    user,
    wait_until,
)
from programs import ON_CPU

pytestmark = PLAIN_COMPLETIONS

SHORT = {"prompt": "Monday,", "max_tokens": 3}
GUARDED = [
    "/v1/models",
    "/version",
    "/load",
    "/v1/chat/completions",
    "/v1/completions",
    "/v1/responses",
    "/v1/messages",
]
GUARDED += [
    "/tokenizer_info",
    "/v1/messages/count_tokens",
    "/tokenize",
    "/detokenize",
    "/unknown",
    "/health/../v1/models",
]


@contextlib.contextmanager
def posted(server, body, version="1.1"):
    """A socket on which a completion has been asked for."""
    address = urlsplit(server.url)
    text = json.dumps(body)
    with socket.create_connection((address.hostname, address.port)) as connection:
        connection.sendall(f"POST /v1/completions HTTP/{version}\r\nContent-Length: {len(text)}\r\n\r\n{text}".encode())
        yield connection


def test_what_the_server_says_about_itself(server, client, http):
    cards = client.models.list().data
    assert [(card.id, card.root, card.max_model_len) for card in cards] == [
        (name, str(CHECKPOINT), CONTEXT) for name in (MODEL, "alias")
    ]
    assert {ask(path).status_code for ask in (http.get, http.head) for path in ("/health", "/ping")} == {200}
    assert ok(http.get("/version"))["version"].startswith("0.")
    assert "--host 0.0.0.0" in server.log()


def test_a_key_guards_all_but_health_and_metrics(serve):
    with serve(*TINY, "--api-key", "first", "s3cret", env={"VLLM_LOGGING_LEVEL": "DEBUG"}) as server:
        http = http_client(server)
        assert {ask(path).status_code for ask in (http.get, http.post) for path in GUARDED} == {401}
        assert {http.get(path).status_code for path in ("/health", "/ping", "/metrics")} == {200}
        for wrong in ("s3cre", "s3crets3cret", "S3CRET"):
            with pytest.raises(openai.AuthenticationError):
                openai_client(server, wrong).models.list()
        openai_client(server, "s3cret").completions.create(model=MODEL, **SHORT)
        ok(http.get("/v1/models", headers={"x-api-key": "first", "Host": "proxy.example"}))
        assert "/v1/completions" in server.log()
        assert "s3cret" not in server.log()
        assert "Monday" not in server.log()


def test_web_pages_are_kept_out_by_default(http):
    for headers, flag in (({"Host": "page.example"}, "--allowed-hosts"), ({"Origin": "null"}, "--allowed-origins")):
        for response in (http.post("/v1/completions", json=SHORT, headers=headers), http.options("/", headers=headers)):
            assert response.status_code == 403
            assert flag in response.json()["error"]["message"]
            assert "access-control-allow-origin" not in response.headers
    assert http.get("/health", headers={"Host": "localhost.page.example"}).status_code == 403
    assert {http.get("/health", headers={"Host": host}).status_code for host in ("LocalHost:1", "[::1]")} == {200}


def test_origins_and_hosts_can_be_allowed(serve):
    origin = {"Origin": "https://page.example"}
    flags = ["--allowed-origins", '["https://Page.example/"]', "--allowed-hosts", "box.example", "--api-key", "key"]
    with serve(*TINY, *flags) as server:
        http = http_client(server)
        preflight = http.options("/v1/completions", headers=origin | {"Access-Control-Request-Headers": "x-api-key"})
        assert (preflight.status_code, preflight.headers["access-control-allow-headers"]) == (200, "x-api-key")
        reply = http.get("/v1/models", headers=origin | {"x-api-key": "key", "Host": "box.example:8000"})
        assert (reply.status_code, reply.headers["access-control-allow-origin"]) == (200, origin["Origin"])
        for other in ({"Origin": "https://page.example.org"}, {"Host": "other.example"}):
            assert http.get("/health", headers=other).status_code == 403


def test_the_client_is_told_that_there_is_no_web_search(http):
    body = {"input": "Hi", "max_output_tokens": 1}
    response = http.post("/v1/responses", json=body | {"tools": [{"type": "web_search"}]})
    assert (response.headers["sluice-ignored"], ok(response)["tools"]) == ("web_search", [])
    assert "sluice-ignored" not in http.post("/v1/responses", json=body).headers


def test_flags_that_shape_requests_and_replies(serve, http):
    flags = "--root-path /llm/ --enable-log-requests --enable-per-request-metrics --enable-force-include-usage"
    body = {"prompt": "A secret", "max_tokens": 5, "ignore_eos": True, "request_id": "mine"}
    with serve(*TINY, *flags.split(), "--trust-request-chat-template") as server:
        flagged = http_client(server)
        timing = ok(flagged.post("/llm/v1/completions", json=body))["metrics"]
        assert timing["generation_time_ms"] == pytest.approx(4 * timing["mean_itl_ms"], rel=1e-3)
        assert "request mine: POST" in server.log() and "secret" not in server.log()
        assert '"usage"' in flagged.post("/v1/completions", json=body | {"stream": True}).text

        chat = {"messages": user("Hi"), "max_tokens": 1, "return_prompt_text": True}
        reply = flagged.post("/v1/chat/completions", json=chat | {"chat_template": "<{{ messages[0].content }}>"})
        assert ok(reply)["prompt_text"] == "<Hi>"
        assert flagged.post("/v1/chat/completions", json=chat | {"chat_template": "{% if"}).status_code == 400
    assert "metrics" not in ok(http.post("/v1/completions", json=body))
    assert http.get("/llm/health").status_code == 404


def test_the_servers_seed_repeats_a_run_of_unseeded_requests(serve):
    def run():
        with serve(*TINY, "--seed", 3) as server:
            body = ENDLESS | {"max_tokens": 20, "temperature": 5}
            return [ok(http_client(server).post("/v1/completions", json=body))["choices"][0]["text"] for _ in range(2)]

    first = run()
    assert first == run() and first[0] != first[1]


def test_queued_tokens_are_bounded(serve):
    with serve(*TINY, "--max-num-seqs", 1, "--max-num-queued-tokens", 50) as server:
        http = http_client(server)
        with posted(server, ENDLESS | {"n": 64}):
            wait_until(lambda: metric(http, "generation_tokens_total") > 1)
            with posted(server, {"prompt": [1] * 50}):
                wait_until(lambda: ok(http.get("/load"))["server_load"] == 65)
                assert http.post("/v1/completions", json={"prompt": "Hi"}).status_code == 429
        wait_until(lambda: http.post("/v1/completions", json={"prompt": "Hi"}).status_code == 200)


def test_the_operators_max_new_tokens_limits_every_request(serve):
    with serve(*TINY, "--override-generation-config", '{"max_new_tokens": 5}') as server:
        replies = [ok(http_client(server).post("/v1/completions", json=ENDLESS | {"max_tokens": n})) for n in (3, 9)]
    assert [reply["usage"]["completion_tokens"] for reply in replies] == [3, 5]


def test_tokenizer_info_is_behind_its_flag(serve, http):
    refused = http.get("/tokenizer_info")
    assert refused.status_code == 404
    assert "--enable-tokenizer-info-endpoint" in refused.text
    with serve(*TINY, "--enable-tokenizer-info-endpoint") as server:
        info = ok(http_client(server).get("/tokenizer_info"))
    config = json.loads((CHECKPOINT / "tokenizer_config.json").read_text())
    assert info == config | {"chat_template": (CHECKPOINT / "chat_template.jinja").read_text()}


def test_request_ids(http):
    def ids(body=SHORT, **headers):
        response = http.post("/v1/completions", json=body, headers=headers)
        assert ok(response)["id"] == "cmpl-" + response.headers["x-request-id"]
        return response.headers["x-request-id"]

    assert ids() != ids()
    assert ids(**{"X-Request-Id": 'trace"1'}) == 'trace"1'
    assert ids(SHORT | {"request_id": "mine"}) == "mine"


# Series in the queries of vLLM's Grafana dashboard.
DASHBOARD = """
e2e_request_latency_seconds_bucket e2e_request_latency_seconds_sum e2e_request_latency_seconds_count
inter_token_latency_seconds_bucket inter_token_latency_seconds_sum inter_token_latency_seconds_count
time_to_first_token_seconds_bucket time_to_first_token_seconds_sum time_to_first_token_seconds_count
request_time_per_output_token_seconds_bucket request_time_per_output_token_seconds_sum
prompt_tokens_total generation_tokens_total num_requests_running num_requests_waiting kv_cache_usage_perc
request_prompt_tokens_bucket request_generation_tokens_bucket request_success_total request_queue_time_seconds_sum
request_prefill_time_seconds_sum request_decode_time_seconds_sum request_max_num_generation_tokens_sum
""".split()  # noqa: SIM905


def test_metrics_count_what_was_served(serve):
    name = 'a "quoted"\\name'
    with serve(CHECKPOINT, *ON_CPU, "--served-model-name", name, "--speculative-config", "none") as server:
        http = http_client(server)
        ok(http.post("/v1/completions", json={"prompt": [5, 6, 7], "max_tokens": 4, "n": 2, "ignore_eos": True}))
        assert metric(http, "prompt_tokens_total", model_name=name, engine="0") == 6
        assert metric(http, "generation_tokens_total") == metric(http, "request_generation_tokens_sum") == 8
        assert metric(http, "request_success_total", finished_reason="length") == 2
        assert metric(http, "time_to_first_token_seconds_count") == 2
        assert metric(http, "inter_token_latency_seconds_bucket", le="+Inf") == 6
        assert [metric(http, "request_prompt_tokens_bucket", le=bound) for bound in ("2", "5")] == [0, 2]
        assert metric(http, "cache_config_info", block_size="64") == 1
        assert metric(http, "request_max_num_generation_tokens_sum") == 4
        assert metric(http, "request_params_max_tokens_sum") == 8
        assert 3 <= metric(http, "request_prefill_kv_computed_tokens_sum") <= 6
        stages = [metric(http, f"request_{stage}_time_seconds_sum") for stage in ("prefill", "decode", "inference")]
        assert stages[0] + stages[1] == pytest.approx(stages[2])
        for queried in DASHBOARD:
            assert f"\nvllm:{queried}{{" in http.get("/metrics").text


@pytest.mark.parametrize("stream", [False, True])
def test_a_client_that_leaves_frees_everything_whether_running_or_queued(serve, stream):
    with serve(*TINY, "--max-num-seqs", 1) as server:
        http = http_client(server)
        with posted(server, ENDLESS | {"n": 64, "stream": stream}):
            wait_until(lambda: metric(http, "generation_tokens_total") > 5)
            assert metric(http, "kv_cache_usage_perc") > 0
            assert metric(http, "num_requests_waiting") > 0
        gauges = ("num_requests_running", "num_requests_waiting", "kv_cache_usage_perc")
        wait_until(lambda: not any(metric(http, gauge) for gauge in gauges))
        assert metric(http, "request_success_total", finished_reason="abort") > 60
        assert metric(http, "generation_tokens_total") < 4 * ENDLESS["max_tokens"]


def test_a_stop_string_or_a_refusal_ends_the_engines_work_too(http):
    before = metric(http, "generation_tokens_total")
    ok(http.post("/v1/completions", json=ENDLESS | {"stop": " "}))
    assert http.post("/v1/completions", json=ENDLESS | {"prompt": [[5], [999999]]}).status_code == 400
    wait_until(lambda: metric(http, "num_requests_running") + metric(http, "num_requests_waiting") == 0)
    assert metric(http, "generation_tokens_total") - before < ENDLESS["max_tokens"]


def test_a_full_queue_answers_429(serve):
    with serve(*TINY, "--max-num-queued-reqs", 64) as server:
        http = http_client(server)
        with posted(server, ENDLESS | {"n": 64}):
            wait_until(lambda: ok(http.get("/load")) == {"server_load": 64})
            refused = http.post("/v1/completions", json=SHORT)
            assert (refused.status_code, refused.headers["retry-after"]) == (429, "1")
            ok(http.post("/tokenize", json=SHORT))
        wait_until(lambda: ok(http.get("/load")) == {"server_load": 0})
        ok(http.post("/v1/completions", json=SHORT))


def test_slow_grammars_hold_up_neither_other_grammars_nor_shutdown(serve):
    def slow(number):
        """Takes about half a minute of a core."""
        classes = range(0x100 + 400 * number, 0x100 + 400 * (number + 1))
        return SHORT | {"guided_regex": "".join(f"[^\\u{code:04x}]{{0,100}}" for code in classes)}

    with serve(*TINY, "--shutdown-timeout", 600) as server, contextlib.ExitStack() as stack:
        http = http_client(server)
        quick = SHORT | {"guided_choice": ["yes"]}
        # Requests with the same grammar share a compilation.
        waiting = [stack.enter_context(posted(server, slow(number % 8))) for number in range(24)]
        assert ok(http.post("/v1/completions", json=quick))["choices"][0]["text"] == "yes"
        assert select.select(waiting, [], [], 0)[0] == []

        waiting += [stack.enter_context(posted(server, slow(number))) for number in range(8, 17)]
        (refused,) = select.select(waiting, [], [], 60)[0]
        assert refused.recv(100).startswith(b"HTTP/1.1 429")
        assert "16 other grammars" in http.post("/v1/completions", json=SHORT | {"guided_choice": ["no"]}).text
        ok(http.post("/v1/completions", json=quick))


def test_an_http_1_0_proxy_gets_a_stream_without_chunks(server):
    with posted(server, SHORT | {"stream": True}, version="1.0") as connection:
        body = connection.makefile("rb").read().partition(b"\r\n\r\n")[2]
    *events, done, rest = body.split(b"\n\n")
    assert ({event[:7] for event in events}, done, rest) == ({b"data: {"}, b"data: [DONE]", b"")


def test_a_signal_lets_running_requests_finish(serve):
    with serve(*TINY) as server:
        stream = openai_client(server).completions.create(
            model=MODEL, prompt="Once", max_tokens=200, stream=True, extra_body={"ignore_eos": True}
        )
        server.process.terminate()
        assert list(stream)[-1].choices[0].finish_reason == "length"
        assert server.process.wait(timeout=20) == 0


def test_a_second_signal_ends_them(serve):
    with serve(*TINY, "--shutdown-timeout", 600) as server, posted(server, ENDLESS | {"n": 128}):
        http = http_client(server)
        wait_until(lambda: ok(http.get("/load"))["server_load"] > 0)
        server.process.send_signal(signal.SIGINT)
        wait_until(lambda: "Signal again" in server.log())
        with pytest.raises(httpx.TransportError):
            http.get("/health")
        server.process.send_signal(signal.SIGINT)
        assert server.process.wait(timeout=20) == 0
