"""Whatever a config holds, loading ends in a model or in an error that names its cause."""

import json
import random

import pytest
import transformers
from driving import drive
from tiny_models import ENCODERS, OPTIONS, loader

ATTEMPTS = 30
ODD_VALUES = [None, 0, 1, 3, -1, 0.5, 1e30, 2**40, True, "x", [], [0], [-1, 2**31 - 1, 0], ["x"], {}, {"x": 1}]


def paths(config):
    for key, value in config.items():
        yield [key]
        if isinstance(value, dict):
            yield from ([key, *rest] for rest in paths(value))


def changed(config, path, value):
    return {path[0]: config[path[0]] | changed(config[path[0]], path[1:], value) if path[1:] else value}


@pytest.mark.parametrize("family", OPTIONS)
def test_one_odd_value(family, tmp_path):
    config = transformers.AutoConfig.for_model(family.split("/")[0], **json.loads(json.dumps(OPTIONS[family])))
    auto_class = transformers.AutoModel if family in ENCODERS else loader(family)
    config.architectures = [auto_class._model_mapping[type(config)].__name__]
    config.save_pretrained(tmp_path)
    saved = json.loads((tmp_path / "config.json").read_text())
    draw, keys = random.Random(family), list(paths(saved))
    attempts = [changed(saved, draw.choice(keys), draw.choice(ODD_VALUES)) for _ in range(ATTEMPTS)]
    errors = drive(tmp_path, "reference", attempts=[{}, *attempts])
    assert errors[0] is None
    assert drive(tmp_path, "cuda_plans", attempts=[{}]) == [None]
    assert any(errors)
    assert all("config.json" in error for error in errors if error)
