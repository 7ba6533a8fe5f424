"""A small task of each of lm-eval's three kinds, on what the tiny checkpoints half know.

As a program it writes the scores of lm-eval's transformers back end into tests/data/expected.
"""

import json
from pathlib import Path
from typing import Any

Json = dict[str, Any]

DATA = Path(__file__).resolve().parent.parent / "tests/data"
CAPITALS = {
    "Japan": "Tokyo",
    "France": "Paris",
    "Italy": "Rome",
    "Norway": "Oslo",
    "Egypt": "Cairo",
    "Germany": "Berlin",
    "Bhutan": "Thimphu",
    "Tuvalu": "Funafuti",
    "Belize": "Belmopan",
    "Togo": "Lome",
}


def evaluate(model: Any, arguments: Json | None = None) -> dict[str, float]:
    import datasets
    import lm_eval.tasks

    rows = [{"country": country, "city": city} for country, city in CAPITALS.items()]
    common = {
        "custom_dataset": lambda **_: {"test": datasets.Dataset.from_list(rows)},
        "test_split": "test",
        "doc_to_text": "The capital of {{country}} is",
        "doc_to_target": " {{city}}",
    }
    stops = {"until": [",", "."], "max_gen_toks": 8, "do_sample": False}
    kinds: list[tuple[str, list[str], Json]] = [
        ("multiple_choice", ["acc_norm"], {"doc_to_choice": list(CAPITALS.values()), "doc_to_target": "city"}),
        ("loglikelihood", ["acc", "perplexity"], {}),
        ("generate_until", ["exact_match"], {"generation_kwargs": stops}),
    ]
    tasks = [
        common | more | {"task": kind, "output_type": kind, "metric_list": [{"metric": name} for name in metrics]}
        for kind, metrics, more in kinds
    ]
    manager = lm_eval.tasks.TaskManager(include_defaults=False)
    results = lm_eval.simple_evaluate(
        model, arguments, tasks=tasks, task_manager=manager, bootstrap_iters=0, log_samples=False
    )["results"]
    return {name: float(results[kind][f"{name},none"]) for kind, metrics, _ in kinds for name in metrics}


def main() -> None:
    import torch
    import transformers
    from lm_eval.models.huggingface import HFLM
    from make_expected import write
    from oracle import Oracle
    from safetensors.torch import load_file

    folder = DATA / "checkpoints/qwen3_5-moe-nvfp4"
    stored = {name: tensor for file in folder.glob("*.safetensors") for name, tensor in load_file(file).items()}
    model = Oracle(json.loads((folder / "config.json").read_text()), stored).models[torch.float32]
    write("lm_eval", {"scores": evaluate(HFLM(model, tokenizer=transformers.AutoTokenizer.from_pretrained(folder)))})


if __name__ == "__main__":
    main()
