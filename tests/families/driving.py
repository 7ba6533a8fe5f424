"""Runs families_driver, and holds its results to those of transformers."""

import json
import os
import subprocess

import torch
from oracle import distance
from programs import program

DEVICE = os.environ.get("SLUICE_TEST_DEVICE", "cpu")
BACKENDS = ["reference", DEVICE] if DEVICE == "cpu" else [DEVICE]
REFERENCE_LIMIT = 2e-5  # both are in float32

torch.set_num_threads(1)
torch.set_flush_denormal(True)  # decayed states are full of them, and slow


class Refused(Exception):
    pass


def drive(folder, backend, **request):
    run = subprocess.run(
        [program("families_driver"), folder, backend], input=json.dumps(request), capture_output=True, text=True
    )
    if run.returncode == 1:
        raise Refused(run.stderr)
    assert run.returncode == 0, run.stderr[-1000:]
    return json.loads(run.stdout)


def load(auto_class, folder, dtype):
    return auto_class.from_pretrained(folder, dtype=dtype, experts_implementation="eager", attn_implementation="eager")


@torch.no_grad()
def assert_accurate(ours, backend, compute):
    """`compute` gives transformers' result in a dtype. A fast back end may be twice as far off as bfloat16."""
    exact = compute(torch.float32).flatten()
    limit = (
        REFERENCE_LIMIT if backend == "reference" else 2 * distance(compute(torch.bfloat16).float().flatten(), exact)
    )
    ours = distance(torch.tensor(ours).flatten(), exact)
    print(f"distance {ours:.6f}, limit {limit:.6f}")
    assert ours <= limit
