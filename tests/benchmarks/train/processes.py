"""Runs one contender in a fresh process, and sums up such runs."""

import json
import os
import pickle
import subprocess
import sys

import numpy as np

from node.worker.environment import training_environment

# TRL gets our workers' allocator settings, except where `allocator` is false.
TRL_SETTINGS = {
    "defaults": {"micro_batch": 8, "gradient_checkpointing": True, "allocator": False},
    "1 row": {"micro_batch": 1},
    "2 rows, sorted by length": {"micro_batch": 2, "sorted": True},
    "2 rows, padding-free": {"micro_batch": 2, "padding_free": True},
    "2 rows, padding-free, stock allocator": {
        "micro_batch": 2,
        "padding_free": True,
        "allocator": False,
    },
    "4 rows, padding-free": {"micro_batch": 4, "padding_free": True},
    "packed to 512": {"packed_to": 512},
    "1 row, checkpointing": {"micro_batch": 1, "gradient_checkpointing": True},
    "1 row, checkpointing, stock allocator": {
        "micro_batch": 1,
        "gradient_checkpointing": True,
        "allocator": False,
    },
}


def run_apart(bench, steps, settings=None, device="cpu", variables=None):
    """Ours, or TRL's with these settings. `variables` are added to its environment."""
    job = bench.folder / "job"
    job.write_bytes(pickle.dumps((bench.assignment(bench.folder / "adapter"), steps, settings)))
    module = "tests.benchmarks.train." + ("ours" if settings is None else "stock")
    environment = training_environment()
    if settings is not None:
        lent = ["GLIBC_TUNABLES"] if settings.get("allocator", True) else []
        environment = os.environ | {name: environment[name] for name in lent}
    command = [sys.executable, "-m", module, str(bench.folder), device]
    environment |= variables or {}
    done = subprocess.run(command, capture_output=True, text=True, env=environment, check=False)
    if done.returncode:
        sys.exit(f"{module} failed with {settings}:\n{done.stderr[-3000:]}")
    found = json.loads(done.stdout.splitlines()[-1])
    return found | {"weights": np.load(bench.folder / "weights.npy")}


def speed(runs):
    return sum(run["tokens"] for run in runs) / sum(run["seconds"] for run in runs)


def summary(runs):
    return {"tokens_s": round(speed(runs), 1), "peak_mb": max(run["peak_mb"] for run in runs)}
