"""How far is an exact gradient from float32's? --with-bfloat16 adds its distance, for scale.

Each is the gradient that a trainer logs: the weights and the result are rounded as its log rounds
them. It is not clipped, since that would hide an error in its length.
"""

import shutil
from collections import Counter

import numpy as np
import torch
from msgspec.structs import replace

from node.common.config import available_cores
from node.worker.compute.exact.base_files import BaseFiles
from node.worker.compute.exact.engine import ExactEngine
from node.worker.compute.float_engine import FloatEngine
from node.worker.compute.lora_model import LoraModel
from protocol.adapter import initial_weights
from protocol.log_encoding import rounded
from protocol.rows import Row
from protocol.task import Precision
from tests.benchmarks.common import say
from tests.benchmarks.exact import wide_model
from tests.benchmarks.exact.tasks import smol_task

WIDE_ROWS = 2
_NO_CLIP = 1e30
_TRAINED_B = 1e-3  # About how far ten steps at the default rate move a weight.


def measure_smol(folder, options):
    steps = options.trained_steps
    bench = smol_task(folder, steps=steps)
    log = bench.train(bench.engine(threads=available_cores())).log
    # Each adapter gets the batch that it would train on next.
    cases = {
        "start": (log.load("start"), bench.rows.batch(0)),
        f"after {steps} steps": (log.load("end"), bench.rows.batch(steps)),
    }
    found = gradient_errors(bench.model.folder, bench.spec.recipe, cases, options)
    return {
        "gradient_error": max(each["exact"] for each in found.values()),
        "gradient_errors": found,
    }


def measure_wide(folder, options):
    layers = options.wide_layers
    bench = smol_task(folder / "task", steps=1, batch_size=WIDE_ROWS)
    recipe, rows = bench.spec.recipe, list(map(_in_wide_vocabulary, bench.rows.batch(0)))
    counts = Counter(int(token) for row in rows for token in row.tokens)
    massive = [int(row.tokens[0]) for row in rows] + [token for token, _ in counts.most_common(2)]
    tensors, found = wide_model.random_tensors(layers), {}
    for name in ("plain", "outliers"):
        if name == "outliers":
            wide_model.plant_outliers(tensors, massive)
        model = wide_model.save(folder / name, layers, tensors)
        layout = BaseFiles(model).architecture.adapter_layout(recipe.rank, recipe.target_modules)
        found |= gradient_errors(model, recipe, {name: (_as_if_trained(layout), rows)}, options)
        shutil.rmtree(model)
    return {
        "gradient_error_7b_widths": found["plain"]["exact"],
        "gradient_error_7b_widths_outliers": found["outliers"]["exact"],
        "7b_widths": found
        | {
            "weights": "seeded random numbers",
            "layers": layers,
            "tokens": counts.total(),
            "massive_tokens": sum(counts[token] for token in set(massive)),
        },
    }


def gradient_errors(model, recipe, cases, options):
    """Give each case's relative L2 distances. A case is an adapter's weights and a batch."""
    truth = _logged_gradients(model, recipe, Precision.FLOAT32, cases)
    errors = {name: {} for name in cases}
    for precision in [Precision.EXACT] + [Precision.BFLOAT16] * options.with_bfloat16:
        for name, gradient in _logged_gradients(model, recipe, precision, cases).items():
            error = np.linalg.norm(gradient - truth[name]) / np.linalg.norm(truth[name])
            errors[name][precision.value] = round(float(error), 4)
            say(f"{name}: {precision} is {error:.2%} from float32")
    return errors


def _logged_gradients(model, recipe, precision, cases):
    cpu, recipe = torch.device("cpu"), replace(recipe, clip_norm=_NO_CLIP)
    if precision == Precision.EXACT:
        engine = ExactEngine(model, cpu, available_cores())
    else:
        engine = FloatEngine(LoraModel(model, precision, cpu))
        recipe = replace(recipe, precision=precision, arithmetic=None)
    engine.set_recipe(recipe)
    gradients = {}
    for name, (weights, rows) in cases.items():
        step = engine.step(rounded(weights, precision), rows)
        gradients[name] = rounded(step.gradient, precision).astype(np.float64)
    return gradients


def _in_wide_vocabulary(row):
    return Row((row.tokens % wide_model.VOCABULARY).tobytes(), row.label_bytes, row.salt)


def _as_if_trained(layout):
    """A new adapter's second factors are zero, which leaves its first ones with no gradient."""
    weights, chance = initial_weights(layout, 0), np.random.default_rng(0)
    for tensor, span in layout.spans():
        if ".lora_B." in tensor.name:
            weights[span] = chance.normal(0, _TRAINED_B, span.stop - span.start)
    return weights
