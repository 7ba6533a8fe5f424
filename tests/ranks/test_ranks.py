"""Real ranks under mpirun, against transformers and against one process.

SLUICE_TEST_DEVICE=cuda runs them on GPUs.
"""

import json
import os
import signal
import subprocess
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import httpx
import pytest
from programs import CHECKPOINTS, CONFIGS, DATA, DENSE, HYBRID, IN_FLOAT32, ROOT, environment, program, refusal, sluice

DEVICE = os.environ.get("SLUICE_TEST_DEVICE", "cpu")
FLAGS = f"--device {DEVICE} --threads 1 --max-model-len 1024 --max-num-seqs 4 --max-num-batched-tokens 100".split()
FLAGS += ["--kv-cache-memory-bytes=50M"] + ([IN_FLOAT32] if DEVICE == "cpu" else [])
TENSOR, EXPERT, PIPELINE = "-tp 2", "-tp 2 --enable-expert-parallel", "-pp 2"
NARROW_EXPERTS = pytest.mark.skipif(DEVICE != "cpu", reason="a GPU needs 64 columns of an expert for each rank")
MTP = '--speculative-config={"method":"mtp","num_speculative_tokens":3}'
STORY = "Once upon a time there was a little fox who lived in the forest. " * 12
GREEDY = ["Once upon a time", "--temperature=0", "--max-tokens=20"]


def checkpoint(name):
    beside = ROOT.parent / "shared/checkpoints"
    found = [path for path in (CHECKPOINTS / name, beside / name, beside / f"gguf/{name}.gguf") if path.exists()]
    return found[0] if found else pytest.skip(f"{name} is not in ../shared/checkpoints")


def complete(server, prompt, **fields):
    body = {
        "prompt": prompt,
        "temperature": 0,
        "max_tokens": 30 if DEVICE == "cpu" else 12,
        "logprobs": 1,
        "return_token_ids": True,
    }
    response = httpx.post(f"{server.url}/v1/completions", json=body | fields, timeout=120)
    assert response.status_code == 200, response.text
    return response.json()


def assert_accurate(server, name):
    expected = json.loads((DATA / f"expected/{name}.json").read_text())
    (choice,) = complete(server, expected["tokens"], echo=True, max_tokens=0)["choices"]
    pairs = list(zip(choice["logprobs"]["token_logprobs"][1:], expected["logprobs"], strict=True))
    distance = sum(abs(ours - theirs) for ours, theirs in pairs) / len(pairs)
    # In float32 only the order of sums differs.
    limit = 2e-4 if DEVICE == "cpu" else 2 * expected["bfloat16_distance"]
    print(f"{name}: distance {distance:.6f}, limit {limit:.6f}")
    assert distance <= limit


def descendants(pid):
    children = [
        int(child) for file in Path(f"/proc/{pid}/task").glob("*/children") for child in file.read_text().split()
    ]
    return children + [below for child in children for below in descendants(child)]


def ranks_of(server):
    """Their process ids, in order."""
    found = {}
    for pid in descendants(server.process.pid):
        variables = dict(entry.partition("=")[::2] for entry in Path(f"/proc/{pid}/environ").read_text().split("\0"))
        if "PMIX_RANK" in variables:
            found[int(variables["PMIX_RANK"])] = pid
    return [found[rank] for rank in sorted(found)]


def wait_for_the_end(pids):
    def runs(pid):
        try:
            return Path(f"/proc/{pid}/stat").read_text().rpartition(")")[2].split()[0] != "Z"
        except OSError:
            return False

    deadline = time.monotonic() + 60
    while any(map(runs, pids)):
        assert time.monotonic() < deadline
        time.sleep(0.05)


@pytest.mark.parametrize(
    ("name", "split"),
    [
        ("qwen3-nvfp4a16", TENSOR),
        ("qwen3-nvfp4a16", "-pp 3"),
        ("qwen3_5-moe-nvfp4", TENSOR),
        ("qwen3_5-moe-nvfp4", EXPERT),
        ("qwen3_5-moe-nvfp4", PIPELINE),
        ("qwen3-nvfp4a16", "-tp 4"),  # more ranks than KV heads
        pytest.param("qwen3_5-moe-nvfp4", "-tp 4", marks=NARROW_EXPERTS),  # and than the recurrent layers' key heads
        ("qwen3_5-moe-nvfp4", "-tp 2 -pp 2"),
        ("qwen3_5-dense", TENSOR),
        ("qwen3_5-moe-fp8", TENSOR),
        ("qwen3_5-moe-Q8_0", TENSOR),
        ("kimi-linear", TENSOR),
        ("kimi-linear", EXPERT),
    ],
)
def test_a_passage_has_the_scores_of_transformers(serve, name, split):
    with serve(checkpoint(name), *FLAGS, *split.split()) as server:
        assert_accurate(server, name)


def replies_of(server):
    """Sampled, penalised, constrained and cached, some of them at once."""
    schema = {"type": "object", "properties": {"ok": {"type": "boolean"}}, "required": ["ok"]}
    requests = [
        {},
        {"temperature": 0.7, "seed": 4, "n": 2},  # seed 6 starts with a tie that bf16 decides either way
        {"repetition_penalty": 1.3, "logit_bias": {"2100": -5}},
        {"structured_outputs": {"json": schema}},
    ]
    first = complete(server, STORY)
    with ThreadPoolExecutor() as pool:
        replies = list(pool.map(lambda fields: complete(server, "The little fox", **fields), requests))
    again = complete(server, first["choices"][0]["prompt_token_ids"] + first["choices"][0]["token_ids"] + [288, 265])
    assert again["usage"]["prompt_tokens_details"]["cached_tokens"] >= first["usage"]["prompt_tokens"]
    return [choice for reply in (first, *replies, again) for choice in reply["choices"]]


def assert_same(replies, others):
    # bf16 may decide a near tie the other way, after which two replies have nothing in common. The greedy reply to
    # "The little fox" has one of 0.04 at its third token, and is asked for twice.
    compared, ties = (None, 0) if DEVICE == "cpu" else (4, 3)
    parted, distances = 0, []
    for ours, theirs in zip(replies, others, strict=True):
        tokens = [choice["token_ids"][:compared] for choice in (ours, theirs)]
        parted += tokens[0] != tokens[1]
        common = len(os.path.commonprefix(tokens))
        scores = [choice["logprobs"]["token_logprobs"][:common] for choice in (ours, theirs)]
        distances += [abs(one - other) for one, other in zip(*scores, strict=True)]
    assert parted <= ties
    if DEVICE == "cpu":
        assert max(distances) <= 2e-4
    else:  # The accuracy rule bounds the mean, here at 0.03 for each side. Single tokens differ by up to 0.15.
        assert sum(distances) / len(distances) <= 0.06


@pytest.fixture(scope="module")
def alone(serve):
    with serve(HYBRID, *FLAGS, "--speculative-config=none") as server:
        return replies_of(server)


@pytest.mark.parametrize("split", [TENSOR, EXPERT, PIPELINE])
def test_drafts_masks_and_the_prefix_cache_change_no_reply(serve, alone, split):
    with serve(HYBRID, *FLAGS, MTP, *split.split()) as server:
        replies = replies_of(server)
        metrics = httpx.get(f"{server.url}/metrics").text.splitlines()
    (accepted,) = (line for line in metrics if line.startswith("vllm:spec_decode_num_accepted_tokens_total"))
    assert float(accepted.split()[-1]) > 0
    assert_same(replies, alone)


def test_a_signal_lets_requests_finish(serve):
    body = {"prompt": "Once", "max_tokens": 300, "ignore_eos": True, "stream": True}
    with (
        serve(DENSE, *FLAGS, "-tp=2") as server,
        httpx.stream("POST", f"{server.url}/v1/completions", json=body) as reply,
    ):
        lines = reply.iter_lines()
        next(lines)
        server.process.terminate()
        events = [line for line in lines if line]
        assert '"finish_reason":"length"' in events[-2]
        server.process.wait(timeout=60)


@pytest.mark.parametrize("fate", [signal.SIGKILL, signal.SIGSTOP], ids=["killed", "silent"])
def test_when_a_rank_is_lost_requests_fail_and_all_exit(serve, fate):
    body = {"prompt": "Once", "max_tokens": 1000, "n": 64, "ignore_eos": True, "stream": True}
    with serve(DENSE, *FLAGS, "-tp=2", status=None) as server, httpx.Client(base_url=server.url, timeout=60) as http:
        ranks = ranks_of(server)
        with http.stream("POST", "/v1/completions", json=body) as reply:
            lines = reply.iter_lines()
            next(lines)
            os.kill(ranks[1], fate)
            assert any("rank 1 has died or cannot be reached" in line for line in lines)
        try:
            assert http.get("/health").status_code == 503
        except httpx.TransportError:
            wait_for_the_end(ranks[:1])
        assert server.process.wait(timeout=60) != 0
        wait_for_the_end(ranks)


@pytest.mark.parametrize("victim", ["rank 0", "launcher"])
def test_no_rank_outlives(serve, victim):
    with serve(DENSE, *FLAGS, "-pp=2", status=None) as server:
        everything = descendants(server.process.pid)
        os.kill(ranks_of(server)[0] if victim == "rank 0" else server.process.pid, signal.SIGKILL)
        assert server.process.wait(timeout=60) != 0
        wait_for_the_end(everything)


def mpirun(*arguments, status):
    options = "--quiet --allow-run-as-root --oversubscribe --bind-to none"
    options += " --mca btl self,vader --mca plm isolated --mca oob_tcp_if_include lo"
    command = ["mpirun", *options.split(), *map(str, arguments)]
    run = subprocess.run(command, env=environment(), capture_output=True, text=True, timeout=60)
    assert run.returncode == status, run.stderr
    return run


def test_a_launcher_must_start_the_ranks_that_the_flags_ask_for():
    run = mpirun("-n", 2, program("sluice"), "complete", DENSE, *GREEDY, *FLAGS, "-tp=4", status=1)
    assert "the flags ask for 4 ranks, but the launcher started 2" in run.stderr


def test_ranks_must_have_one_model():
    first, second = (
        ["-n", 1, program("sluice"), "complete", model, *GREEDY, *FLAGS, "-tp=2"] for model in (DENSE, HYBRID)
    )
    assert "rank 1: its model or its version of Sluice differs" in mpirun(*first, ":", *second, status=1).stderr


def test_two_network_namespaces_stand_for_two_machines(tmp_path):
    if subprocess.run(["unshare", "--map-root-user", "--net", "true"]).returncode != 0:
        pytest.skip("this user cannot make network namespaces")
    command = [program("sluice"), "complete", HYBRID, *GREEDY, *FLAGS]
    script = Path(__file__).with_name("two_machines.sh")
    run = subprocess.run(
        ["unshare", "--map-root-user", "--net", "--uts", script, *command, "-tp=2"],
        env=environment({"TMPDIR": str(tmp_path)}),
        capture_output=True,
        text=True,
        timeout=120,
    )
    assert run.returncode == 0, run.stderr
    assert run.stdout == sluice(*command[1:]).stdout
    received = int(run.stderr.splitlines()[-1])
    assert received > 20 * 8 * 128 * 4  # tokens, sums, width, bytes


def test_a_split_that_does_not_divide_is_refused_with_those_that_do():
    line = refusal("serve", DENSE, "--port=0", *FLAGS, "-tp", 3)
    assert "--tensor-parallel-size 3 does not fit this model: it does not divide the 4 attention heads" in line
    assert "Sizes that do: 1, 2, 4." in line
    assert "more than the model's 3 layers" in refusal("explain", DENSE, "-pp", 4)
    assert "leave out the parallel sizes" in refusal("bench", DENSE, "--profile", "-tp", 2)


def test_groups_of_scales_are_not_cut():
    # The config has 17,408 inner columns, which are 136 blocks, and 24 heads.
    assert json.loads(sluice("explain", CONFIGS / "Qwen3.6-27B-FP8", "--device=cuda", "-tp=8", "--json").stdout)
    wider = '{"text_config": {"intermediate_size": 17536}}'
    line = refusal("explain", CONFIGS / "Qwen3.6-27B-FP8", "--device=cuda", "-tp=2", "--hf-overrides", wider)
    assert "8768 columns for each rank would cut the fp8_block groups" in line


def test_explain_gives_each_rank_of_the_largest_model():
    folder = CONFIGS / "Qwen3.8-2.4T-A95B-FP8"
    config = json.loads((folder / "config.json").read_text())
    config = config.get("text_config", config)
    layers, width = config["num_hidden_layers"], config["hidden_size"]
    split = ["-tp=8", "-pp=6", "--enable-expert-parallel"]
    ranks = json.loads(sluice("explain", folder, "--device=cuda", *split, "--json").stdout)["ranks"]
    assert len(ranks) == 48
    experts = layers * config["num_experts"] * 3 * config["moe_intermediate_size"] * width
    assert experts < sum(rank["weight_bytes"] for rank in ranks) < 1.2 * experts
    # Two sums for each layer, and on every stage a broadcast from each and the gather of the logits.
    assert sum(rank["collectives_per_step"] for rank in ranks[::8]) == 2 * layers + 6 * (6 + 1)
    exchanged = (2 * layers + 6 * 6) * width + 6 * config["vocab_size"]
    assert sum(rank["collective_bytes_per_step"] for rank in ranks[::8]) == 2 * exchanged
