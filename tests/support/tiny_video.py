"""A tiny MiniMax-H3 with random weights, and what diffusers makes of it.

`python tiny_video.py FOLDER` writes both, for a machine that lacks diffusers; SLUICE_TEST_VIDEO then names the folder.
"""

import copy
import json
import random
import shutil
import sys
from pathlib import Path

import diffusers
import torch
import transformers
from pictures import picture
from programs import HYBRID
from tiny_autoencoders import audio_autoencoder, video_autoencoder
from tiny_models import random_like
from video_formats import encoder_formats, transformer_formats

CANVAS = {"canvas_short_edge": 64, "canvas_max_pixels": 64 * 96}
ROPE = {"rope_type": "default", "rope_theta": 500.0, "mrope_section": [14, 10, 8], "mrope_interleaved": True}
TEXT = {"vocab_size": 2048, "hidden_size": 64, "intermediate_size": 64, "num_hidden_layers": 52, "head_dim": 64}
TEXT |= {"num_attention_heads": 1, "num_key_value_heads": 1, "rope_parameters": ROPE}
TOWER = {"depth": 2, "hidden_size": 64, "intermediate_size": 64, "num_heads": 1, "out_hidden_size": 64}
TOWER |= {"num_position_embeddings": 25, "deepstack_visual_indexes": [0]}
MARKERS = {"vision_start_token_id": 2024, "vision_end_token_id": 2025, "image_token_id": 2027, "video_token_id": 2028}
PREPROCESSING = {"patch_size": 16, "image_mean": [0.4, 0.5, 0.6], "image_std": [0.3, 0.2, 0.4]}
PREPROCESSING |= {"size": {"shortest_edge": 8192, "longest_edge": 65536}}
TRANSFORMER = {"num_attention_heads": 2, "hidden_size": 128, "num_layers": 2, "num_refiner_layers": 1, "ffn_dim": 256}
TRANSFORMER |= {"text_dim": 64, "freq_dim": 32, "time_embed_hidden_dim": 96, "time_embed_dim": 64, "rope_theta": 300.0}
TRANSFORMER |= {"norm_eps": 0.1, "qk_norm_eps": 0.03, "final_norm_eps": 0.3}
SOUND = {"encoder_rates": (2, 4), "decoder_rates": (4, 2), "decoder_kernel_sizes": (8, 4), "decoder_dim": 32}

PICTURES = {"wide.png": (150, 97), "tall.png": (75, 131)}
REQUEST = {"prompt": "A kettle boils, then whistles.", "num_frames": 120, "num_inference_steps": 4}
REQUESTS = {
    "text": REQUEST | {"width": 64, "height": 96, "seed": 7},
    "both": REQUEST | {"image": "wide.png", "last_image": "tall.png", "seed": 2**40 + 1},
    "last": REQUEST | {"last_image": "tall.png", "width": 32, "height": 64, "num_frames": 130, "seed": 0},
}
STEP = 1  # whose velocities are kept
FRAME_STRIDE = 9  # of the frames that are kept


@torch.no_grad()
def randomised(model):
    """In values that bfloat16 holds."""
    for name, tensor in model.state_dict().items():
        tensor.copy_(random_like(name, tensor, model.get_submodule(name.rpartition(".")[0])).bfloat16())
    return model.eval()


def in_bfloat16(model):
    """As a release is loaded, which leaves frequencies and some of diffusers' modules in float32."""
    narrow = copy.deepcopy(model)
    for name, weight in narrow.named_parameters():
        if not any(kept in name for kept in getattr(model, "_keep_in_fp32_modules", None) or []):
            weight.data = weight.data.bfloat16()
    return narrow


def save_pipeline(folder):
    """Returns the components."""
    tokenizer = transformers.AutoTokenizer.from_pretrained(HYBRID)
    images = transformers.Qwen2VLImageProcessor(**PREPROCESSING)
    parts = {"vae": video_autoencoder(), "audio_vae": audio_autoencoder(**SOUND, sampling_rate=320)}
    for weight in parts["vae"].parameters():
        weight.data = weight.data.bfloat16().float()  # so that both sides start from the same values on a GPU
    torch.manual_seed(0)
    random.seed(0)
    config = transformers.Qwen3VLConfig(text_config=TEXT, vision_config=TOWER, **MARKERS)
    parts["text_encoder"] = randomised(transformers.Qwen3VLForConditionalGeneration(config))
    parts["transformer"] = randomised(diffusers.MiniMaxH3Transformer3DModel(**TRANSFORMER))
    parts |= {"scheduler": diffusers.MiniMaxH3Scheduler(11.0), "audio_scheduler": diffusers.MiniMaxH3Scheduler(2.5)}
    for name, part in parts.items():
        narrow = in_bfloat16(part) if name in ("text_encoder", "transformer") else part
        narrow.save_pretrained(folder / name, **({"max_shard_size": "2MB"} if name == "transformer" else {}))
    images.save_pretrained(folder / "processor")
    (folder / "tokenizer").mkdir()
    shutil.copy(HYBRID / "tokenizer.json", folder / "tokenizer")
    (folder / "modular_model_index.json").write_text(json.dumps({"_class_name": "MiniMaxH3ModularPipeline"} | CANVAS))
    processor = transformers.Qwen3VLProcessor(images, tokenizer, transformers.Qwen3VLVideoProcessor())
    return parts | {"tokenizer": tokenizer, "processor": processor}


def generate(parts, request):
    """The pipeline's state at its end, and the transformer's arguments at STEP."""
    pipeline = diffusers.MiniMaxH3Blocks().init_pipeline()
    pipeline.update_components(**parts, **CANVAS)
    calls = []
    hook = parts["transformer"].register_forward_pre_hook(
        lambda _, __, arguments: calls.append(copy.deepcopy(arguments)), with_kwargs=True
    )
    inputs = {key: picture(*PICTURES[value]) if "image" in key else value for key, value in request.items()}
    state = pipeline(generator=torch.Generator().manual_seed(inputs.pop("seed")), output_type="pt", **inputs)
    hook.remove()
    return state, calls[STEP]


def side_by_side(video, audio, keyframe_rows):
    """As Sluice has rows: the keyframes, the audio and the video, each with zeros in the other modality's columns."""
    rows = torch.block_diag(video[0].float(), audio[0].float())
    return torch.cat((rows[:keyframe_rows], rows[video.shape[1] :], rows[keyframe_rows : video.shape[1]]))


def keyframe_rows_of(call):
    return int(call["audio_indices"][0]) - len(call["text_indices"])


def velocities(transformer, call):
    keyframe_rows = keyframe_rows_of(call)
    return side_by_side(*transformer(**call), keyframe_rows)[keyframe_rows:]


def encoded(parts, encoder, request):
    blocks = diffusers.MiniMaxH3Blocks().sub_blocks["text_encoder"].init_pipeline()
    blocks.update_components(text_encoder=encoder, tokenizer=parts["tokenizer"], processor=parts["processor"])
    return blocks(prompt=request["prompt"]).get("prompt_embeds")


def expectation(exact, narrow):
    """A result in float32, and how far from it that in bfloat16 lies."""
    distance = (narrow.float() - exact.float()).abs().mean()
    return {"exact": exact.clone(), "bfloat16": float(distance)}


def results_of(state):
    frames = (255 * state.get("videos")[0].permute(0, 2, 3, 1)).round().byte()
    sound = state.get("audio")[0].T
    return {"encoder": state.get("prompt_embeds"), "frames": frames[::FRAME_STRIDE], "sound": sound}


def schedules(parts, levels):
    """Each step's time, and how far a unit of velocity takes a sample."""
    steps = []
    for scheduler in (parts["scheduler"], parts["audio_scheduler"]):
        scheduler.set_timesteps(levels)
        steps += [(t, scheduler.step(torch.ones(()), t, torch.zeros(())).prev_sample) for t in scheduler.timesteps]
    return torch.tensor(steps)


@torch.no_grad()
def prepare(folder):
    parts = save_pipeline(folder)
    for name, size in PICTURES.items():
        picture(*size).save(folder / name)
    narrow = parts | {name: in_bfloat16(parts[name]) for name in ("text_encoder", "transformer")}
    narrow["vae"] = copy.deepcopy(parts["vae"])
    narrow["vae"].decoder.forward = torch.autocast("cpu", torch.bfloat16)(narrow["vae"].decoder.forward)

    expected = {"step": STEP, "frame_stride": FRAME_STRIDE, "schedules": {n: schedules(parts, n) for n in (2, 50, 200)}}
    calls = {}
    for name, request in REQUESTS.items():
        state, call = generate(parts, request)
        calls[name], rounded = call, results_of(generate(narrow, request)[0])
        expected[name] = {stage: expectation(exact, rounded[stage]) for stage, exact in results_of(state).items()} | {
            "request": request,
            "length": state.get("num_frames"),
            "keyframes": [list(frame.tobytes()) for frame in state.get("keyframes") or []],
            "tags": state.get("text_token_tags").tolist(),
            "latents": side_by_side(call["hidden_states"], call["audio_hidden_states"], keyframe_rows_of(call)),
            "transformer": expectation(*(velocities(each["transformer"], call) for each in (parts, narrow))),
        }
    for name, model in transformer_formats(parts["transformer"], folder):
        expected[name] = expectation(*(velocities(each, calls["both"]) for each in (model, in_bfloat16(model))))
    for name, model in encoder_formats(parts["text_encoder"], folder):
        expected[name] = expectation(*(encoded(parts, each, REQUESTS["text"]) for each in (model, in_bfloat16(model))))
    torch.save(expected, folder / "expected.pt")
    return folder


if __name__ == "__main__":
    prepare(Path(sys.argv[1]))
