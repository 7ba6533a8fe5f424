"""MiniMax-H3's autoencoders with the release's geometry, few channels and random weights."""

import diffusers
import torch


def latent_statistics(channels):
    return {"latents_mean": torch.randn(channels).tolist(), "latents_std": (0.5 + torch.rand(channels)).tolist()}


@torch.no_grad()
def randomised(model):
    """Matrices keep their inputs' size, and whatever starts as a constant gets a spread."""
    for name, tensor in model.state_dict().items():
        if name.endswith("filter"):
            tensor += 0.03 * torch.randn_like(tensor)  # it was symmetric
        elif name.endswith("weight_g"):
            tensor.uniform_(0.4, 1.6 if ".ups." in name else 0.9)
        elif tensor.ndim > 1 and "weight" in name:
            tensor.normal_(0, tensor[0].numel() ** -0.5)
        else:
            tensor.normal_(1 if name.endswith("weight") else 0, 0.1 if name.endswith("bias") else 0.4)
    return model.eval()


def video_autoencoder(**overrides):
    torch.manual_seed(1)
    config = {"block_out_channels": (8, 16, 16, 24, 32, 32), "layers_per_block": 1, "norm_num_groups": 4}
    config |= {"decoder_num_layers": 2, "decoder_num_attention_heads": 2, "decoder_ffn_mult": 2}
    config |= latent_statistics(overrides.get("latent_channels", 24))
    return randomised(diffusers.AutoencoderKLMiniMaxH3(**config | overrides))


def audio_autoencoder(**overrides):
    torch.manual_seed(2)
    config = {"encoder_dim": 2, "latent_dim": 64, "decoder_dim": 128, "decoder_rates": (5, 5, 4, 8)}
    config |= {"decoder_kernel_sizes": (9, 9, 8, 16), "resblock_kernel_sizes": (3, 7)}
    config |= {"resblock_dilation_sizes": ((1, 3), (1, 5))} | latent_statistics(overrides.get("latent_channels", 32))
    return randomised(diffusers.AutoencoderKLMiniMaxH3Audio(**config | overrides))
