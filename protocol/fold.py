"""The fold: AdamW, written so that it gives the same bits on every machine.

Each line of `Fold.apply` is one IEEE float32 operation, which leaves a compiler nothing to fuse
or reorder. The scalars use only float64 arithmetic and square roots, which IEEE also fixes, and
never libm's `cos` or `pow`, which it does not.
"""

import math

import numpy as np

from protocol.adapter import Vector
from protocol.errors import LocalError
from protocol.task import Precision, Recipe, Schedule

_ROUNDING = 2.0**-22  # More than the float32 operations of one step can add to a weight.


def learning_rate(recipe: Recipe, step: int) -> float:
    """The rate at the job's `step`. Warm-up starts above zero, so no step is wasted."""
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
    """Taylor's series; exact to float64 up to a right angle."""
    total = 1.0
    for order in range(24, 0, -2):
        total = 1.0 - total * (angle * angle) / (order * (order - 1))
    return total


class Fold:
    """Coordinates do not interact, so any subset of them can be folded alone."""

    def __init__(self, recipe: Recipe, first_step: int, start: Vector) -> None:
        _require_denormals()
        self.weights = start.copy()
        self._recipe = recipe
        self._step = first_step
        self._mean = np.zeros_like(start)
        self._square = np.zeros_like(start)
        self._beta1_power = 1.0
        self._beta2_power = 1.0

    def apply(self, gradient: Vector) -> None:
        _require_denormals()
        recipe, single = self._recipe, np.float32
        rate = learning_rate(recipe, self._step)
        self._step += 1
        self._beta1_power *= recipe.beta1
        self._beta2_power *= recipe.beta2

        self._mean *= single(recipe.beta1)
        scratch = gradient * single(1 - recipe.beta1)
        self._mean += scratch

        self._square *= single(recipe.beta2)
        np.multiply(gradient, gradient, out=scratch)
        scratch *= single(1 - recipe.beta2)
        self._square += scratch

        np.sqrt(self._square, out=scratch)
        scratch /= single(math.sqrt(1 - self._beta2_power))
        scratch += single(recipe.epsilon)
        np.divide(self._mean, scratch, out=scratch)
        scratch *= single(rate / (1 - self._beta1_power))

        self.weights *= single(1 - rate * recipe.weight_decay)
        self.weights -= scratch


def reach(recipe: Recipe, first_step: int, steps: int, largest_weight: float) -> float:
    """No gradients whatever can move a weight further than this from where it started."""
    ratio = recipe.beta1 * recipe.beta1 / recipe.beta2
    beta1_power, beta2_power, ratio_sum, distance = 1.0, 1.0, 0.0, 0.0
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
        raise LocalError("this process flushes denormal numbers to zero, so its fold is not exact")


def log_entry(gradient: Vector, precision: Precision) -> bytes:
    """A gradient as the log holds it: in the task's precision, rounded to nearest even."""
    if precision == Precision.FLOAT32:
        return gradient.astype("<f4", copy=False).tobytes()
    bits = gradient.view(np.uint32)
    return ((bits + 0x7FFF + ((bits >> 16) & 1)) >> 16).astype("<u2").tobytes()


def logged_gradient(entry: bytes, precision: Precision) -> Vector:
    if precision == Precision.FLOAT32:
        return np.frombuffer(entry, "<f4")
    return (np.frombuffer(entry, "<u2").astype(np.uint32) << 16).view(np.float32)


def entry_width(precision: Precision) -> int:
    """Bytes for each coordinate of a log entry."""
    return 4 if precision == Precision.FLOAT32 else 2
