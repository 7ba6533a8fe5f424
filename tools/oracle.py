"""Log probabilities from unmodified transformers on dequantised weights. It shares nothing with Sluice's loader."""

import re
from collections.abc import Sequence
from typing import Any

import torch
import transformers
from torch import Tensor

Json = dict[str, Any]
Tensors = dict[str, Tensor]

NESTED_PREFIX = "model.language_model."
NVFP4_GROUP = 16
FP8_BLOCK = 128
E2M1_MAGNITUDES = (0.0, 0.5, 1.0, 1.5, 2.0, 3.0, 4.0, 6.0)


def dequantised(stored: Tensors) -> Tensors:
    """Float32 weights under the names of an unquantised checkpoint."""
    magnitudes = torch.tensor(E2M1_MAGNITUDES, device=next(iter(stored.values())).device)
    e2m1 = torch.cat((magnitudes, -magnitudes))
    weights = {}
    for name, tensor in stored.items():
        module, _, leaf = name.rpartition(".")
        if "scale" in leaf:
            continue
        if tensor.dtype == torch.uint8:
            nibbles = torch.stack((tensor % 16, tensor // 16), dim=-1).int()
            groups = e2m1[nibbles].view(len(tensor), -1, NVFP4_GROUP)
            values = (groups * stored[f"{module}.weight_scale"].float()[..., None]).flatten(1)
            if leaf == "weight_packed":
                weights[f"{module}.weight"] = values / stored[f"{module}.weight_global_scale"]
            else:
                weights[name] = values * stored[f"{module}.weight_scale_2"]
        elif tensor.dtype != torch.float8_e4m3fn:
            weights[name] = tensor.float()
        elif (grid := stored.get(f"{module}.weight_scale_inv")) is not None:
            blocks = tensor.float().view(len(grid), FP8_BLOCK, -1, FP8_BLOCK)
            weights[name] = (blocks * grid.float()[:, None, :, None]).view(tensor.shape)
        else:
            weights[name] = tensor.float() * stored[f"{module}.weight_scale"].float()
    return weights


def empty_model(config: Json) -> Any:
    """The text model of a config.json, with no memory behind its weights."""
    text = {key: value for key, value in config.get("text_config", config).items() if key != "quantization_config"}
    with torch.device("meta"):
        return transformers.AutoModelForCausalLM.from_config(
            transformers.AutoConfig.for_model(**text), experts_implementation="eager"
        ).eval()


def text_state(weights: Tensors, config: Any) -> Tensors:
    """The weights as the text model names and stacks them."""
    state = {
        name.replace(NESTED_PREFIX, "model."): tensor
        for name, tensor in weights.items()
        if not name.startswith(("mtp.", "model.visual."))
    }
    for experts in [match[1] for name in state if (match := re.fullmatch(r"(.*\.experts)\.0\.up_proj\.weight", name))]:
        gate, up, down = (
            torch.stack([state.pop(f"{experts}.{e}.{part}_proj.weight") for e in range(config.num_experts)])
            for part in ("gate", "up", "down")
        )
        state[f"{experts}.gate_up_proj"] = torch.cat((gate, up), dim=1)
        state[f"{experts}.down_proj"] = down
    if config.tie_word_embeddings:
        state["lm_head.weight"] = state["model.embed_tokens.weight"]
    return state


class Oracle:
    """One checkpoint in float32 and in bfloat16, on the device that holds its tensors."""

    def __init__(self, config: Json, stored: Tensors) -> None:
        self.device = next(iter(stored.values())).device
        self.models = {dtype: empty_model(config) for dtype in (torch.float32, torch.bfloat16)}
        state = text_state(dequantised(stored), self.models[torch.float32].config)
        for dtype, model in self.models.items():
            model.load_state_dict({name: tensor.to(dtype) for name, tensor in state.items()}, assign=True)
            # Its frequencies are not weights, and stay in float32.
            model.model.rotary_emb = type(model.model.rotary_emb)(model.config).to(self.device)

    @torch.no_grad()
    def logprobs(self, sequences: Sequence[list[int]], dtype: torch.dtype) -> list[Tensor]:
        """Of each sequence's tokens from the second on."""
        longest = max(map(len, sequences))
        # The model is causal, so padding on the right changes nothing.
        tokens = torch.tensor([s + [0] * (longest - len(s)) for s in sequences], device=self.device)
        logits = self.models[dtype](input_ids=tokens[:, :-1], use_cache=False).logits
        scores = logits.float().log_softmax(-1).gather(-1, tokens[:, 1:, None])[..., 0].cpu()
        return [row[: len(sequence) - 1] for row, sequence in zip(scores, sequences, strict=True)]


def distance(logprobs: Tensor, float32: Tensor) -> float:
    """The accuracy rule allows twice the distance of transformers' own bfloat16 run."""
    return float((logprobs - float32).abs().mean())
