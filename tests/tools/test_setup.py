"""scripts/setup.sh, with shell functions in place of the machine's tools."""

import subprocess

import pytest
from programs import ROOT


@pytest.mark.parametrize(
    ("nvidia_smi", "expected"),
    [
        ("echo 9.0", "90a"),
        ("printf '%s\\n' 12.0 8.9 9.0 8.9 7.5", "89;90a;120"),
        ("echo 7.5", "90a"),
        ("echo 'NVIDIA-SMI has failed.'; return 9", "90a"),
    ],
)
def test_the_build_is_for_the_machines_gpus(nvidia_smi, expected):
    script = f"""set -euo pipefail
        unset SLUICE_CUDA_ARCHITECTURES
        source scripts/setup.sh
        nvidia-smi() {{ {nvidia_smi}; }}
        installed_nvcc() {{ echo nvcc; }}
        cmake() {{ echo "$@"; }}
        configure"""
    flags = subprocess.check_output(["bash", "-c", script], cwd=ROOT, text=True).split()
    assert f"-DSLUICE_CUDA_ARCHITECTURES={expected}" in flags
