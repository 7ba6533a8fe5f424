"""Runs llama.cpp's converter, without a tokenizer, for each line of JSON on standard input.

It is a program of its own because the converter needs its own version of the package `gguf` on the path.
"""

import json
import sys
import traceback
from pathlib import Path

import gguf
from conversion import ModelBase, ModelType, get_model_architecture, get_model_class


def convert(folder, file, kind, **options):
    settings = ModelBase.load_hparams(Path(folder), False)
    model_class = get_model_class(get_model_architecture(settings, ModelType.TEXT))
    model_class.no_mtp = model_class.supports_mtp_export
    model = model_class(Path(folder), gguf.LlamaFileType[kind], Path(file), eager=True, **options)
    for part in (model, getattr(model, "impl", model)):
        part.set_vocab = lambda: None
    model.write()


if __name__ == "__main__":
    answers, sys.stdout = sys.stdout, sys.stderr
    for line in sys.stdin:
        try:
            convert(**json.loads(line))
            failure = ""
        except Exception:
            failure = traceback.format_exc()
        print(json.dumps(failure), file=answers, flush=True)
