"""Runs the built `sluice` program."""

import os
import subprocess
from pathlib import Path

ROOT = Path(__file__).resolve().parents[2]
PROGRAM = ROOT / os.environ.get("SLUICE_BUILD", "build/release") / "bin/sluice"
CONFIGS = ROOT / "tests/data/models"
CHECKPOINTS = ROOT / "tests/data/checkpoints"
DENSE = CHECKPOINTS / "qwen3-nvfp4a16"
HYBRID = CHECKPOINTS / "qwen3_5-moe-nvfp4"
ON_CPU = ["--device", "cpu", "--threads", "1"]


def environment(extra=None):
    """Ours, without the variables that would configure Sluice."""
    inherited = {name: value for name, value in os.environ.items() if not name.startswith(("VLLM_", "VT_"))}
    return {**inherited, "HF_HUB_OFFLINE": "1", **(extra or {})}


def sluice(*arguments, env=None, stdin="", status=0):
    command = [PROGRAM, *map(str, arguments)]
    run = subprocess.run(
        command,
        input=stdin,
        env=environment(env),
        capture_output=True,
        text=True,
        timeout=60,
        check=False,
    )
    assert run.returncode == status, run.stderr
    return run


def refusal(*arguments):
    """The line with which a command fails."""
    run = sluice(*arguments, status=1)
    assert run.stdout == ""
    line = run.stderr.splitlines()[-1]
    assert line.startswith("sluice: ")
    return line
