"""The fold: AdamW applied to logged gradients, with the same bits on every machine.

Each line of `Fold.apply` is one IEEE float32 operation, which leaves a compiler nothing to fuse or
reorder. The scalars use only float64 arithmetic and square roots, which IEEE also fixes, and never
libm's `cos` or `pow`, which it does not.
"""

import math
from collections.abc import Iterator
from dataclasses import dataclass
from itertools import count, repeat

import numpy as np

from protocol.adapter import Vector
from protocol.errors import LocalError
from protocol.log_encoding import chunks
from protocol.task import Recipe, Schedule

_ROUNDING = 2.0**-22  # More than the float32 operations of one step can add to a weight.


@dataclass(frozen=True)
class Moments:
    """Adam's running mean of the gradients and of their squares, after so many steps."""

    mean: Vector
    square: Vector
    steps: int


def learning_rate(recipe: Recipe, step: int) -> float:
    """Return the rate at the job's `step`. Warm-up starts above zero, so no step is wasted."""
    if step < recipe.warmup_steps:
        return recipe.learning_rate * ((step + 1) / recipe.warmup_steps)
    progress = (step - recipe.warmup_steps) / (recipe.total_steps - recipe.warmup_steps)
    match recipe.schedule:
        case Schedule.COSINE:
            half_cosine = _cosine(progress * (math.pi / 2))
            return recipe.learning_rate * (half_cosine * half_cosine)
        case Schedule.LINEAR:
            return recipe.learning_rate * (1 - progress)
        case Schedule.CONSTANT:
            return recipe.learning_rate


def _cosine(angle: float) -> float:
    """Sum Taylor's series, which is exact to float64 up to a right angle."""
    total = 1.0
    for order in range(24, 0, -2):
        total = 1.0 - total * (angle * angle) / (order * (order - 1))
    return total


def _power(base: float, exponent: int) -> float:
    """Multiply one factor at a time, as a run that was never interrupted does."""
    return math.prod(repeat(base, exponent), start=1.0)


def step_scalars(
    recipe: Recipe, first_step: int, moment_steps: int = 0
) -> Iterator[tuple[np.float32, ...]]:
    """Yield each step's scalars, in the order that `Fold.apply` uses them."""
    beta1_power, beta2_power = (_power(x, moment_steps) for x in (recipe.beta1, recipe.beta2))
    for step in count(first_step):
        rate = learning_rate(recipe, step)
        beta1_power *= recipe.beta1
        beta2_power *= recipe.beta2
        scalars = (
            *(recipe.beta1, 1 - recipe.beta1, recipe.beta2, 1 - recipe.beta2),
            *(math.sqrt(1 - beta2_power), recipe.epsilon, rate / (1 - beta1_power)),
            1 - rate * recipe.weight_decay,
        )
        yield tuple(map(np.float32, scalars))


class Fold:
    """The state of a bit-exact AdamW: the weights and their two moments.

    Coordinates do not interact, so any subset of them can be folded alone.
    """

    def __init__(
        self, recipe: Recipe, first_step: int, start: Vector, moments: Moments | None = None
    ) -> None:
        _require_denormals()
        self.weights = start.copy()
        self._scalars = step_scalars(recipe, first_step, moments.steps if moments else 0)
        self._mean = moments.mean.copy() if moments else np.zeros_like(start)
        self._square = moments.square.copy() if moments else np.zeros_like(start)

    def apply(self, logged: Vector) -> None:
        """Take one optimiser step with a logged gradient."""
        _require_denormals()
        beta1, rest1, beta2, rest2, correction, epsilon, stride, decay = next(self._scalars)
        for chunk in chunks(len(self.weights)):
            gradient = logged[chunk]
            weights, mean, square = self.weights[chunk], self._mean[chunk], self._square[chunk]

            mean *= beta1
            scratch = gradient * rest1
            mean += scratch

            square *= beta2
            np.multiply(gradient, gradient, out=scratch)
            scratch *= rest2
            square += scratch

            np.sqrt(square, out=scratch)
            scratch /= correction
            scratch += epsilon
            np.divide(mean, scratch, out=scratch)
            scratch *= stride

            weights *= decay
            weights -= scratch

    def state(self) -> list[Vector]:
        return [self.weights, self._mean, self._square]


def is_bounded(recipe: Recipe) -> bool:
    """Whether Adam's steps have a limit, which the checks of weights and moments rely on."""
    return recipe.beta1**2 <= 0.99 * recipe.beta2 and recipe.beta2 <= 0.9999


def _ratio_sum(recipe: Recipe, steps: int) -> float:
    ratio = recipe.beta1 * recipe.beta1 / recipe.beta2
    return steps if abs(1 - ratio) < 1e-12 else (1 - _power(ratio, steps)) / (1 - ratio)


def are_reachable(recipe: Recipe, moments: Moments) -> bool:
    """Whether clipped gradients could have left every coordinate with these moments.

    A mean that is large beside its square would move a weight further than any gradient can.
    """
    factor = (1 - recipe.beta1) * math.sqrt(_ratio_sum(recipe, moments.steps) / (1 - recipe.beta2))
    # The squares of the smallest gradients vanish, and their means do not.
    factor, vanished = min(1.005 * factor, 1e30), 1e-17
    for at in chunks(len(moments.mean)):
        mean, square = moments.mean[at].astype("f8"), moments.square[at].astype("f8")
        if not ((square >= 0) & (square <= (1.02 * recipe.clip_norm + vanished) ** 2)).all():
            return False
        if not (np.abs(mean) <= factor * np.sqrt(square) + vanished).all():
            return False
    return True


def max_weight_change(
    recipe: Recipe, first_step: int, steps: int, largest_weight: float, moment_steps: int = 0
) -> float:
    """Return the furthest that any gradients could move a weight in so many steps."""
    ratio = recipe.beta1 * recipe.beta1 / recipe.beta2
    beta1_power, beta2_power = (_power(x, moment_steps) for x in (recipe.beta1, recipe.beta2))
    ratio_sum, distance = _ratio_sum(recipe, moment_steps), 0.0
    for step in range(first_step, first_step + steps):
        beta1_power *= recipe.beta1
        beta2_power *= recipe.beta2
        ratio_sum = 1 + ratio * ratio_sum
        # By Cauchy-Schwarz, the most learning rates that Adam can move at this step.
        spread = math.sqrt(ratio_sum * (1 - beta2_power) / (1 - recipe.beta2))
        stride = spread * (1 - recipe.beta1) / (1 - beta1_power)
        size, rate = largest_weight + distance, learning_rate(recipe, step)
        distance += rate * (1.01 * stride + recipe.weight_decay * size) + size * _ROUNDING
    return distance


def _require_denormals() -> None:
    # Loading a library built with -ffast-math switches them off for the whole process.
    halved = np.full(16, 2.0**-126, np.float32) * np.float32(0.5)
    if not (halved * np.float32(2) == np.float32(2.0**-126)).all():
        raise LocalError(
            "this process flushes denormal numbers to zero, so its optimiser steps would not "
            "match those of other machines"
        )
