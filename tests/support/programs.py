"""Finds and runs the programs that the build made."""

import os
import re
import subprocess
from pathlib import Path

ROOT = Path(__file__).resolve().parents[2]
DATA = ROOT / "tests/data"
CONFIGS = DATA / "models"
CHECKPOINTS = DATA / "checkpoints"
DENSE = CHECKPOINTS / "qwen3-nvfp4a16"
HYBRID = CHECKPOINTS / "qwen3_5-moe-nvfp4"
ON_CPU = ["--device", "cpu", "--threads", "1"]
# For comparing replies across batch sizes, which narrower types round differently.
IN_FLOAT32 = "--precision=kv_cache=f32,quantised_product=f32,batched_product=f32"
BUILD = ROOT / os.environ.get("SLUICE_BUILD", "build/release")


def program(name):
    return BUILD / "bin" / name


def sanitized():
    return any(re.search(r"^SLUICE_SANITIZERS:\w+=.", file.read_text(), re.M) for file in BUILD.glob("CMakeCache.txt"))


def environment(extra=None):
    """Ours, without the variables that would configure Sluice."""
    inherited = {name: value for name, value in os.environ.items() if not name.startswith(("VLLM_", "VT_"))}
    return inherited | (extra or {})


def sluice(*arguments, env=None, stdin="", status=0):
    """Runs a command to its end, offline unless `env` says otherwise."""
    run = subprocess.run(
        [program("sluice"), *map(str, arguments)],
        input=stdin,
        env=environment({"HF_HUB_OFFLINE": "1"} | (env or {})),
        capture_output=True,
        text=True,
        errors="surrogateescape",
        timeout=60,
    )
    assert run.returncode == status, run.stderr
    return run


def refusal(*arguments, **options):
    """The line with which a command fails."""
    run = sluice(*arguments, status=1, **options)
    assert run.stdout == ""
    line = run.stderr.splitlines()[-1]
    assert line.startswith("sluice: ")
    return line
