"""What can be known without the weights stops a command before they are downloaded."""

import json

import pytest
from mock_hub import MODEL, MockHub
from programs import CONFIGS, DENSE, ON_CPU, refusal, sluice
from videos import MINIMAX, NEEDS_FFMPEG

FILES = {file.name: file.read_bytes() for file in DENSE.iterdir()}
WEIGHTS = "model.safetensors"
COMPLETE = ["complete", MODEL, "Monday,", *ON_CPU, "--temperature=0", "--max-tokens=1"]


def config(**changes):
    return {"config.json": json.dumps(json.loads(FILES["config.json"]) | changes).encode()}


def online(hub, home):
    return {
        "HF_HUB_OFFLINE": "",
        "HF_ENDPOINT": hub.url,
        "HF_HUB_CACHE": str(home),
        "HF_HUB_DISABLE_IMPLICIT_TOKEN": "1",
    }


@pytest.mark.parametrize(
    ("command", "files", "message"),
    [
        (COMPLETE, config(architectures=["OtherForCausalLM"]), "supports only"),
        (["pull", MODEL], config(architectures=["OtherForCausalLM"]), "supports only"),
        (COMPLETE, config(quantization_config={"quant_method": "bitsandbytes"}), "quant_method"),
        (COMPLETE, {"config.json": (CONFIGS / "Qwen3.8-2.4T-A95B/config.json").read_bytes()}, "the model needs"),
        (COMPLETE, {"tokenizer.json": b"{"}, "tokenizer.json"),
        ([*COMPLETE, "--max-model-len=1M"], {}, "--max-model-len"),
        ([*COMPLETE, "--chat-template=missing.jinja"], {}, "missing.jinja"),
        ([*COMPLETE, "--device=cuda"], {}, "--device cpu"),
    ],
)
def test_useless_weights_are_not_downloaded(tmp_path, command, files, message):
    with MockHub(FILES | files) as hub:
        line = refusal(*command, env=online(hub, tmp_path) | {"CUDA_VISIBLE_DEVICES": ""})
    assert message in line
    assert "were not downloaded" in line
    assert WEIGHTS not in hub.downloads()


def test_a_downloaded_model_runs_on_its_real_weights(tmp_path):
    with MockHub(FILES) as hub:
        assert [sluice(*COMPLETE, env=online(hub, tmp_path)).stdout for _ in range(2)] == [" Tuesday\n"] * 2
    assert hub.downloads().count(WEIGHTS) == 1


@NEEDS_FFMPEG
def test_MiniMax_is_known_by_its_configs_before_any_weights(serve, tmp_path):
    files = {str(file.relative_to(MINIMAX)): file.read_bytes() for file in MINIMAX.rglob("*.json")}
    parts = "transformer", "transformer_ref", "vae", "audio_vae"
    weights = {f"{part}/diffusion_pytorch_model.safetensors": part.encode() for part in parts}
    weights["text_encoder/model.safetensors"] = b"unread"
    with MockHub(files | weights) as hub:
        env = online(hub, tmp_path)
        assert "use `sluice video`" in refusal(*COMPLETE, env=env)
        with serve(MODEL, *ON_CPU, "--load-format=dummy", env=env):
            pass
        video = ["video", MODEL, "Rain", *ON_CPU, "--seconds=60", "-o", tmp_path / "out.mp4"]
        assert "were not downloaded" in refusal(*video, env=env)
        assert not weights.keys() & hub.downloads()
        sluice("pull", MODEL, env=env)
        assert weights.keys() - hub.downloads() == {"transformer_ref/diffusion_pytorch_model.safetensors"}
