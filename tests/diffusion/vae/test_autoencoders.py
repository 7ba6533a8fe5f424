"""Holds MiniMax-H3's autoencoders to diffusers.

SLUICE_TEST_CASES names a folder in which the checkpoints and diffusers' results are kept, for a machine that lacks it.
"""

import json
import os
import subprocess
from pathlib import Path

import numpy as np
import pytest
from programs import program

DEVICE = os.environ.get("SLUICE_TEST_DEVICE", "cpu")

OTHER_VIDEO = {
    "latent_channels": 6,
    "block_out_channels": (8, 12, 16),
    "layers_per_block": 2,
    "spatial_downsample_factors": (2, 2, 2),
    "temporal_downsample_factors": (1, 2, 1),
    "decoder_attention_head_dim": 32,
    "decoder_num_register_tokens": 2,
    "decoder_rope_dim_ratio": 0.375,
    "decoder_rope_theta": 30,
    "clip_length": 6,
    "token_drop": 0,
}
RELEASED_AUDIO = {
    "decoder_rates": (5, 5, 2, 2, 2, 2, 2),
    "decoder_kernel_sizes": (9, 9, 4, 4, 4, 4, 4),
    "resblock_kernel_sizes": (3, 7, 11),
    "resblock_dilation_sizes": ((1, 3, 5),) * 3,
}

# A part, its sizes, and changes to its config. A tile is 16 latents or 256 pixels wide.
CASES = {
    "four_chunks": ("video", {"frames": 22, "height": 2, "width": 3}, {}),
    "other_geometry": ("video", {"frames": 6, "height": 3, "width": 4}, OTHER_VIDEO),
    "four_tiles": ("video", {"frames": 7, "height": 17, "width": 18}, {"decoder_num_layers": 1}),
    "three_tiles_meet": ("video", {"frames": 17, "height": 2, "width": 29}, {}),
    "deep": (
        "video",
        {"frames": 7, "height": 4, "width": 4},
        {"decoder_num_layers": 36, "decoder_attention_head_dim": 32},
    ),
    "small_frame": ("frame", {"height": 32, "width": 48}, {}),
    "frame_of_other_geometry": ("frame", {"height": 24, "width": 16}, OTHER_VIDEO),
    "frame_of_six_tiles": ("frame", {"height": 464, "width": 272}, {}),
    "short_sound": ("audio", {"length": 1}, {"gain": 3}),
    "released_rates": ("audio", {"length": 23}, RELEASED_AUDIO),
}
TOO_LARGE_FOR_THE_REFERENCE = {"four_tiles", "three_tiles_meet", "deep", "frame_of_six_tiles", "released_rates"}


def cases_of(part):
    names = [name for name, case in CASES.items() if case[0] == part]
    small = [name for name in names if name not in TOO_LARGE_FOR_THE_REFERENCE and DEVICE == "cpu"]
    return [(name, "reference") for name in small] + [(name, DEVICE) for name in names]


class Case:
    def __init__(self, cases, name):
        self.part, self.sizes, overrides = CASES[name]
        self.folder = cases / name
        if not (self.folder / "results.npz").exists():
            import autoencoder_cases

            results = getattr(autoencoder_cases, self.part)(self.folder, **self.sizes, **overrides)
            np.savez(self.folder / "results.npz", **results)
        self.results = np.load(self.folder / "results.npz")

    def run(self, backend=DEVICE, status=0, **request):
        request = json.dumps({"part": self.part} | self.sizes | request)
        command = [program("vae_driver"), self.folder, backend, request]
        run = subprocess.run(command, input=self.results["input"].tobytes(), capture_output=True)
        assert run.returncode == status, run.stderr[-1000:]
        return run

    def ours_and_exact(self, backend):
        exact = self.results["exact"]
        return np.frombuffer(self.run(backend).stdout, exact.dtype).reshape(exact.shape), exact


@pytest.fixture(scope="module")
def cases(tmp_path_factory):
    return Path(os.environ.get("SLUICE_TEST_CASES") or tmp_path_factory.mktemp("cases"))


def distance(ours, exact):
    return np.sqrt(np.mean((ours.astype(float) - exact) ** 2))


@pytest.mark.parametrize(("name", "backend"), cases_of("video"))
def test_MiniMax_video_decoder(cases, name, backend):
    case = Case(cases, name)
    ours, exact = case.ours_and_exact(backend)
    narrow = case.results["narrow"]
    print(f"levels of 255: {distance(ours, exact):.3f}, diffusers in bfloat16 {distance(narrow, exact):.3f}")
    assert exact.std() > 30
    if backend == "reference":
        assert distance(ours, exact) < 0.02  # a few pixels round the other way
    assert distance(ours, exact) <= 1.1 * distance(narrow, exact)
    assert np.abs(ours.astype(int) - exact).max() <= 2 * np.abs(narrow.astype(int) - exact).max()


@pytest.mark.parametrize(("name", "backend"), cases_of("frame"))
def test_MiniMax_frame_encoder(cases, name, backend):
    """Both run in float32, so only a few latents may round to another float16."""
    ours, exact = Case(cases, name).ours_and_exact(backend)
    print(f"distance {distance(ours, exact):.2e} of {exact.std():.2f}")
    np.testing.assert_allclose(ours, exact, rtol=2e-3, atol=4e-3)
    assert np.mean(np.abs(ours - exact) > 1e-5) < 0.02


@pytest.mark.parametrize(("name", "backend"), cases_of("audio"))
def test_MiniMax_audio_decoder(cases, name, backend):
    ours, exact = Case(cases, name).ours_and_exact(backend)
    print(f"distance {distance(ours, exact):.2e} of {exact.std():.2f}, {np.mean(np.abs(exact) == 1):.1%} clipped")
    assert exact.std() > 0.05
    np.testing.assert_allclose(ours, exact, atol=5e-5)


def test_MiniMax_frames_leave_before_the_end_and_a_report_can_cancel(cases):
    case = Case(cases, "three_tiles_meet")
    whole, cancelled = case.run(), case.run(status=1, cancel_at=7)
    assert whole.stderr.decode().splitlines() == [f"{done} of 9" for done in range(1, 10)]
    assert cancelled.stderr.endswith(b"7 of 9\ncancelled")
    assert len(cancelled.stdout) >= 17 * case.results["exact"][0].size
    assert whole.stdout.startswith(cancelled.stdout) and whole.stdout != cancelled.stdout


@pytest.mark.parametrize("name", ["four_chunks", "small_frame", "short_sound"])
def test_MiniMax_autoencoders_run_on_dummy_weights(cases, name):
    case = Case(cases, name)
    ours = np.frombuffer(case.run(dummy=True).stdout, case.results["exact"].dtype)
    assert ours.size == case.results["exact"].size and np.isfinite(ours).all() and len(np.unique(ours)) > 100


@pytest.mark.parametrize(
    ("name", "key", "value"),
    [
        ("four_chunks", "token_drop", 5),
        ("four_chunks", "out_channels", 4),
        ("four_chunks", "latents_mean", [0.5]),
        ("four_chunks", "latents_std", [0] * 24),
        ("four_chunks", "decoder_rope_dim_ratio", 0.5),
        ("four_chunks", "spatial_downsample_factors", [2] * 7),
        ("small_frame", "spatial_downsample_factors", [2] * 4),
        ("small_frame", "temporal_downsample_factors", [1, 2, 1, 1, 1, 2]),
        ("small_frame", "spatial_padding_mode", "replicate"),
        ("small_frame", "norm_num_groups", 5),
        ("short_sound", "decoder_rates", []),
        ("short_sound", "decoder_dim", 8),
        ("short_sound", "decoder_kernel_sizes", [9, 9, 8, 15]),
        ("short_sound", "resblock_kernel_sizes", [3, 8]),
        ("short_sound", "resblock_dilation_sizes", [1, 3]),
        ("short_sound", "resblock_dilation_sizes", [[1, 3], [0, 5]]),
    ],
)
def test_MiniMax_autoencoders_refuse_a_config_by_name(cases, name, key, value):
    assert f": {key} is" in Case(cases, name).run(status=1, overrides={key: value}).stderr.decode()


def test_MiniMax_video_decoder_refuses_a_part_of_a_chunk(cases):
    run = Case(cases, "four_chunks").run(status=1, frames=11, height=4)
    assert run.stderr == b"a video has 5n + 2 frames of latents, not 11"
