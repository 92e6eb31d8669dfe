"""How far a logged gradient may lie from a recomputed one, in float32 and bfloat16."""

import math
from collections.abc import Iterable
from dataclasses import dataclass
from itertools import islice

import numpy as np
from numpy.typing import ArrayLike, NDArray

from protocol.adapter import Layout, Vector
from protocol.task import Precision, Recipe


@dataclass(frozen=True)
class Tolerance:
    """The bounds on a gradient's error in one precision.

    Distances are relative L2. Rounding spoils a few tensors, and skipped work moves them all.
    """

    distance: float  # In any one tensor.
    mean_distance: float  # Over the tensors.
    jitter: float  # How hard a probe shakes each layer's output, as a share of it.
    noise_factor: float  # How much noisier than the noisiest probe a trainer may be, in one tensor.
    mean_noise_factor: float


TOLERANCES = {
    Precision.FLOAT32: Tolerance(5e-4, 1e-4, jitter=4e-6, noise_factor=4, mean_noise_factor=4),
    Precision.BFLOAT16: Tolerance(0.5, 0.08, jitter=3e-3, noise_factor=4, mean_noise_factor=2),
}
MAX_PROBES = 12
# A tensor this far off is all noise, or all forged, and how much further off says nothing more.
_UNRELATED = 2.0
# Rounding can tip a ReLU or a choice of expert, and it may take many probes to tip the same one.
# That moves the mean tensor by less than this, so only a grosser miss is judged on fewer probes.
_GROSS = 0.1


def tensor_distances(
    layout: Layout, recipe: Recipe, gradient: Vector, reference: Vector
) -> NDArray[np.float64]:
    """Return the relative L2 distance between two gradients, for each tensor.

    Adam scales every tensor up to the same stride, so each is held to its own size.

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
    """Return the distance as a share of the tolerance. Above 1, `slow_share` must decide."""
    tolerance = TOLERANCES[recipe.precision]
    distances = tensor_distances(layout, recipe, logged, recomputed)
    mean = float(distances.sum()) / _tensors_in_use(layout, recomputed)
    return max(float(distances.max()) / tolerance.distance, mean / tolerance.mean_distance)


def slow_share(
    layout: Layout, recipe: Recipe, logged: Vector, precise: Vector, probes: Iterable[Vector]
) -> float:
    """Return the distance from a higher-precision gradient, as a share of this step's bound.

    The bound allows for how much rounding moves this very step. Each probe is the step again in the
    task's precision, rounded another way. One more can only widen the bound, so they are drawn
    until the step passes or is out of their reach.
    """
    tolerance = TOLERANCES[recipe.precision]
    tensors = _tensors_in_use(layout, precise)
    distances = tensor_distances(layout, recipe, logged, precise).clip(max=_UNRELATED)
    mean = float(distances.sum()) / tensors
    noise, mean_noise = np.zeros_like(distances), 0.0

    def share() -> float:
        # A tensor's noise can be small by luck, so none is held to less than the mean. Where one
        # is unstable, other kernels upset others, so near the tolerance all share its noise.
        worst = float(noise.max())
        least = max(mean_noise, worst * min(1, worst / tolerance.distance))
        bounds = _bound(np.maximum(noise, least), tolerance.distance, tolerance.noise_factor)
        mean_bound = _bound(mean_noise, tolerance.mean_distance, tolerance.mean_noise_factor)
        return max(float((distances / bounds).max()), mean / float(mean_bound))

    if share() <= 1:
        return share()
    for drawn, probe in enumerate(islice(probes, MAX_PROBES), start=1):
        errors = tensor_distances(layout, recipe, probe, precise)
        if not np.isfinite(errors).all():
            return 0.0  # The step overflows, so it can convict nobody.
        errors = errors.clip(max=_UNRELATED)
        noise = np.maximum(noise, errors)
        mean_noise = max(mean_noise, float(errors.sum()) / tensors)
        out_of_reach = mean > _GROSS and drawn >= 2 and share() > (MAX_PROBES / drawn) ** 3
        if share() <= 1 or out_of_reach:
            break
    return share()


def saturation_allowance(recipe: Recipe, adapter_strength: float) -> float:
    """Return how many times wider the slow path's bounds are once the adapter outgrows the model.

    Attention scores are then so large that one float32 kernel can lose digits which no probe on
    another machine loses. This comes from the committed weights, so every verifier finds the same.
    In bfloat16 the probes' own noise already dwarfs it.
    """
    if recipe.precision != Precision.FLOAT32:
        return 1.0
    return max(1.0, min(adapter_strength, 1e6) / 2) ** 3


def _bound(noise: ArrayLike, tolerance: float, factor: float) -> NDArray[np.float64]:
    """Return the bound for this much noise.

    Noise beyond the tolerance comes from a few unstable tokens, and varies far more from one
    machine to the next. So from there on the bound grows with its cube.
    """
    relative = np.asarray(noise, np.float64) / tolerance
    return tolerance * np.maximum(1, factor * np.maximum(relative, relative**3))


def _tensors_in_use(layout: Layout, reference: Vector) -> int:
    """Count the tensors that have a gradient.

    While every B is zero, no A has a gradient, and those must not dilute the mean.
    """
    return max(1, sum(bool(reference[span].any()) for _, span in layout.spans()))


def divergence(loss: float, gradient_norm: float, vocabulary: int) -> float:
    """Score how badly a step has diverged.

    A trainer stops above 2, and verifiers believe it above 1.
    """
    if not (math.isfinite(loss) and math.isfinite(gradient_norm)):
        return math.inf
    return max(loss / (2 * math.log(vocabulary)), math.log10(max(gradient_norm, 1)) / 6)


STOP_AT_DIVERGENCE = 2.0
