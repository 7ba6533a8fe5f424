"""Times the tokenizer against `tokenizers` and `tiktoken` on one thread, and templates against jinja2. Best of five.

Usage: PYTHONPATH=tests/support .venv/bin/python tests/text/benchmark.py TEXT_FILE...
"""

import os
import sys
import tempfile
import timeit
from pathlib import Path

import chat_cases
import outside
from text_driver import Driver
from tokenizer_cases import tiktoken_folder
from tokenizers import Tokenizer
from weights import drive

RUNS = 5


def compare(label, driver, theirs, action, **fields):
    def ours():
        driver(action, **fields)
        return driver.seconds

    sluice, other = min(ours() for _ in range(RUNS)), min(timeit.repeat(theirs, number=1, repeat=RUNS))
    print(f"{label:44} {sluice * 1e3:8.2f} ms against {other * 1e3:8.2f} ms: {other / sluice:5.1f}x", flush=True)


def compare_tokenizers(driver, name, files):
    path = str((outside.VOCABULARIES | outside.ENCODERS | {"llama2": outside.llama2})[name]())
    compare(f"{name}, load", driver, lambda: Tokenizer.from_file(path), "load", path=path)
    tokenizer = Tokenizer.from_file(path)
    tokenizer.no_truncation()
    tokenizer.no_padding()
    for file in files:
        text = file.read_text()
        label = f"{name}, {file.name} ({file.stat().st_size / 1e6:.2f} MB)"
        # This is their fastest call: it computes no offsets.
        compare(label, driver, lambda text=text: tokenizer.encode_batch_fast([text]), "encode", text=text)


def compare_tiktoken(driver, files):
    with tempfile.TemporaryDirectory() as folder:
        theirs = tiktoken_folder(Path(folder), outside.qwen_ranks())
        (Path(folder) / "tokenizer.json").write_bytes(drive(folder, "file", "tokenizer.json"))
        driver("load", path=f"{folder}/tokenizer.json")
    for file in files:
        text = file.read_text()
        compare(f"tiktoken, {file.name}", driver, lambda text=text: theirs.encode_ordinary(text), "encode", text=text)


def compare_templates(driver):
    source, variables = (outside.tiny().parent / "chat_template.jinja").read_text(), chat_cases.long_conversation()
    template = chat_cases.ENVIRONMENT.from_string(source)
    label = f"Qwen3.6 template, {len(driver.render(source, variables)) / 1e6:.2f} MB"
    compare(label, driver, lambda: template.render(variables), "render", variables=variables)


if __name__ == "__main__":
    os.environ["TOKENIZERS_PARALLELISM"] = "false"
    with Driver() as driver:
        files = [Path(argument) for argument in sys.argv[1:]]
        for name in ["smollm2", "qwen3.5", "llama2", "bert", "xlm-roberta"]:
            compare_tokenizers(driver, name, files)
        compare_tiktoken(driver, files)
        compare_templates(driver)
