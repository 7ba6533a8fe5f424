"""Holds each stage of MiniMax-H3, and the whole pipeline, to diffusers."""

import json
import os
import shutil
import subprocess
from pathlib import Path

import pytest
import torch
from driving import BACKENDS, Refused
from programs import program
from safetensors.torch import load_file, save_file

REQUESTS = ["text", "both", "last"]
REFERENCE_LIMIT = 0.01  # of bfloat16's distance; both sides are in float32


class Release:
    def __init__(self, folder):
        self.folder = folder
        self.expected = torch.load(folder / "expected.pt")

    def run(self, stage, backend="reference", **request):
        run = subprocess.run(
            [program("diffusion_driver"), ".", backend],
            input=json.dumps({"stage": stage} | request).encode(),
            capture_output=True,
            cwd=self.folder,
        )
        if run.returncode == 1:
            raise Refused(run.stderr.decode())
        assert run.returncode == 0, run.stderr[-1000:]
        return torch.frombuffer(bytearray(run.stdout), dtype=torch.float32)

    def velocities(self, name, backend, scratch, **options):
        case = self.expected[name]
        files = {"latents": case["latents"], "encoded": case["encoder"]["exact"]}
        for key, tensor in files.items():
            tensor.numpy().tofile(scratch / key)
        options |= {key: str(scratch / key) for key in files} | case["request"]
        ours = self.run("transformer", backend, tags=case["tags"], step=self.expected["step"], **options)
        exact = case["transformer"]["exact"]
        return ours.view(exact.shape) * (exact != 0)  # a row's columns for the other modality mean nothing


@pytest.fixture(scope="module")
def release(tmp_path_factory):
    if folder := os.environ.get("SLUICE_TEST_VIDEO"):
        return Release(Path(folder).resolve())
    from tiny_video import prepare

    return Release(prepare(tmp_path_factory.mktemp("minimax")))


def assert_accurate(ours, expected, backend):
    """A fast back end may be twice as far off as diffusers in bfloat16."""
    exact = expected["exact"]
    limit = expected["bfloat16"] * (REFERENCE_LIMIT if backend == "reference" else 2)
    distance = float((ours.reshape(exact.shape) - exact).abs().mean())
    print(f"distance {distance:.6f}, limit {limit:.6f}")
    assert distance <= limit < 0.2 * exact.float().std()


def test_MiniMax_noise_is_torchs(release):
    counts, seed = [16, 1000, 17, 4096], 2**33 + 5
    generator = torch.Generator().manual_seed(seed)
    expected = torch.cat([torch.randn(count, generator=generator) for count in counts])
    torch.testing.assert_close(release.run("noise", counts=counts, seed=seed), expected, atol=1e-5, rtol=0)


def test_MiniMax_scheduler(release):
    for levels, steps in release.expected["schedules"].items():
        ours = release.run("schedules", num_inference_steps=levels)
        torch.testing.assert_close(ours, steps.flatten(), atol=1e-6, rtol=0)


@pytest.mark.parametrize("name", ["both", "last"])
def test_MiniMax_keyframes_have_pillows_bytes(release, name):
    case = release.expected[name]
    assert release.run("keyframes", **case["request"]).tolist() == sum(case["keyframes"], [])


@pytest.mark.parametrize("backend", BACKENDS)
class TestMiniMax:
    @pytest.mark.parametrize("name", REQUESTS)
    def test_encoder(self, release, name, backend):
        case = release.expected[name]
        assert_accurate(release.run("encoder", backend, **case["request"]), case["encoder"], backend)

    @pytest.mark.parametrize("file", ["llama.gguf", "comfy_encoder.safetensors"])
    def test_encoder_in_another_format(self, release, file, backend):
        ours = release.run("encoder", backend, text_encoder=file, **release.expected["text"]["request"])
        assert_accurate(ours, release.expected[file], backend)

    @pytest.mark.parametrize("name", REQUESTS)
    def test_transformer(self, release, name, backend, tmp_path):
        assert_accurate(release.velocities(name, backend, tmp_path), release.expected[name]["transformer"], backend)

    @pytest.mark.parametrize("file", ["nvfp4", "mixed.gguf", "pruned.safetensors", "comfy.safetensors"])
    def test_transformer_in_another_format(self, release, file, backend, tmp_path):
        ours = release.velocities("both", backend, tmp_path, transformer=file)
        assert_accurate(ours, release.expected[file], backend)

    @pytest.mark.parametrize("name", REQUESTS)
    def test_pipeline(self, release, name, backend):
        case = release.expected[name]
        ours = release.run("pipeline", backend, **case["request"])
        sound, frames = case["sound"]["exact"], case["frames"]["exact"]
        samples = len(ours) - case["length"] * frames[0].numel()
        assert samples == 2 * (case["length"] * 320 // 24)
        shared = min(samples // 2, len(sound))  # diffusers ends on a whole latent, and Sluice with the frames
        assert_accurate(ours[: 2 * shared], case["sound"] | {"exact": sound[:shared]}, backend)
        kept = ours[samples:].view(case["length"], -1)[:: release.expected["frame_stride"]]
        assert_accurate(kept, case["frames"], backend)


def marker(**settings):
    return torch.tensor(list(json.dumps(settings).encode()), dtype=torch.uint8)


@pytest.mark.parametrize(
    ("leaf", "tensor", "cause"),
    [
        ("comfy_quant", marker(format="int8_tensorwise", convrot=True), "convrot"),
        ("comfy_quant", marker(format="mxfp8"), "mxfp8"),
        ("comfy_quant", marker(format="int8_tensorwise"), "the weight has dtype U8"),
        ("comfy_quant", marker()[:1], "fc2.comfy_quant"),
        ("weight_scale", torch.ones(128, 4).to(torch.float8_e4m3fn), r"shape \[128, 4\]"),
        ("pre_quant_scale", torch.ones(7), r"shape \[7\]"),
        ("lora_A", torch.ones(7), "no part of the model uses"),
    ],
)
def test_MiniMax_names_what_is_wrong_with_a_single_file(release, tmp_path, leaf, tensor, cause):
    file = tmp_path / "changed.safetensors"
    save_file(load_file(release.folder / "comfy.safetensors") | {f"blocks.1.mlp.fc2.{leaf}": tensor}, file)
    with pytest.raises(Refused, match=cause):
        release.run("pipeline", prompt="Rain.", transformer=str(file))


def test_MiniMax_refuses_one_part_for_another(release):
    for parts in ({"transformer": "llama.gguf"}, {"text_encoder": "mixed.gguf"}, {"text_encoder": "comfy.safetensors"}):
        with pytest.raises(Refused, match="is missing"):
            release.run("pipeline", prompt="Rain.", **parts)


def test_MiniMax_without_a_tower_refuses_keyframes(release):
    with pytest.raises(Refused, match="needs the text encoder's vision tower"):
        release.run("pipeline", text_encoder="llama.gguf", **release.expected["last"]["request"])


@pytest.mark.parametrize(
    ("file", "changes", "cause"),
    [
        ("modular_model_index.json", {"_class_name": "FluxPipeline"}, "_class_name.*FluxPipeline"),
        ("modular_model_index.json", {"_class_name": "MiniMaxH3Pipeline"}, "name the folder above FL2VA"),
        ("transformer/config.json", None, "transformer has no config.json"),
        ("transformer/config.json", {"num_layers": 1}, "no part of the model uses the tensor transformer_blocks.1"),
        ("transformer/config.json", {"patch_size": [2, 2, 2]}, "patch_size"),
        ("transformer/config.json", {"rope_freq_dim": 22}, "rope_freq_dim"),
        ("scheduler/scheduler_config.json", {"stochastic_sampling": True}, "stochastic_sampling"),
        ("audio_vae/config.json", {"sampling_rate": 44100}, "sampling_rate"),
        ("text_encoder/config.json", {"architectures": ["LlamaForCausalLM"]}, "must be Qwen3VL"),
    ],
)
def test_MiniMax_names_what_it_cannot_load(release, tmp_path, file, changes, cause):
    changed = Release(shutil.copytree(release.folder, tmp_path / "copy", copy_function=os.symlink))
    path = changed.folder / file
    config = json.loads(path.read_text())
    path.unlink()
    if changes:
        path.write_text(json.dumps(config | changes))
    with pytest.raises(Refused, match=cause):
        changed.run("pipeline", prompt="Rain.")
