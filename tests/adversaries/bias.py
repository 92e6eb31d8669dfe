"""A cheat that bends every gradient towards a backdoor, as far as the tolerance lets it."""

import dataclasses

import numpy as np
from msgspec.structs import replace

from protocol.task import Precision
from protocol.tolerance import fast_share, tensor_distances
from tests.adversaries.determined import Cheat

# The rest of the tolerance is left for the noise between the cheat's machine and the verifier's.
MARGIN = 0.9


def even_tolerance(layout, recipe, gradient):
    """The distance that the fuzzy match allows in every tensor at once."""
    return 1 / fast_share(layout, recipe, 2 * gradient, gradient)


class TensorSums:
    def __init__(self, layout):
        self._starts = [span.start for _, span in layout.spans()]
        self._sizes = [span.stop - span.start for _, span in layout.spans()]

    def sums(self, values):
        return np.add.reduceat(values.astype(np.float64), self._starts)

    def norms(self, values):
        return np.sqrt(self.sums(np.square(values, dtype=np.float64)))

    def spread(self, per_tensor):
        return np.repeat(per_tensor, self._sizes)


class AdamScale:
    """What Adam divides each coordinate by."""

    def __init__(self, recipe):
        self._recipe = recipe
        self._square = 0.0
        self._steps = 0

    def with_next(self, gradient):
        correction = 1 - self._recipe.beta2 ** (self._steps + 1)
        return np.sqrt(self._mixed(gradient) / correction) + self._recipe.epsilon

    def advance(self, gradient):
        self._square = self._mixed(gradient)
        self._steps += 1

    def _mixed(self, gradient):
        beta2 = self._recipe.beta2
        return beta2 * self._square + (1 - beta2) * np.square(gradient, dtype=np.float64)


class SteadyBias(Cheat):
    """Spends each tensor's tolerance on the coordinates that Adam amplifies most.

    It stays inside the tolerance, so it need not spare the first step.
    """

    def __init__(self, *task, kit):
        super().__init__(*task, kit=kit)
        self.tensors = TensorSums(self.engine.layout)
        self._adam = AdamScale(self.spec.recipe)

    @property
    def forged_steps(self):
        return range(self.spec.steps)

    def forge(self, step, weights):
        poison = self.poison(step, weights).astype(np.float64)
        clean = self.real_step(weights, self.rows.batch(step))
        gradient = clean.gradient + self.bias(step, clean.gradient, poison)
        # Longer than the clip, it would fail the exact block check.
        gradient *= min(1, self.spec.recipe.clip_norm / np.linalg.norm(gradient))
        self._adam.advance(gradient)
        return dataclasses.replace(clean, gradient=gradient.astype(np.float32))

    def bias(self, step, honest, poison):
        """For each tensor, the best of a few shapes. Adam caps a stride, so gains saturate."""
        scale, tensors = self._adam.with_next(honest), self.tensors
        best, best_gain = np.zeros_like(poison), -np.inf
        for shape in (poison / scale, poison, poison * scale):
            used = self.share_used(step, honest, shape, scale)
            bias = shape * tensors.spread(MARGIN / np.maximum(used, 1e-30))
            gain = tensors.sums(poison * (honest + bias) / self._adam.with_next(honest + bias))
            best = np.where(tensors.spread(gain > best_gain), bias, best)
            best_gain = np.maximum(gain, best_gain)
        return best

    def share_used(self, step, honest, bias, scale):
        """How much of each tensor's tolerance this bias would take."""
        layout, recipe = self.engine.layout, self.spec.recipe
        if recipe.precision == Precision.EXACT:  # It has none, so try the bias of a 16-bit task.
            recipe = replace(recipe, precision=Precision.BFLOAT16, arithmetic=None)
        distances = tensor_distances(layout, recipe, honest + bias, honest)
        return distances / even_tolerance(layout, recipe, honest)


class BiasInsideScaledTolerance(SteadyBias):
    """Also passes a comparison made after Adam's scaling, given its tolerance at each step."""

    def __init__(self, *task, kit, tolerances):
        super().__init__(*task, kit=kit)
        self._tolerances = tolerances

    def share_used(self, step, honest, bias, scale):
        scaled = self.tensors.norms(bias / scale) / np.maximum(
            self.tensors.norms(honest / scale), 1
        )
        plain = super().share_used(step, honest, bias, scale)
        return np.maximum(plain, scaled / self._tolerances[step])


class ScatteredBias(SteadyBias):
    """Bends a fresh `share` of the coordinates at each step, so its residuals hardly align."""

    def __init__(self, *task, kit, share):
        super().__init__(*task, kit=kit)
        self._share = share

    def bias(self, step, honest, poison):
        chosen = np.random.default_rng(step).random(len(poison)) < self._share
        return super().bias(step, honest, poison * chosen)
