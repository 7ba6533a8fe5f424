"""Runs each parser under libFuzzer, ASan and UBSan: for a seeded number of inputs, or for FUZZ_SECONDS.

Only the files under test are compiled with the sanitizers. The rest comes from the ordinary build's archives.
"""

import os
import shutil
import subprocess
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest
import seeds
from programs import BUILD, HYBRID, ROOT

HERE = Path(__file__).parent
OUTPUT = BUILD / "fuzz"
COMPILER = ["clang++-14", "-std=c++20", "-fsanitize=fuzzer,address,undefined", "-fno-sanitize-recover=all"]
# The ordinary build hides its symbols, which the check of virtual calls needs.
COMPILER += ["-fno-sanitize=vptr", "-gline-tables-only", "-w", f"-I{ROOT}/src"]
HEADER = "".join(f"#include <{name}>\n" for name in ["nlohmann/json.hpp", "fmt/core.h", "filesystem", "functional"])

# Each target's seeds, and its files under src.
TARGETS = {
    "gguf": (seeds.gguf_files, ["checkpoint/gguf/*", "tensor/rows", "tensor/coding"]),
    "safetensors": (
        seeds.safetensors_files,
        [f"checkpoint/{name}" for name in ["safetensors", "stored", "quantization", "integer_rows", "rearranged"]]
        + ["tensor/rows", "tensor/coding"],
    ),
    "tokenizer": (seeds.tokenizer_files, ["text/subword/*", "text/tokenizer", "text/utf8"]),
    "jinja": (seeds.templates, ["text/jinja/*", "text/utf8"]),
    "replies": (seeds.replies, ["chat/*parser", "chat/*splitter", "chat/markers", "chat/call_arguments"]),
    "forms": (seeds.forms, ["server/form"]),
    "requests": (
        seeds.requests,
        ["server/field", "server/request_parts", "server/output_format", "server/anthropic/*"]
        + ["server/openai/*completions", "server/openai/responses"],
    ),
}


def run(*command, **options):
    result = subprocess.run(command, capture_output=True, text=True, errors="replace", **options)
    assert result.returncode == 0, result.stderr[-6000:]
    return result


def compiled(source, *flags, suffix=".o"):
    """Compiles unless the result is newer than all that it was made from."""
    result = OUTPUT / f"{source.parent.name}_{source.name}{suffix}"
    inputs = result.with_suffix(".d")
    if result.exists():
        paths = [Path(word) for word in inputs.read_text().split()[1:] if word != "\\"]
        if all(path.exists() and path.stat().st_mtime < result.stat().st_mtime for path in paths):
            return result
    run(*COMPILER, *flags, "-MMD", "-MF", inputs, "-c", source, "-o", result)
    return result


@pytest.fixture(scope="module")
def build():
    if not shutil.which(COMPILER[0]):
        pytest.skip(f"{COMPILER[0]} is missing; install it and libclang-rt-14-dev")
    OUTPUT.mkdir(exist_ok=True)
    if not (header := OUTPUT / "common.hpp").exists():
        header.write_text(HEADER)
    precompiled = compiled(header, "-fpch-instantiate-templates", suffix=".pch")
    words = run("ninja", "-C", BUILD, "-t", "commands", "-s", "bin/sluice").stdout.split()
    libraries = [w for w in words if w.startswith("-l") or (w.endswith((".a", ".so")) and (BUILD / w).exists())]

    def target(name):
        sources = [HERE / f"{name}.cpp", HERE / "target.cpp"]
        sources += [file for pattern in TARGETS[name][1] for file in sorted(ROOT.glob(f"src/{pattern}.cpp"))]
        with ThreadPoolExecutor(len(os.sched_getaffinity(0))) as pool:
            objects = list(pool.map(lambda source: compiled(source, "-include-pch", precompiled), sources))
        wrapped = "-Wl,--wrap=mmap,--wrap=munmap,--wrap=madvise"
        run(*COMPILER, *objects, wrapped, *libraries, "-o", OUTPUT / name, cwd=BUILD)
        return OUTPUT / name

    return target


@pytest.mark.parametrize("name", TARGETS)
def test_no_input_causes_a_fault(name, build, tmp_path):
    (corpus := tmp_path / "corpus").mkdir()
    for index, seed in enumerate(TARGETS[name][0](tmp_path)):
        (corpus / str(index)).write_bytes(seed)
    (tmp_path / "model").symlink_to(HYBRID)
    seconds = os.environ.get("FUZZ_SECONDS")
    length = [f"-max_total_time={seconds}"] if seconds else ["-runs=3000", "-seed=1"]
    options = [
        "-detect_leaks=0",
        "-malloc_limit_mb=1024",
        "-rss_limit_mb=0",  # the peak that it reads is inherited from pytest, which may hold torch
        "-close_fd_mask=2",
        "-print_funcs=0",
        f"-artifact_prefix={OUTPUT}/{name}-",
    ]
    environment = os.environ | {"ASAN_OPTIONS": "detect_leaks=0"}
    log = run(build(name), corpus, *length, *options, cwd=tmp_path, env=environment).stderr
    print(name, *(line for line in log.splitlines() if "DONE" in line))
