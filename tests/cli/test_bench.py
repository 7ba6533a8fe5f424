"""`sluice bench` against a server of its own, against a plain OpenAI-style mock, and as a profiler."""

import contextlib
import itertools
import json
import socket
import threading
import time
from http.server import BaseHTTPRequestHandler, HTTPServer, ThreadingHTTPServer

import pytest
from programs import CHECKPOINTS, HYBRID, ON_CPU, refusal, sluice

SMALL = ["--prompt-tokens=20", "--output-tokens=6", "--requests=5", "--concurrency=2", "--steps=4", "--repeats=2"]


class Mock(BaseHTTPRequestHandler):
    """Sends a token an event, without ids, as the OpenAI API does."""

    protocol_version = "HTTP/1.1"

    def do_GET(self):
        self.reply(200, [b'{"data": [{"id": "mock"}]}'])

    def do_POST(self):
        body = json.loads(self.rfile.read(int(self.headers["Content-Length"])))
        self.server.requests.append({**body, "path": self.path, "key": self.headers["Authorization"]})
        if body["model"] == "mock":
            self.reply(200, self.events(min(body["max_tokens"], self.server.most_tokens)))
        else:
            self.reply(404, [b'{"error":\n"no such model"}'])

    def events(self, count):
        for _ in range(count):
            yield from (b': ping\r\n\r\ndata: {"choices": [{"te', b'xt": "a"}]}\r\n\r\n')
            time.sleep(0.002)
        if self.server.awaits_hang_up:
            self.rfile.read()
        yield b"data: [DONE]\r\n\r\n"

    def reply(self, status, chunks):
        self.send_response(status)
        self.send_header("Transfer-Encoding", "chunked")
        self.send_header("Connection", "close")
        self.end_headers()
        with contextlib.suppress(ConnectionError):
            for chunk in itertools.chain(chunks, [b""]):
                self.wfile.write(b"%x\r\n%s\r\n" % (len(chunk), chunk))

    def log_message(self, *_):
        pass


@contextlib.contextmanager
def mock_server(kind=ThreadingHTTPServer, most_tokens=10_000, awaits_hang_up=False):
    with kind(("127.0.0.1", 0), Mock) as server:
        server.requests, server.most_tokens, server.awaits_hang_up = [], most_tokens, awaits_hang_up
        server.url = f"http://127.0.0.1:{server.server_port}"
        threading.Thread(target=server.serve_forever, args=(0.01,)).start()
        try:
            yield server
        finally:
            server.shutdown()


def test_a_server_of_its_own_gives_every_measure():
    measures = "--measure=decode-1,decode-3,mtp3-2,json-2,prefill-70,stall-600,serve,sweep-3,busy-2"
    run = sluice("bench", HYBRID, *ON_CPU, *SMALL, "--max-model-len=2K", measures, "--json")
    results = json.loads(run.stdout)
    units = {"start": "s", "prefill-70": "ms", "stall-600": "ms", "busy-2": "%"}
    units |= dict.fromkeys(["decode-1", "decode-3", "mtp3-2", "json-2"], "ms/step")
    units |= dict.fromkeys(["serve", "serve-1", "serve-2", "serve-3"], "tokens/s")
    assert {name: result["unit"] for name, result in results.items()} == units
    assert all(result["value"] > 0 for result in results.values())
    assert run.stderr.count("context 2048") == 3  # a server without drafts, one with, and one without again
    assert "tokens_per_second" not in results["mtp3-2"]
    assert results["decode-1"]["first_token_ms"] > 0
    assert "first_token_ms" not in results["decode-3"]


def test_an_agents_turn_computes_what_it_adds_and_the_last_token_of_the_reply():
    def computed(*flags):
        run = sluice("bench", HYBRID, *ON_CPU, *SMALL, "--measure=agent-300", "--turn-tokens=30", "--json", *flags)
        return json.loads(run.stdout)["agent-300"]["computed_tokens"]

    assert computed() == 31
    assert computed("--no-enable-prefix-caching") == 300 + 3 * (16 + 30)


def test_a_config_alone_is_enough(tmp_path):
    (tmp_path / "config.json").write_bytes((HYBRID / "config.json").read_bytes())
    run = sluice("bench", tmp_path, "--load-format", "dummy", *ON_CPU, *SMALL, "--measure", "prefill-9")
    assert [line.split()[0] for line in run.stdout.splitlines()] == ["start", "prefill-9"]


def test_requests_are_distinct_token_prompts_with_the_given_sampling():
    with mock_server() as server:
        flags = [
            "--measure=decode-2,prefill-33,serve",
            "--top-k=20",
            "--temperature=1",
            "--vocab-size=500",
            "--api-key=k",
        ]
        sluice("bench", "--url", f"{server.url}/proxy/v1/", *SMALL, *flags)
    prompts = [tuple(request["prompt"]) for request in server.requests]
    assert len(set(prompts)) == len(prompts)
    assert max(map(max, prompts)) < 500
    shapes = [(len(request["prompt"]), request["max_tokens"]) for request in server.requests]
    assert (shapes.count((33, 1)), shapes.count((20, 6))) == (3, 5)
    expected = {"path": "/proxy/v1/completions", "key": "Bearer k", "ignore_eos": True, "top_k": 20, "temperature": 1}
    # With ids, the first event would hold the whole prompt, and be read late.
    expected |= {"return_token_ids": False, "stream_options": {"include_usage": True, "continuous_usage_stats": True}}
    assert all(expected.items() <= request.items() for request in server.requests)


def test_decode_sees_each_token_as_it_comes_and_hangs_up_when_it_has_enough():
    with mock_server(most_tokens=12, awaits_hang_up=True) as server:
        assert "ms/step" in sluice("bench", "--url", server.url, *SMALL, "--measure=decode-1").stdout


def test_a_figure_that_would_mislead_is_an_error():
    with mock_server(most_tokens=2) as server:
        assert "must honour ignore_eos" in refusal("bench", "--url", server.url, *SMALL, "--measure=serve")
        assert "404" in refusal("bench", "other", "--url", server.url)
        assert "--threads=1 cannot change" in refusal("bench", "--url", server.url, "--threads=1")
        assert "server of our own" in refusal("bench", "--url", server.url, "--measure=start")
    with mock_server(HTTPServer) as one_at_a_time:
        assert "2 sequences at once" in refusal("bench", "--url", one_at_a_time.url, *SMALL, "--measure=decode-2")


def test_a_server_that_is_not_there_is_an_error():
    with socket.socket() as closed:
        closed.bind(("127.0.0.1", 0))
        assert "cannot reach" in refusal("bench", "--url", f"http://127.0.0.1:{closed.getsockname()[1]}")
    assert "ended before its first token" in refusal("bench", HYBRID, *ON_CPU, "--max-model-len=1M")


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ([HYBRID, "--measure=decode"], "'decode' is not a measure"),
        ([HYBRID, "--measure=decode-0"], "must be at least 1"),
        ([HYBRID, "--profile", "--measure=serve"], "only decode-N, mtpK-N and prefill-N"),
        ([HYBRID, "--measure=mtp16-1"], "at most 15"),
        ([HYBRID, *ON_CPU, *SMALL, "--profile", "--measure=mtp7-9"], "too small for mtp7-9"),
        ([HYBRID, *ON_CPU, "--profile", "--max-model-len=30", "--prompt-tokens=20"], "too small"),
        ([CHECKPOINTS], "config.json"),
        (["--url=127.0.0.1"], "must begin with http://"),
    ],
)
def test_a_mistake_gets_one_line(arguments, message):
    assert message in refusal("bench", *arguments)


def test_the_profile_has_the_launches_and_bytes_that_explain_gives():
    flags = [HYBRID, *ON_CPU, "--json"]
    measures = "--measure=decode-1,decode-3,prefill-40,prefill-100,decode-2"
    profiles = json.loads(sluice("bench", *flags, *SMALL, "--profile", "--max-num-batched-tokens=50", measures).stdout)
    steps = {"decode-3": ["--batch=3"], "decode-2": ["--batch=2"], "prefill-40": ["--prefill=40"]}
    for name, step in steps.items():
        folds = profiles[name]["launches"]
        plan = json.loads(sluice("explain", *flags, *step, "--context", profiles[name]["context"]).stdout)["launches"]
        assert sum(fold["count"] for fold in folds) == len(plan) > len(folds)
        assert sum(fold["count"] * fold["bytes"] for fold in folds) == pytest.approx(
            sum(launch["bytes"] for launch in plan), rel=0.01
        )
        assert all(fold["us"] > 0 for fold in folds)
    assert profiles["prefill-100"]["launches"][0]["count"] == 2
    assert profiles["decode-2"]["context"] > 20


def test_only_a_speculative_step_runs_the_drafter():
    run = sluice("bench", HYBRID, *ON_CPU, *SMALL, "--profile", "--measure=decode-2,mtp1-2,mtp3-2", "--json")
    plain, one, three = (sum(fold["count"] for fold in step["launches"]) for step in json.loads(run.stdout).values())
    assert three - one > one - plain > 0


def test_a_denoising_step():
    command = ["bench", CHECKPOINTS / "minimax-h3", "--load-format", "dummy", *ON_CPU, "--prompt-tokens", 10, "--json"]
    result = json.loads(sluice(*command, "--measure", "denoise-4").stdout)["denoise-4"]
    assert result["rows"] == 10 + 2 * 178 + 32 * 2 * 4  # the prompt, the sound, and latent frames of 2 x 4 patches
    more = ["--measure", "denoise-4", "--profile", "--hf-overrides", '{"num_layers": 3}']
    launches = json.loads(sluice(*command, *more).stdout)["denoise-4"]["launches"]
    assert [launch["count"] for launch in launches if launch["op"] == "mlp.fc2"] == [3]
    assert "makes 4 to 15" in refusal(*command, "--measure", "denoise-16")
    assert "decode-1 is for a language model" in refusal(*command, "--measure", "denoise-5,decode-1")
