import json
import math
import os
import struct
import subprocess
import sys
from contextlib import contextmanager
from pathlib import Path

import numpy as np
import pytest
import torch
from msgspec.structs import replace

from protocol.errors import LocalError
from protocol.fold import Fold, learning_rate
from protocol.hashing import HashStream
from protocol.task import Schedule
from tests.protocol.folding import GRADIENTS, SIZE, START, fingerprint, folded, kernels
from tests.protocol.samples import RECIPE, gradients

PINNED = "0e9604438216e36c94e08e50353ebf43"
SMALLEST_NORMAL = 2.0**-126


def single(value):
    """Rounding twice is harmless here: float64 has more than twice float32's digits."""
    return struct.unpack("f", struct.pack("f", value))[0]


def scalar_fold(recipe, weight, history):
    """AdamW on one coordinate, with no NumPy."""
    mean = square = 0.0
    power1 = power2 = 1.0
    for step, gradient in enumerate(history):
        rate = learning_rate(recipe, step)
        power1, power2 = power1 * recipe.beta1, power2 * recipe.beta2
        kept, new = single(mean * single(recipe.beta1)), single(gradient * single(1 - recipe.beta1))
        mean = single(kept + new)
        kept = single(square * single(recipe.beta2))
        square = single(kept + single(single(gradient * gradient) * single(1 - recipe.beta2)))
        scale = single(single(math.sqrt(square)) / single(math.sqrt(1 - power2)))
        direction = single(mean / single(scale + single(recipe.epsilon)))
        decayed = single(weight * single(1 - rate * recipe.weight_decay))
        weight = single(decayed - single(direction * single(rate / (1 - power1))))
    return weight


def usual_rate(recipe, step):
    if step < recipe.warmup_steps:
        return recipe.learning_rate * (step + 1) / recipe.warmup_steps
    progress = (step - recipe.warmup_steps) / (recipe.total_steps - recipe.warmup_steps)
    shares = {"cosine": (1 + math.cos(math.pi * progress)) / 2, "linear": 1 - progress}
    return recipe.learning_rate * shares.get(recipe.schedule, 1)


@contextmanager
def flushing_denormals():
    if not torch.set_flush_denormal(True):
        pytest.skip("this CPU cannot flush denormals")
    try:
        yield
    finally:
        torch.set_flush_denormal(False)


def test_the_fold_gives_the_pinned_bits():
    assert fingerprint(folded()) == PINNED


def test_denormals_go_in_and_come_out():
    for values in (START, GRADIENTS[0], folded()):
        assert ((np.abs(values) < SMALLEST_NORMAL) & (values != 0)).any()


def test_other_cpu_kernels_give_the_same_bits():
    offered = {name for each in kernels().values() for name in each["current"].split("__")}
    optional = sorted(name for name in offered if not name.startswith("baseline"))
    if not optional:
        pytest.skip("NumPy has only its baseline kernels for this CPU")
    every = np.show_config("dicts")["SIMD Extensions"]["found"]
    output = subprocess.check_output(
        [sys.executable, "-m", "tests.protocol.folding"],
        env=os.environ | {"NPY_DISABLE_CPU_FEATURES": " ".join(every)},
        cwd=Path(__file__).parents[2],
    )
    narrowed = json.loads(output)

    assert all(each["current"].startswith("baseline") for each in narrowed["kernels"].values())
    assert narrowed["kernels"] != kernels()
    assert narrowed["hash"] == fingerprint(folded())


def test_scalar_arithmetic_gives_the_same_bits():
    histories = np.stack(GRADIENTS, axis=1).tolist()
    expected = [scalar_fold(RECIPE, *each) for each in zip(START.tolist(), histories, strict=True)]
    assert folded().tobytes() == struct.pack(f"{SIZE}f", *expected)


@pytest.mark.parametrize("count", [1, 3, 8, 17, 500])
def test_any_coordinates_fold_alone(count):
    some = HashStream("coordinates", count).choose(range(SIZE), count)
    alone = folded(start=START[some], gradients=[gradient[some] for gradient in GRADIENTS])
    assert alone.tobytes() == folded()[some].tobytes()


def test_the_fold_leaves_its_inputs_alone():
    start, gradient = START.copy(), GRADIENTS[0].copy()
    folded(start=start, gradients=[gradient])
    assert (start.tobytes(), gradient.tobytes()) == (START.tobytes(), GRADIENTS[0].tobytes())


@pytest.mark.parametrize("weight_decay", [0.0, 0.1])
@pytest.mark.parametrize("schedule", Schedule)
@pytest.mark.parametrize("first_step", [0, 30])
def test_the_fold_tracks_torch_adamw(weight_decay, schedule, first_step):
    recipe = replace(RECIPE, weight_decay=weight_decay, schedule=schedule, total_steps=80)
    start, log = HashStream("start").uniform(500) / 8, gradients(50, 500)
    parameter = torch.nn.Parameter(torch.tensor(start))
    optimiser = torch.optim.AdamW([parameter], eps=recipe.epsilon, weight_decay=weight_decay)
    for step, gradient in enumerate(log, first_step):
        optimiser.param_groups[0]["lr"] = usual_rate(recipe, step)
        parameter.grad = torch.tensor(gradient)
        optimiser.step()

    expected = parameter.detach().numpy()
    gap = np.linalg.norm(folded(recipe, start, log, first_step) - expected)
    assert gap < 1e-5 * np.linalg.norm(expected - start)


@pytest.mark.parametrize("schedule", Schedule)
@pytest.mark.parametrize(("warmup", "total"), [(0, 1), (0, 997), (50, 1000), (9, 9), (12, 9)])
def test_the_learning_rates_are_the_usual_ones(schedule, warmup, total):
    recipe = replace(RECIPE, schedule=schedule, warmup_steps=warmup, total_steps=total)
    for step in range(total):
        rate = learning_rate(recipe, step)
        assert rate > 0
        assert abs(rate - usual_rate(recipe, step)) < 1e-15 * recipe.learning_rate


def test_a_process_that_flushes_denormals_does_not_start_a_fold():
    with flushing_denormals(), pytest.raises(LocalError, match="denormal"):
        Fold(RECIPE, 0, START)


def test_a_fold_stops_if_flushing_begins_midway():
    fold = Fold(RECIPE, 0, START)
    with flushing_denormals(), pytest.raises(LocalError, match="denormal"):
        fold.apply(GRADIENTS[0])
