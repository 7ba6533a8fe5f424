import subprocess
import sys
from pathlib import PurePath

import check_structure
import pytest


def violations(path, text):
    return list(check_structure.violations(PurePath(path), text))


@pytest.mark.parametrize(
    ("path", "text", "cause"),
    [
        ("src/models/a.cpp", "cast(x, DType::i32);", "no dtype"),
        ("src/nn/a.h", "auto y = to_bf16(x);", "no dtype"),
        ("src/nn/a.cpp", 'if (name == "float32") {}', "no dtype"),
        ("src/nn/a.cpp", "Format::nvfp4", "no dtype"),
        ("src/nn/a.cpp", "bool useFp8;", "no dtype"),
        ("src/nn/a.cpp", 'std::getenv("X");', "reads the environment"),
        ("src/nn/a.cpp", 'env("X");', "depend on the environment"),
        ("src/models/a.cpp", "  # ifdef X", "one way"),
        ("src/nn/a.cpp", "#if 0", "one way"),
        ("src/models/a.cpp", "\n" * 301, "at most 300"),
        ("src/server/a.cpp", 'auto url = "http://x"; getenv("X");', "reads the environment"),
        ("src/backends/cuda/a.cu", "\n" * 801, "at most 800"),
        ("tests/a.py", "\n" * 801, "at most 800"),
        ("src/engine/a.cpp", "f('\"');  // as in scheduler.py:120", "cites a line"),
        ("tests/a.cpp", "/*\n see a.cu#L12 */", "cites a line"),
        ("tools/a.py", "x = 1  # ops.h:7", "cites a line"),
        ("tools/a.py", '"""Follows modeling.py:33."""', "cites a line"),
        ("cmake/a.cmake", "# b.cmake:3", "cites a line"),
    ],
    ids=lambda text: text.strip(),
)
def test_a_broken_rule_is_found(path, text, cause):
    (violation,) = violations(path, text)
    assert cause in violation


@pytest.mark.parametrize(
    ("path", "text"),
    [
        ("src/nn/a.cpp", "#pragma once\nfloat eps; int32_t half_of16;  // whether bf16 or not"),
        ("src/models/a.cpp", "\n" * 300),
        ("src/nn/a.cpp", "\n" * 800),
        ("src/tensor/a.cpp", "#if X\nDType::bf16"),
        ("src/base/env.cpp", "std::getenv(name)"),
        ("tests/a.cpp", "std::getenv(name)"),  # a test of a variable must not trust the product's reading of it
        ("src/cli/a.cpp", 'print("a.cpp:3");  // listens on 127.0.0.1:8000 or example.com:80'),
    ],
    ids=lambda text: text.strip(),
)
def test_what_is_allowed(path, text):
    assert violations(path, text) == []


def test_the_command_fails_and_names_the_place(tmp_path):
    subprocess.run(["git", "init", "--quiet"], cwd=tmp_path, check=True)
    (tmp_path / "src/nn").mkdir(parents=True)
    (tmp_path / "src/nn/a.cpp").write_text("/* one\n two */\nDType type;\n")
    run = subprocess.run([sys.executable, check_structure.__file__], cwd=tmp_path, capture_output=True, text=True)
    assert run.returncode == 1
    assert run.stdout.startswith("src/nn/a.cpp:3: DType")
