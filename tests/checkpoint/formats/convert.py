"""Runs llama.cpp's converter, with at most a list of tokens, for each line of JSON on standard input.

It is a program of its own because the converter needs its own version of the package `gguf` on the path.
"""

import json
import sys
import traceback
from pathlib import Path

import gguf
from conversion import ModelBase, ModelType, get_model_architecture, get_model_class


def convert(folder, file, kind, tower=False, tokens=(), **options):
    settings = ModelBase.load_hparams(Path(folder), False)
    part = ModelType.MMPROJ if tower else ModelType.TEXT
    model_class = get_model_class(get_model_architecture(settings, part), mmproj=tower)
    model_class.no_mtp = model_class.supports_mtp_export
    model = model_class(Path(folder), gguf.LlamaFileType[kind], Path(file), eager=True, **options)

    def set_vocab():
        if tokens:
            model.gguf_writer.add_token_list(tokens)
            model.gguf_writer.add_token_types([gguf.TokenType.NORMAL] * len(tokens))

    for each in (model, getattr(model, "impl", model)):
        each.set_vocab = set_vocab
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
