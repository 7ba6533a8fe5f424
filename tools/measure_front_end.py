"""Measures the HTTP front end, on a dummy model so small that it costs almost nothing.

Usage: python tools/measure_front_end.py PATH_OF_SLUICE [TOKENIZER]

TOKENIZER is a model's folder or hub id, and serves the agent's prompt. Everything else uses the tests' tiny one.
"""

import http.client
import json
import re
import resource
import socket
import statistics
import subprocess
import sys
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

Json = dict[str, Any]

ROOT = Path(__file__).resolve().parent.parent
TINY = str(ROOT / "tests/data/checkpoints/qwen3_5-moe-nvfp4")
CONFIG = {
    "architectures": ["LlamaForCausalLM"],
    "model_type": "llama",
    "hidden_size": 128,
    "intermediate_size": 128,
    "num_hidden_layers": 1,
    "num_attention_heads": 2,
    "num_key_value_heads": 1,
    "rms_norm_eps": 1e-6,
    "max_position_embeddings": 4096,
    "vocab_size": 2176,
    "tie_word_embeddings": True,
}
CHAT = "/v1/chat/completions"
STREAM = {"messages": [{"role": "user", "content": "Hi"}], "stream": True, "ignore_eos": True}


class Server:
    def __init__(self, process: "subprocess.Popen[str]") -> None:
        self.folder = Path(f"/proc/{process.pid}")
        self.port = next(int(port) for line in process.stderr or [] for port in re.findall(r"127.0.0.1:(\d+)", line))

    def connect(self) -> http.client.HTTPConnection:
        return http.client.HTTPConnection("127.0.0.1", self.port)

    def network_thread_seconds(self) -> float:
        user, system = (self.folder / "task" / self.folder.name / "stat").read_text().split()[13:15]
        return (int(user) + int(system)) / 100

    def resident_megabytes(self) -> float:
        return int((self.folder / "statm").read_text().split()[1]) * resource.getpagesize() / 1e6


def post(connection: http.client.HTTPConnection, path: str, body: bytes) -> bytes:
    connection.request("POST", path, body)
    response = connection.getresponse()
    assert response.status == 200, response.read()
    return response.read()


def median_milliseconds(server: Server, path: str, body: Json, repeats: int) -> float:
    connection, text, times = server.connect(), json.dumps(body).encode(), []
    for _ in range(repeats):
        start = time.perf_counter()
        post(connection, path, text)
        times.append(time.perf_counter() - start)
    return 1e3 * statistics.median(times)


def streamed_token(server: Server, clients: int = 32, tokens: int = 2000) -> None:
    body = json.dumps(STREAM | {"max_tokens": tokens}).encode()
    before = server.network_thread_seconds()
    with ThreadPoolExecutor(clients) as pool:
        list(pool.map(lambda _: post(server.connect(), CHAT, body), range(clients)))
    each = (server.network_thread_seconds() - before) / (clients * tokens)
    print(f"a streamed token, {clients} clients: {each * 1e6:.1f} us of the network thread")


def short_request(server: Server) -> None:
    milliseconds = median_milliseconds(server, CHAT, STREAM | {"max_tokens": 1}, repeats=1000)
    print(f"a chat of one token, with the client and the model: {milliseconds:.2f} ms")


def agent_prompt(server: Server) -> None:
    sources = "".join(file.read_text() for file in sorted(ROOT.glob("src/**/*.cpp")))
    schema = {"type": "object", "properties": {name: {"type": "string", "description": name * 20} for name in "abcd"}}
    tools = [{"name": f"tool_{i}", "description": "Does a thing. " * 30, "input_schema": schema} for i in range(50)]
    turns = [{"role": ("user", "assistant")[i % 2], "content": sources[i * 3300 :][:3300]} for i in range(101)]
    path, body = "/v1/messages/count_tokens", {"messages": turns, "tools": tools}
    tokens = json.loads(post(server.connect(), path, json.dumps(body).encode()))["input_tokens"]
    print(f"reading {tokens} tokens in 101 turns, 50 tools: {median_milliseconds(server, path, body, 21):.1f} ms")


def open_streams(server: Server, count: int = 2000) -> None:
    resource.setrlimit(resource.RLIMIT_NOFILE, (resource.getrlimit(resource.RLIMIT_NOFILE)[1],) * 2)
    body = json.dumps(STREAM)
    before = server.resident_megabytes()
    sockets = [socket.create_connection(("127.0.0.1", server.port)) for _ in range(count)]
    for client in sockets:
        client.sendall(f"POST {CHAT} HTTP/1.1\r\nContent-Length: {len(body)}\r\n\r\n{body}".encode())
    assert all(client.recv(12) == b"HTTP/1.1 200" for client in sockets)
    print(f"{count} open streams: {server.resident_megabytes() - before:.0f} MB more memory")


def main(program: str, real_tokenizer: str = TINY) -> None:
    with tempfile.TemporaryDirectory() as model:
        (Path(model) / "config.json").write_text(json.dumps(CONFIG))
        for measure in (streamed_token, short_request, agent_prompt, open_streams):
            tokenizer = real_tokenizer if measure is agent_prompt else TINY
            flags = ["--load-format=dummy", f"--tokenizer={tokenizer}", "--device=cpu", "--threads=1", "--port=0"]
            flags.append("--speculative-config=none")
            with subprocess.Popen([program, "serve", model, *flags], stderr=subprocess.PIPE, text=True) as process:
                try:
                    measure(Server(process))
                finally:
                    process.kill()


if __name__ == "__main__":
    main(*sys.argv[1:])
