"""The fuzzy half of the audit: how far a logged gradient may lie from a recomputed one."""

import math
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from protocol.adapter import Layout, Vector
from protocol.task import Precision, Recipe


@dataclass(frozen=True)
class Tolerance:
    distance: float  # Relative L2 distance, in each tensor.
    noise_factor: float  # On the slow path: how much noisier than the verifier a trainer may be.


TOLERANCES = {
    Precision.FLOAT32: Tolerance(distance=1e-4, noise_factor=16),
    Precision.BFLOAT16: Tolerance(distance=0.25, noise_factor=4),
}


def tensor_distances(
    layout: Layout, recipe: Recipe, gradient: Vector, reference: Vector
) -> NDArray[np.float64]:
    """Adam scales every tensor up to the same stride, so each is held to its own size.

    Only below Adam's epsilon, where that scaling stops, does a tensor get an absolute floor.
    """
    distances = []
    with np.errstate(invalid="ignore", over="ignore"):
        for _, span in layout.spans():
            theirs, ours = gradient[span].astype(np.float64), reference[span].astype(np.float64)
            floor = recipe.epsilon * math.sqrt(len(ours))
            distances.append(_norm(theirs - ours) / max(_norm(ours), floor))
    return np.where(np.isnan(distances), np.inf, distances)


def _norm(values: NDArray[np.float64]) -> float:
    # Not BLAS, whose threads would fight the model's for the cores.
    return math.sqrt(np.einsum("i,i", values, values))


def fast_share(layout: Layout, recipe: Recipe, logged: Vector, recomputed: Vector) -> float:
    """The worst tensor's distance, as a share of the tolerance. Above 1, take the slow path."""
    distances = tensor_distances(layout, recipe, logged, recomputed)
    return float(distances.max()) / TOLERANCES[recipe.precision].distance


def slow_share(
    layout: Layout, recipe: Recipe, logged: Vector, recomputed: Vector, precise: Vector
) -> float:
    """The same against a higher precision, allowing for how much rounding moves this very step.

    The verifier's own error is one draw of that noise, and can be small by luck in one tensor, so
    no tensor is held to less than the typical tensor's.
    """
    tolerance = TOLERANCES[recipe.precision]
    noise = tensor_distances(layout, recipe, recomputed, precise)
    if not np.isfinite(noise).all():
        return 0.0  # The step overflows here, so it can convict nobody.
    noise = np.maximum(noise, np.median(noise))
    bounds = np.maximum(tolerance.distance, tolerance.noise_factor * noise)
    return float((tensor_distances(layout, recipe, logged, precise) / bounds).max())


def divergence(loss: float, gradient_norm: float, vocabulary: int) -> float:
    """How far gone a step is. A trainer stops above 2, and verifiers believe it above 1."""
    if not (math.isfinite(loss) and math.isfinite(gradient_norm)):
        return math.inf
    return max(loss / (2 * math.log(vocabulary)), math.log10(max(gradient_norm, 1)) / 6)


STOP_AT_DIVERGENCE = 2.0
