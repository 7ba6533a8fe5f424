"""Writes tests/data/expected/drafts.json: the logits of drafters in float32, for the bundled checkpoints.

MTP is stated with transformers' modules, at the positions that its paper gives it. DFlash is its authors' own class
(github.com/z-lab/dflash, which must be importable) on weights that the test makes again from their shapes.
"""

import copy
import json
from pathlib import Path
from typing import Any

import torch
import transformers
from dflash.model import DFlashDraftModel, extract_context_feature
from make_expected import EXPECTED, write
from oracle import Json, Oracle, Tensors, dequantised, text_state
from safetensors.torch import load_file
from torch import Tensor

POSITIONS = (1, 2, 11, 63, 78)  # of the token that the drafts follow
DRAFTS = 3
DFLASH: Json = {
    "hidden_size": 256,
    "intermediate_size": 128,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "head_dim": 128,
    "rms_norm_eps": 1e-6,
    "rope_theta": 1e6,
    "max_position_embeddings": 32768,
    "num_target_layers": 3,
    "block_size": 8,
    "dflash_config": {"mask_token_id": 2100, "target_layer_ids": [0, 1]},
}
SLIDING: Json = {"use_sliding_window": True, "sliding_window": 9, "layer_types": ["sliding_attention"] * 2}


def load(name: str) -> tuple[Any, Tensors, list[int]]:
    folder = Path(EXPECTED.parent / "checkpoints" / name)
    stored = {key: tensor for file in folder.glob("*.safetensors") for key, tensor in load_file(file).items()}
    model = Oracle(json.loads((folder / "config.json").read_text()), stored).models[torch.float32]
    return model, dequantised(stored), json.loads((EXPECTED / f"{name}.json").read_text())["tokens"]


def likeliest(logits: Tensor) -> list[tuple[int, float]]:
    values, tokens = logits.topk(4)
    return [(token, round(value, 4)) for token, value in zip(tokens.tolist(), values.tolist(), strict=True)]


def mtp(name: str) -> Json:
    model, weights, tokens = load(name)
    own = {key.removeprefix("mtp."): tensor for key, tensor in weights.items() if key.startswith("mtp.")}
    config = copy.deepcopy(model.config)
    config.num_hidden_layers, config.layer_types = 1, ["full_attention"]
    layer = type(model.model)(config).float().eval()
    state = text_state({key: own[key] for key in own if key.startswith(("layers.", "norm."))}, config)
    layer.load_state_dict(state | {"embed_tokens.weight": model.model.embed_tokens.weight})

    def normed(x: Tensor, kind: str) -> Tensor:
        return torch.rms_norm(x, x.shape[-1:], 1 + own[f"pre_fc_norm_{kind}.weight"], config.rms_norm_eps)

    def chain(position: int) -> list[list[tuple[int, float]]]:
        hidden = model.model(torch.tensor([tokens[:position]]), use_cache=False).last_hidden_state[0]
        following, drafts = tokens[1 : position + 1], []
        for _ in range(DRAFTS):
            embedded = model.model.embed_tokens(torch.tensor(following))
            joined = torch.cat((normed(embedded, "embedding"), normed(hidden, "hidden")), dim=-1) @ own["fc.weight"].T
            output = layer(inputs_embeds=joined[None], use_cache=False).last_hidden_state[0, -1:]
            drafts.append(likeliest(model.lm_head(output)[0]))
            hidden, following = torch.cat((hidden, output)), [*following, drafts[-1][0][0]]
        return drafts

    return {"checkpoint": name, "logits": [chain(position) for position in POSITIONS]}


def made_up(index: int, shape: torch.Size) -> Tensor:
    """Uniform, from the square of a linear sequence modulo a prime. A vector is a norm's scale."""
    prime = 65521
    line = (torch.arange(shape.numel()) * 40503 + index * 977) % 1000003
    uniform = (line * line % prime / prime - 0.5).view(shape)
    return 1 + uniform if len(shape) == 1 else uniform / 4


def dflash(name: str, settings: Json) -> Json:
    model, _, tokens = load(name)
    config = transformers.Qwen3Config(**copy.deepcopy(settings), attn_implementation="eager")
    drafter = DFlashDraftModel(config).float().eval()
    shapes = {key: tensor.shape for key, tensor in sorted(drafter.state_dict().items())}
    drafter.load_state_dict({key: made_up(index, shape) for index, (key, shape) in enumerate(shapes.items())})

    def block(position: int) -> list[list[tuple[int, float]]]:
        states = model.model(torch.tensor([tokens[:position]]), output_hidden_states=True).hidden_states
        positions = torch.arange(position + 1 + DRAFTS)
        mask = None
        if window := settings.get("sliding_window"):  # vLLM makes such layers causal
            age = positions[position:, None] - positions
            mask = torch.where((age >= 0) & (age < window), 0.0, -torch.inf)[None, None]
        output = drafter(
            position_ids=positions[None],
            attention_mask=mask,
            noise_embedding=model.model.embed_tokens(
                torch.tensor([[tokens[position]] + [drafter.mask_token_id] * DRAFTS])
            ),
            target_hidden=extract_context_feature(states, drafter.target_layer_ids),
        )
        return [likeliest(row) for row in model.lm_head(output[0, 1:])]

    logits = [block(position) for position in POSITIONS]
    return {"checkpoint": name, "config": settings, "tensors": list(shapes.items()), "logits": logits}


if __name__ == "__main__":
    torch.set_grad_enabled(False)
    drafters = {
        "mtp": mtp("qwen3_5-moe-nvfp4"),
        "dflash": dflash("qwen3-nvfp4a16", DFLASH),
        "sliding_dflash": dflash("qwen3-nvfp4a16", DFLASH | SLIDING),
    }
    write("drafts", {"positions": POSITIONS, **drafters})
