"""Tiny autoencoders, inputs for them, and what the steps of diffusers' pipeline make of those."""

from types import SimpleNamespace

import numpy as np
import tiny_autoencoders
import torch
from diffusers.modular_pipelines import PipelineState
from diffusers.modular_pipelines.minimax_h3 import MiniMaxH3ModularPipeline, decoders, encoders
from diffusers.video_processor import VideoProcessor

torch.set_num_threads(1)
torch.set_grad_enabled(False)

PIXELS = {name: getattr(MiniMaxH3ModularPipeline, name).fget(None) for name in ("pixel_mean", "pixel_std")}


def run(step, components, **inputs):
    state = PipelineState(values=inputs)
    return step(SimpleNamespace(_execution_device="cpu", **components), state)[1]


def narrowed(model):
    """As from_pretrained loads it in bfloat16, for which that would need accelerate."""
    for name, parameter in model.named_parameters():
        if not set(name.split(".")) & set(model._keep_in_fp32_modules):
            parameter.data = parameter.data.bfloat16()
    return model


def video(folder, frames, height, width, **overrides):
    model = tiny_autoencoders.video_autoencoder(**overrides)
    model.save_pretrained(folder)
    latents = torch.randn(1, model.config.latent_channels, frames, height, width)

    def decode(vae):
        components = PIXELS | {"vae": vae, "video_processor": VideoProcessor(do_normalize=False)}
        state = run(decoders.MiniMaxH3VideoDecodeStep(), components, latents=latents, output_type="pil")
        return np.stack(state.get("videos")[0])

    return {"input": latents[0].permute(1, 2, 3, 0), "exact": decode(model), "narrow": decode(narrowed(model))}


def frame(folder, height, width, **overrides):
    model = tiny_autoencoders.video_autoencoder(**overrides)
    model.save_pretrained(folder)
    pixels, side = torch.randint(256, (height, width, 3)), model.spatial_compression_ratio
    shape = (model.config.latent_channels, height // side, width // side)
    noise = torch.randn(shape, generator=torch.Generator().manual_seed(42))
    latents = encoders.encode_vae_condition(model, pixels.permute(2, 0, 1)[None, :, None], *PIXELS.values(), 42)
    return {"input": torch.cat([pixels.flatten(), noise.flatten()]), "exact": latents[0].permute(1, 2, 3, 0)}


def audio(folder, length, gain=1, **overrides):
    model = tiny_autoencoders.audio_autoencoder(**overrides)
    model.decoder.conv_post.weight_g *= gain
    model.save_pretrained(folder)
    latents = torch.randn(2, model.config.latent_channels, length)
    components = {"audio_vae": model, "audio_sampling_rate": model.config.sampling_rate}
    sound = run(decoders.MiniMaxH3AudioDecodeStep(), components, audio_latents=latents).get("audio")
    return {"input": latents.mT, "exact": sound[0].T}
