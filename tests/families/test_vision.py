"""Holds the vision towers, and the language models that read them, to transformers."""

import json

import pytest
import torch
import transformers
from driving import BACKENDS, assert_accurate, drive, load
from oracle import log_probabilities
from safetensors.torch import load_file, save_file
from tiny_models import IMAGE_TOKEN, VISION, loader, save_random

SIDE = 16  # of a token
GRIDS = [(3, 5), (6, 1)]
PREPROCESSING = {"patch_size": 8, "image_mean": [0.4, 0.5, 0.6], "image_std": [0.3, 0.2, 0.4]}
PREPROCESSING |= {"size": {"shortest_edge": 256, "longest_edge": 65536}}


def save_as_released(family, folder):
    """Qwen3-VL's releases have their stacks of experts transposed."""
    (save_random(family, folder) / "preprocessor_config.json").write_text(json.dumps(PREPROCESSING))
    stored = load_file(folder / "model.safetensors")
    for name in [name for name in stored if name.endswith(".experts.down_proj") and stored[name].shape[1] == 256]:
        for stack in (name, name.replace("down", "gate_up")):
            stored[stack] = stored[stack].mT.contiguous()
    save_file(stored, folder / "model.safetensors")


def assert_reads_images(family, folder, model, backend):
    """`model` is the folder itself, or what it was converted to."""
    pixels = [torch.randint(256, (3, h * SIDE, w * SIDE), dtype=torch.uint8) for h, w in GRIDS]
    inputs = transformers.Qwen2VLImageProcessor(**PREPROCESSING)(pixels, return_tensors="pt")

    # The rule of models/tower.h.
    tokens, places, images, place = [], [], [], 0
    for image, (h, w) in zip([*pixels, None], [*GRIDS, (0, 0)], strict=True):
        tokens += torch.randint(20, 4000, (40,)).tolist()
        places += [[place + i] * 3 for i in range(40)]
        place += 40
        if image is not None:
            rgb = image.permute(1, 2, 0).flatten().tolist()
            images.append({"row": len(tokens), "height": h * SIDE, "width": w * SIDE, "rgb": rgb})
        tokens += [IMAGE_TOKEN] * (h * w)
        places += [[place, place + y, place + x] for y in range(h) for x in range(w)]
        place += max(h, w)
    shifts = [[axis - row for axis in each] for row, each in enumerate(places)]

    reply = drive(model, backend, sequences=[tokens], images=images, shifts=shifts)
    assert reply["image_token"] == IMAGE_TOKEN
    inputs["mm_token_type_ids"] = (torch.tensor([tokens]) == IMAGE_TOKEN).int()
    assert_accurate(
        reply["logprobs"],
        backend,
        lambda dtype: log_probabilities(load(loader(family), folder, dtype), tokens, **inputs),
    )


@pytest.mark.parametrize("backend", BACKENDS)
@pytest.mark.parametrize("family", VISION)
def test_a_prompt_with_two_images(family, backend, tmp_path):
    save_as_released(family, tmp_path)
    assert_reads_images(family, tmp_path, tmp_path, backend)
