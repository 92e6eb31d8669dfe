import numpy as np
import pytest

from protocol.fold import Fold, max_weight_change
from protocol.task import Precision, Recipe, Schedule


def recipe_of(steps, rate, weight_decay=0.0, beta2=0.999):
    return Recipe(
        rank=1,
        alpha=1.0,
        target_modules=("q",),
        learning_rate=rate,
        schedule=Schedule.COSINE,
        warmup_steps=steps // 20,
        total_steps=steps,
        batch_size=1,
        clip_norm=1.0,
        weight_decay=weight_decay,
        beta1=0.9,
        beta2=beta2,
        epsilon=1e-12,
        precision=Precision.FLOAT32,
        seed=0,
    )


def furthest_move(recipe):
    """Over gradients that grow at many rates, which is what moves Adam most."""
    growth = np.linspace(1, 1.3, 256)
    start = np.tile(np.float32([-0.5, 0.5]), 128)
    fold = Fold(recipe, 0, start)
    for step in range(recipe.total_steps):
        fold.apply((growth ** (step - recipe.total_steps)).astype(np.float32))
    return float(np.abs(fold.weights.astype(np.float64) - start).max())


@pytest.mark.parametrize("steps", [1, 10, 300])
@pytest.mark.parametrize("rate", [1e-9, 5e-8, 2e-4, 10.0])
@pytest.mark.parametrize(("weight_decay", "beta2"), [(0.0, 0.999), (0.1, 0.999), (0.0, 0.5)])
def test_no_log_moves_a_weight_beyond_the_limit(steps, rate, weight_decay, beta2):
    recipe = recipe_of(steps, rate, weight_decay, beta2)
    assert furthest_move(recipe) <= max_weight_change(recipe, 0, steps, 0.5)


def test_the_limit_is_tight():
    recipe = recipe_of(20, 1e-2)
    assert furthest_move(recipe) > 0.95 * max_weight_change(recipe, 0, 20, 0.5)
