"""Log probabilities from unmodified transformers on dequantised weights. It shares nothing with Sluice's loader."""

import re
from collections.abc import Callable, Sequence
from contextlib import nullcontext
from typing import Any

import torch
import transformers
from torch import Tensor
from torch.overrides import TorchFunctionMode

Json = dict[str, Any]
Tensors = dict[str, Tensor]
Rounding = Callable[[Tensor, Tensor], tuple[Tensor, Tensor]]  # of a product's input and weight

NESTED_PREFIX = "model.language_model."
NVFP4_GROUP = 16
FP8_BLOCK = 128
LARGEST_FP8 = 448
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


def to_fp8(values: Tensor, scale: Tensor) -> Tensor:
    codes = (values.float() / scale).clamp(-LARGEST_FP8, LARGEST_FP8).to(torch.float8_e4m3fn)
    return (codes.float() * scale).to(values.dtype)


def to_fp8_by_group(values: Tensor, columns: int) -> Tensor:
    groups = values.unflatten(-1, (-1, columns))
    return to_fp8(groups, groups.abs().amax(-1, keepdim=True).float().clamp(min=1e-20) / LARGEST_FP8).flatten(-2)


def rounding_of(module: str, stored: Tensors, nvfp4_too: bool) -> Rounding | None:
    """An FP8 module rounds its input as its checkpoint asks. `nvfp4_too` is --precision nvfp4_prefill=fp8."""
    weight = stored.get(f"{module}.weight", stored.get(f"{module}.weight_packed"))
    if weight is None or module == "lm_head":
        return None
    if weight.dtype == torch.float8_e4m3fn:
        if (scale := stored.get(f"{module}.input_scale")) is not None:
            return lambda x, w: (to_fp8(x, scale), w)
        by_block = f"{module}.weight_scale_inv" in stored
        return lambda x, w: (to_fp8_by_group(x, FP8_BLOCK if by_block else x.shape[-1]), w)
    if weight.dtype == torch.uint8 and nvfp4_too and ".experts." not in module:
        return lambda x, w: (to_fp8_by_group(x, x.shape[-1]), to_fp8(w, w.abs().max().float() / LARGEST_FP8))
    return None


class RoundedProducts(TorchFunctionMode):
    """Rounds the operands of a model's linear layers. Stacked experts take the rounding of the first."""

    def __init__(self, model: Any, stored: Tensors, nvfp4_too: bool) -> None:
        super().__init__()
        flat = {name.replace(NESTED_PREFIX, "model."): tensor for name, tensor in stored.items()}
        self.roundings = {}
        for name, weight in model.named_parameters():
            module = re.sub(r"\.experts\.(gate_)?", ".experts.0.", name).removesuffix(".weight")
            self.roundings[weight.untyped_storage().data_ptr()] = rounding_of(module, flat, nvfp4_too)

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func is torch.nn.functional.linear and (rounding := self.roundings[args[1].untyped_storage().data_ptr()]):
            args = (*rounding(args[0], args[1]), *args[2:])
        return func(*args, **(kwargs or {}))


class Oracle:
    """One checkpoint in float32 and in bfloat16, on the device that holds its tensors."""

    def __init__(self, config: Json, stored: Tensors) -> None:
        self.stored = stored
        self.device = next(iter(stored.values())).device
        self.models = {dtype: empty_model(config) for dtype in (torch.float32, torch.bfloat16)}
        state = text_state(dequantised(stored), self.models[torch.float32].config)
        for dtype, model in self.models.items():
            model.load_state_dict({name: tensor.to(dtype) for name, tensor in state.items()}, assign=True)
            # Its frequencies are not weights, and stay in float32.
            model.model.rotary_emb = type(model.model.rotary_emb)(model.config).to(self.device)

    @torch.no_grad()
    def logprobs(
        self, sequences: Sequence[list[int]], dtype: torch.dtype, fp8: bool = False, nvfp4_too: bool = False
    ) -> list[Tensor]:
        """Of each sequence's tokens from the second on. See rounding_of for the last two."""
        longest = max(map(len, sequences))
        # The model is causal, so padding on the right changes nothing.
        tokens = torch.tensor([s + [0] * (longest - len(s)) for s in sequences], device=self.device)
        with RoundedProducts(self.models[dtype], self.stored, nvfp4_too) if fp8 else nullcontext():
            logits = self.models[dtype](input_ids=tokens[:, :-1], use_cache=False).logits
        scores = logits.float().log_softmax(-1).gather(-1, tokens[:, 1:, None])[..., 0].cpu()
        return [row[: len(sequence) - 1] for row, sequence in zip(scores, sequences, strict=True)]


def log_probabilities(model: Any, tokens: list[int], **inputs: Tensor) -> Tensor:
    """Of the tokens from the second on."""
    ids = torch.tensor(tokens)
    logits = model(input_ids=ids[None], use_cache=False, **inputs).logits[0, :-1]
    return logits.float().log_softmax(-1).gather(-1, ids[1:, None])[:, 0]


def distance(logprobs: Tensor, float32: Tensor) -> float:
    """The accuracy rule allows twice the distance of transformers' own bfloat16 run."""
    return float((logprobs - float32).abs().mean())
