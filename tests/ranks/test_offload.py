"""Experts in host memory. Plans need no GPU; the rest needs SLUICE_TEST_DEVICE=cuda."""

import json

import pytest
from programs import CONFIGS, DENSE, HYBRID, refusal, sluice
from test_ranks import DEVICE, FLAGS, MTP, assert_accurate, assert_same, checkpoint, replies_of

needs_gpu = pytest.mark.skipif(DEVICE != "cuda", reason="it takes a GPU, and SLUICE_TEST_DEVICE=cuda")
MODEL = CONFIGS / "Qwen3.6-35B-A3B-NVFP4"
LAYER_BYTES = 256 * 3 * 512 * 2048 * 9 // 16  # of its experts: four bits a weight, and a byte for every 16


def plan(*flags):
    return json.loads(sluice("explain", MODEL, "--device=cuda", "--json", *flags).stdout)


def count(planned, kernel):
    return [launch["kernel"] for launch in planned["launches"]].count(kernel)


def test_few_rows_go_to_the_host_and_many_fetch_the_experts():
    whole, decode, prefill = plan(), plan("--cpu-offload-gb=1"), plan("--cpu-offload-gb=1", "--prefill=1024")
    assert [count(decode, kernel) for kernel in ("hand_over", "host_experts", "fetch_experts")] == [3, 3, 0]
    assert [count(prefill, kernel) for kernel in ("hand_over", "host_experts", "fetch_experts")] == [0, 0, 3]
    saved = whole["ranks"][0]["weight_bytes"] - decode["ranks"][0]["weight_bytes"]
    assert saved == pytest.approx(3 * LAYER_BYTES, rel=0.02)


def test_a_router_forecasts_the_next_layer_on_the_host():
    routers = [launch for launch in plan("--cpu-offload-gb=1")["launches"] if launch["label"].endswith("mlp.router")]
    layers = [[int(name.split(".")[3]) for name in launch["weights"]] for launch in routers[:3]]
    assert layers == [[0, 1], [1, 2], [2]]


def test_what_cannot_be_offloaded_is_refused():
    assert "this model has none" in refusal("explain", DENSE, "--device=cuda", "--cpu-offload-gb=1")
    assert "for one GPU alone" in refusal("explain", HYBRID, "--device=cpu", "--cpu-offload-gb=1")
    assert "for one GPU alone" in refusal("explain", HYBRID, "--device=cuda", "--cpu-offload-gb=1", "-tp=2")


@needs_gpu
@pytest.mark.parametrize("name", ["qwen3_5-moe-nvfp4", "kimi-linear"])
@pytest.mark.parametrize("rows", [100, 1024], ids=["on the host", "fetched"])
def test_a_passage_has_the_scores_of_transformers(serve, name, rows):
    # A step scores no more rows than there may be sequences.
    flags = [f"--max-num-batched-tokens={rows}", f"--max-num-seqs={rows}", "--precision=fp8_prefill=bf16"]
    with serve(checkpoint(name), *FLAGS, *flags, "--cpu-offload-gb=1") as server:
        assert "stay in host memory" in server.log()
        assert_accurate(server, name)


@needs_gpu
def test_drafts_masks_and_the_prefix_cache_change_no_reply(serve):
    with serve(HYBRID, *FLAGS, MTP) as whole, serve(HYBRID, *FLAGS, MTP, "--cpu-offload-gb=0.0003") as offloaded:
        assert "of 2 of 4 layers" in offloaded.log()
        assert_same(replies_of(offloaded), replies_of(whole))
