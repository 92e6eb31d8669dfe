import math

import numpy as np
import pytest

from protocol.adapter import Layout, Tensor
from protocol.task import Precision, Recipe, Schedule
from protocol.tolerance import (
    MAX_PROBES,
    STOP_AT_DIVERGENCE,
    TOLERANCES,
    divergence,
    fast_share,
    slow_share,
    tensor_distances,
)

TENSORS, SIZE = 40, 64
LAYOUT = Layout(tuple(Tensor(f"tensor {at:02}", (8, 8)) for at in range(TENSORS)))
# Real tensors' gradients differ in size by orders of magnitude.
SCALES = np.repeat(np.logspace(-4, 0, TENSORS), SIZE)
TRUTH = (np.random.default_rng(0).normal(size=LAYOUT.size) * SCALES).astype(np.float32)


def recipe_in(precision):
    return Recipe(
        rank=8,
        alpha=16.0,
        target_modules=("q_proj",),
        learning_rate=2e-4,
        schedule=Schedule.CONSTANT,
        warmup_steps=0,
        total_steps=10,
        batch_size=8,
        clip_norm=1.0,
        weight_decay=0.0,
        beta1=0.9,
        beta2=0.999,
        epsilon=1e-8,
        precision=precision,
        seed=0,
    )


SINGLE, HALF = recipe_in(Precision.FLOAT32), recipe_in(Precision.BFLOAT16)
both_precisions = pytest.mark.parametrize("recipe", [SINGLE, HALF], ids=["float32", "bfloat16"])


def off_by(distance, tensors=range(TENSORS), truth=TRUTH):
    gradient = truth.copy()
    for at in tensors:
        gradient[at * SIZE : (at + 1) * SIZE] *= 1 + distance
    return gradient


def slow(recipe, logged, probes):
    """The share, and how many probes it took."""
    left = iter(probes)
    share = slow_share(LAYOUT, recipe, logged, TRUTH, left)
    return share, len(probes) - len(list(left))


def test_the_smallest_tensor_is_held_to_its_own_size():
    distances = tensor_distances(LAYOUT, SINGLE, off_by(0.5, [0]), TRUTH)
    assert distances == pytest.approx([0.5] + [0] * (TENSORS - 1))


def test_a_tensor_with_no_gradient_is_held_to_adams_epsilon():
    zeros = np.zeros_like(TRUTH)
    assert fast_share(LAYOUT, SINGLE, zeros, zeros) == 0
    assert tensor_distances(LAYOUT, SINGLE, zeros + 1e-8, zeros) == pytest.approx(1)


@pytest.mark.parametrize("value", [math.nan, math.inf])
def test_a_value_that_is_not_finite_never_matches(value):
    broken = TRUTH.copy()
    broken[5] = value
    assert fast_share(LAYOUT, SINGLE, broken, TRUTH) == math.inf
    assert fast_share(LAYOUT, SINGLE, TRUTH, broken) == math.inf
    assert slow(SINGLE, broken, [TRUTH] * MAX_PROBES)[0] > 1


@both_precisions
@pytest.mark.parametrize("share", [0.95, 1.05])
def test_one_tensor_and_the_mean_each_have_their_limit(recipe, share):
    tolerance = TOLERANCES[recipe.precision]
    for logged in (
        off_by(share * tolerance.distance, [3]),
        off_by(share * tolerance.mean_distance),
    ):
        assert fast_share(LAYOUT, recipe, logged, TRUTH) == pytest.approx(share, rel=0.01)
        assert slow(recipe, logged, [TRUTH] * MAX_PROBES)[0] == pytest.approx(share, rel=0.01)


def test_tensors_with_no_gradient_do_not_dilute_the_mean():
    first_step = off_by(-1, range(0, TENSORS, 2))
    logged = off_by(1.5 * TOLERANCES[HALF.precision].mean_distance, truth=first_step)
    assert fast_share(LAYOUT, HALF, logged, first_step) == pytest.approx(1.5, rel=0.01)


@both_precisions
def test_the_higher_precision_alone_can_clear_a_step(recipe):
    assert slow(recipe, TRUTH, [TRUTH] * MAX_PROBES) == (0, 0)


@both_precisions
def test_probes_are_drawn_until_one_is_as_noisy_as_the_trainer(recipe):
    noise = 2 * TOLERANCES[recipe.precision].mean_distance
    share, drawn = slow(recipe, off_by(noise), [TRUTH] * 4 + [off_by(-noise)] * 8)
    assert share < 1
    assert drawn == 5


@both_precisions
def test_a_close_call_gets_every_probe_and_no_more(recipe):
    logged = off_by(1.1 * TOLERANCES[recipe.precision].mean_distance)
    assert slow(recipe, logged, [TRUTH] * 50)[1] == MAX_PROBES


def test_a_tipped_relu_is_cleared_by_the_last_probe():
    tipped = off_by(0.03)
    assert slow(SINGLE, tipped, [TRUTH] * (MAX_PROBES - 1) + [tipped])[0] < 1


def test_even_a_gross_forgery_is_probed_with_both_kinds_of_attention():
    share, drawn = slow(SINGLE, np.zeros_like(TRUTH), [off_by(1e-5)] * MAX_PROBES)
    assert share > 1000
    assert drawn == 2


def test_a_mildly_noisy_tensor_does_not_excuse_another():
    probes = [off_by(2e-4, [0])] * MAX_PROBES
    assert slow(SINGLE, off_by(7e-4, [0]), probes)[0] < 1
    assert slow(SINGLE, off_by(7e-4, [1]), probes)[0] > 1


def test_on_an_unstable_step_other_kernels_may_upset_other_tensors_far_more():
    probes = [off_by(0.02, range(4))] * MAX_PROBES
    assert slow(SINGLE, off_by(10, range(4, 8)), probes)[0] < 1


@pytest.mark.parametrize("distance", [-1, 0.15, 1.4], ids=["zeros", "a row short", "reused"])
def test_ordinary_bfloat16_noise_does_not_excuse_skipped_work(distance):
    assert slow(HALF, off_by(distance), [off_by(0.05)] * MAX_PROBES)[0] > 1


@both_precisions
@pytest.mark.parametrize("probe", [off_by(1), TRUTH * np.float32("nan")], ids=["chaos", "overflow"])
def test_a_step_that_rounding_destroys_convicts_nobody(recipe, probe):
    assert slow(recipe, off_by(1000), [probe] * MAX_PROBES)[0] < 1


def test_a_step_diverges_by_its_loss_or_its_gradient():
    guessing = math.log(50_000)
    assert divergence(guessing, 100, 50_000) < 1
    for loss, norm in [(5 * guessing, 1), (1, 1e13), (math.nan, 1), (1, math.inf)]:
        assert divergence(loss, norm, 50_000) > STOP_AT_DIVERGENCE
