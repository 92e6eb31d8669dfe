"""A worker's peak memory under its smallest plan, against a node's estimate before it commits."""

import json
import resource
import subprocess
import sys

import numpy as np
from msgspec.structs import replace

from node.models.resolve import resolve_model
from node.worker.environment import training_environment
from node.worker.memory_estimate import bytes_per_weight, min_exact_worker_bytes, min_worker_bytes
from protocol.exact import ARITHMETIC
from protocol.exact.architecture import GROUPS
from protocol.rows import Row
from protocol.task import Precision
from tests.benchmarks.common import finish, say
from tests.protocol.samples import SPEC

SMOL, GPT2, PYTHIA = "HuggingFaceTB/SmolLM2-135M", "distilbert/distilgpt2", "EleutherAI/pythia-14m"
CASES = [
    (model, tokens, rank, precision, checking)
    for model, tokens, rank, precision in [
        (SMOL, 128, 16, "float32"),
        (SMOL, 128, 128, "float32"),
        (SMOL, 1024, 16, "float32"),
        (SMOL, 1024, 16, "bfloat16"),
        (SMOL, 128, 128, "exact"),
        (SMOL, 1024, 16, "exact"),
        (GPT2, 1024, 16, "float32"),
        (PYTHIA, 2048, 16, "float32"),
    ]
    for checking in (False, True)
]


def measure(name, tokens, rank, precision, checking):
    """Two training steps, or a check that takes any slow path, on a row that is all labels."""
    import torch

    from node.worker.compute.exact.engine import ExactEngine
    from node.worker.compute.float_engine import FloatEngine
    from node.worker.compute.lora import linear_layers
    from node.worker.compute.lora_model import LoraModel
    from node.worker.compute.rounding import at_higher_precision, with_rounding_noise
    from protocol.adapter import initial_weights
    from protocol.fold import Fold
    from protocol.log_encoding import to_entry

    torch.set_num_threads(1)
    model = resolve_model(name)
    is_exact = precision == Precision.EXACT
    if is_exact:
        engine = ExactEngine(model.folder, torch.device("cpu"), 1)
        targets = tuple(name.split(".")[1] for group in GROUPS for name in group)
    else:
        engine = FloatEngine(LoraModel(model.folder, Precision(precision), torch.device("cpu")))
        targets = tuple(linear_layers(engine.model.module))
    engine.batcher.available_bytes = lambda: 0
    recipe = replace(
        SPEC.recipe,
        rank=rank,
        target_modules=targets,
        precision=Precision(precision),
        arithmetic=ARITHMETIC if is_exact else None,
    )
    engine.set_recipe(recipe)
    ids = np.random.default_rng(0).integers(0, 1000, tokens).astype("<u4")
    rows = [Row(ids.tobytes(), b"\0" + b"\1" * (tokens - 1), bytes(16))]
    fold = Fold(recipe, 0, initial_weights(engine.layout, 0))
    if checking and is_exact:
        to_entry(engine.witnessed_step(fold.weights, rows).gradient, recipe.precision)
    elif checking:
        steps = [engine.step(fold.weights, rows, witness=True)]
        with at_higher_precision(engine):
            steps.append(engine.step(fold.weights, rows))
        with with_rounding_noise(engine, 1, 1e-7):
            steps.append(engine.step(fold.weights, rows))
    else:
        steps = [engine.step(fold.weights, rows)]
        to_entry(steps[0].gradient, recipe.precision)
        fold.apply(steps[0].gradient)
        fold.apply(engine.step(fold.weights, rows).gradient)
    sizes = model.dimensions, engine.layout.size, tokens
    if is_exact:
        estimate = min_exact_worker_bytes(*sizes)
    else:
        estimate = min_worker_bytes(*sizes, bytes_per_weight(recipe.precision), checking=checking)
    return 1024 * resource.getrusage(resource.RUSAGE_SELF).ru_maxrss, estimate


def measure_apart(case):
    command = [sys.executable, "-m", "tests.benchmarks.memory", json.dumps(case)]
    resolve_model(case[0])  # A worker's environment is offline.
    peak, estimate = json.loads(subprocess.check_output(command, env=training_environment()))
    found = dict(zip(("model", "tokens", "rank", "precision", "checking"), case, strict=True))
    found |= {"peak_mb": round(peak / 1e6), "estimate_mb": round(estimate / 1e6)}
    say(found)
    return found


if __name__ == "__main__":
    if sys.argv[1:]:
        finish(measure(*json.loads(sys.argv[1])))
    else:
        cases = [measure_apart(case) for case in CASES]
        ratios = [round(case["estimate_mb"] / case["peak_mb"], 2) for case in cases]
        finish({"cases": cases, "least_ratio": min(ratios), "greatest_ratio": max(ratios)})
