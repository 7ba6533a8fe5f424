"""libsluice on the tiny trained models, against transformers' answers."""

import ctypes
import json
import re
import subprocess
import sys
import threading
from concurrent.futures import ThreadPoolExecutor
from ctypes import byref, c_int32, c_size_t, c_void_p

import httpx
import libsluice as api
import pytest
from libsluice import Failure, chat, chunks, complete, joined, lib, opened
from programs import DENSE, HYBRID, IN_FLOAT32, ON_CPU, ROOT, environment, sanitized, sluice


def cases(checkpoint):
    return {case["name"]: case for case in json.loads((checkpoint / "reference.json").read_text())["cases"]}


CASES = cases(HYBRID)
DAYS = CASES["days"]
ENDLESS = {"max_tokens": 4000, "ignore_eos": True}


@pytest.fixture(scope="module")
def model():
    with opened(HYBRID) as handle:
        yield handle


def ask(model, case, **fields):
    return list(chunks(chat(model, case["messages"], chat_template_kwargs=case["chat_template_kwargs"], **fields)))


def failure(call, *arguments, **fields):
    with pytest.raises(Failure) as caught:
        call(*arguments, **fields)
    return caught.value.args


def test_the_library_exports_the_headers_functions_and_nothing_else():
    declared = set(re.findall(r"\b(sluice_\w+)\([^)]*\);", (ROOT / "include/sluice.h").read_text()))
    symbols = subprocess.check_output(["nm", "--dynamic", "--defined-only", api.FILE], text=True)
    assert {line.split()[-1] for line in symbols.splitlines()} == declared
    assert sanitized() or "libstdc++" not in subprocess.check_output(["readelf", "--dynamic", api.FILE], text=True)
    assert sluice("--version").stdout == f"sluice {lib.sluice_version().decode()}\n"


@pytest.mark.parametrize("stream", [False, True])
def test_a_completion_is_transformers(model, stream):
    read = list(chunks(complete(model, DAYS["prompt"], max_tokens=64, stream=stream)))
    assert (joined(read), joined(read, "finish_reason")) == (DAYS["output_text"], "length")
    assert (read[-1]["prompt_tokens"], read[-1]["completion_tokens"]) == (len(DAYS["prompt_ids"]), 64)
    assert (len(read) > 1) == stream


@pytest.mark.parametrize("stream", [False, True])
def test_reasoning_comes_apart_from_the_text(model, stream):
    case = CASES["sum_thinking"]
    read = ask(model, case, stream=stream)
    assert (joined(read, "reasoning").strip(), joined(read)) == tuple(case["output_text"].split("\n</think>\n\n"))


def test_json_carries_tools_grammars_and_choices(model):
    case = CASES["tool_ping"]
    (whole,) = ask(model, case | {"messages": []}, messages=case["messages"], tools=case["tools"])
    assert json.loads(whole["json"])["choices"][0]["message"]["tool_calls"][0]["function"]["name"] == "ping"
    assert joined(chunks(complete(model, "Monday,", structured_outputs={"choice": ["a fox"]}))) == "a fox"
    read = list(chunks(complete(model, DAYS["prompt"], n=2, max_tokens=64, stream=True)))
    assert [joined(chunk for chunk in read if chunk["choice"] == i) for i in (0, 1)] == [DAYS["output_text"]] * 2


def test_many_threads_share_two_engines(model):
    names = ("story_chat", "capital", "chinese", "emoji")
    with opened(DENSE) as dense, ThreadPoolExecutor(16) as pool:
        work = [(handle, known[name]) for handle, known in ((model, CASES), (dense, cases(DENSE))) for name in names]
        texts = pool.map(lambda job: joined(ask(*job, max_tokens=64, stream=True)), work * 2)
        assert list(texts) == [case["output_text"] for _, case in work * 2]


@pytest.mark.parametrize("stream", [False, True])
def test_cancelling_wakes_the_reader_and_frees_the_queue(stream):
    with opened(HYBRID, "--max-num-seqs", 1, "--max-num-queued-reqs", 2) as model:
        running, waiting = (complete(model, "Once", stream=stream, **ENDLESS) for _ in range(2))
        assert failure(complete, model, "Once")[0] == api.BUSY
        canceller = threading.Timer(0.01, lib.sluice_cancel, [waiting])
        canceller.start()
        while (status := lib.sluice_next(waiting, byref(c_void_p()))) == api.OK:
            pass
        canceller.join()
        assert status == api.CANCELLED
        lib.sluice_cancel(running)
        for reply in [complete(model, DAYS["prompt"], max_tokens=64) for _ in range(2)]:
            assert joined(chunks(reply)) == DAYS["output_text"]
        for reply in (running, waiting):
            assert failure(list, chunks(reply)) == (api.CANCELLED, "the reply was cancelled")


def test_a_reply_outlives_its_models_handle():
    with opened(HYBRID) as model:
        lib.sluice_free_reply(complete(model, "Once", **ENDLESS))
        reply = complete(model, DAYS["prompt"], max_tokens=64)
    assert joined(chunks(reply)) == DAYS["output_text"]


def test_tokens_are_transformers_and_come_back_as_text(model):
    text, ids = DAYS["prompt"].encode(), DAYS["prompt_ids"]
    size, tokens, back = c_size_t(), (c_int32 * len(ids))(), ctypes.create_string_buffer(len(text))
    assert lib.sluice_tokenize(model, text, len(text), True, tokens, len(ids) - 1, byref(size)) == api.TOO_SMALL
    assert (size.value, any(tokens)) == (len(ids), False)
    assert lib.sluice_tokenize(model, text, len(text), True, tokens, len(ids), byref(size)) == api.OK
    assert list(tokens) == ids
    assert lib.sluice_detokenize(model, tokens, len(ids), None, 0, byref(size)) == api.TOO_SMALL
    assert lib.sluice_detokenize(model, tokens, len(ids), back, size, byref(size)) == api.OK
    assert back.raw == text


def test_mistakes_get_a_status_and_a_message(model, tmp_path):
    out, size = byref(c_void_p()), byref(c_size_t())
    here = str(HYBRID).encode()
    for function, arguments, status, words in (
        (lib.sluice_open, (bytes(tmp_path), api.strings(*ON_CPU), out), api.FAILED, "config.json"),
        (lib.sluice_open, (here, api.strings("--thread", 1), out), api.INVALID, "--threads"),
        (lib.sluice_open, (here, api.strings("--config", "a.yaml"), out), api.INVALID, "only for the sluice program"),
        (lib.sluice_open, (None, None, out), api.INVALID, "name must not be NULL"),
        (lib.sluice_complete, (None, b"a", None, out), api.INVALID, "model must not be NULL"),
        (lib.sluice_complete, (model, b"a", None, None), api.INVALID, "reply must not be NULL"),
        (lib.sluice_complete, (model, None, None, out), api.INVALID, "prompt"),
        (lib.sluice_complete, (model, b"a", api.options(temperature=-1), out), api.INVALID, "temperature"),
        (lib.sluice_complete, (model, b"1 " * 5000, None, out), api.INVALID, "4096"),
        (lib.sluice_complete, (model, b"a", byref(api.Options(24, b"{")), out), api.INVALID, "not valid JSON"),
        (lib.sluice_complete, (model, b"a", byref(api.Options()), out), api.INVALID, "sizeof"),
        (lib.sluice_chat, (model, api.strings("user"), 1, None, out), api.INVALID, "content must not be NULL"),
        (lib.sluice_next, (None, out), api.INVALID, "reply must not be NULL"),
        (lib.sluice_tokenize, (model, b"\xff", 1, False, None, 0, size), api.INVALID, "UTF-8"),
    ):
        assert (function(*arguments), words in lib.sluice_error().decode()) == (status, True), lib.sluice_error()
    with ThreadPoolExecutor() as pool:
        assert pool.submit(lib.sluice_error).result() == b""


def test_a_newer_programs_options_work_unless_they_set_something_new(model):
    class Newer(api.Options):
        _fields_ = (("added", c_size_t),)

    newer, reply = Newer(size=ctypes.sizeof(Newer), max_tokens=3), c_void_p()
    assert lib.sluice_complete(model, b"1, 2,", byref(newer), byref(reply)) == api.OK
    assert [chunk["completion_tokens"] for chunk in chunks(reply)] == [3]
    newer.added = 1
    assert lib.sluice_complete(model, b"1, 2,", byref(newer), byref(reply)) == api.INVALID


def test_the_examples_print_transformers_text(tmp_path):
    strictly = ["-std=c99", "-Wall", "-Wextra", "-pedantic", "-Werror", f"-I{ROOT}/include"]
    subprocess.run(["cc", *strictly, ROOT / "examples/chat.c", api.FILE, "-o", tmp_path / "chat"], check=True)
    question = CASES["sum_thinking"]
    for command, prompt, expected in (
        ([tmp_path / "chat"], question["messages"][0]["content"], question["output_text"].splitlines()[-1]),
        ([sys.executable, ROOT / "examples/complete.py"], DAYS["prompt"], DAYS["output_text"]),
    ):
        env = environment({"LD_LIBRARY_PATH": str(api.FILE.parent), "VLLM_API_KEY": "only for servers"})
        assert subprocess.check_output([*command, HYBRID, prompt, *ON_CPU], env=env, text=True) == expected + "\n"


def test_embeddings_and_scores_are_those_of_the_endpoints(serve, model):
    texts, pooling = ["Monday, Tuesday", "What is 17 + 8?", "A fox"], ["--runner", "pooling"]
    with serve(DENSE, *ON_CPU, IN_FLOAT32, *pooling) as server:
        rows = [
            item["embedding"]
            for item in httpx.post(f"{server.url}/v1/embeddings", json={"input": texts}).json()["data"]
        ]
    width, vectors, scores = c_size_t(), (ctypes.c_float * (3 * len(rows[0])))(), (ctypes.c_float * 3)()

    def embed(handle, count, capacity):
        return lib.sluice_embed(handle, api.strings(*texts), count, None, vectors, capacity, byref(width))

    with opened(DENSE, *pooling) as embedder:
        assert (embed(embedder, 0, 0), width.value) == (api.OK, len(rows[0]))
        assert embed(embedder, 3, len(vectors) - 1) == api.TOO_SMALL
        assert embed(embedder, 4, 2 * len(vectors)) == api.INVALID  # the fourth is NULL
        assert embed(embedder, 3, len(vectors)) == api.OK
        api.check(lib.sluice_score(embedder, texts[0].encode(), api.strings(*texts), 3, None, scores))
        assert failure(complete, embedder, "Hello")[0] == api.INVALID
    assert list(vectors) == pytest.approx([value for row in rows for value in row], abs=1e-5)
    assert list(scores) == pytest.approx(
        [sum(a * b for a, b in zip(rows[0], row, strict=True)) for row in rows], abs=1e-5
    )
    assert embed(model, 3, len(vectors)) == api.INVALID
