import os
from pathlib import Path

ROOT = Path(__file__).resolve().parents[2]


def program(name):
    """The path of a program that the build made."""
    return ROOT / os.environ.get("SLUICE_BUILD", "build/release") / "bin" / name
