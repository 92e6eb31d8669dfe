"""The audit of steps in float32 and bfloat16: the fuzzy match, and then the slow path."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from itertools import chain

from node.worker.compute.clipping import FloatStep
from node.worker.compute.float_engine import FloatEngine
from node.worker.compute.rounding import at_higher_precision, with_rounding_noise
from node.worker.handlers.step_audit import Comparison, StepAudit, false_divergence
from protocol.adapter import Vector
from protocol.rows import Row
from protocol.task import Recipe
from protocol.tolerance import MAX_PROBES, TOLERANCES, fast_share, saturation_allowance, slow_share
from protocol.votes import Reason
from protocol.witness import Witness, step_weight


class FloatAudit(StepAudit):
    """A `StepAudit` that allows for the rounding of honest machines."""

    def __init__(self, engine: FloatEngine, recipe: Recipe, seeds: Sequence[bytes]) -> None:
        self._engine = engine
        self._recipe = recipe
        self._witnesses = [Witness(seed) for seed in seeds]
        self._slow_steps = 0

    def compare_step(
        self, step: int, weights: Vector, logged: Vector, rows: Sequence[Row]
    ) -> Comparison:
        result = check_step(self._engine, self._recipe, weights, logged, rows)
        self._slow_steps += result.took_slow_path
        weight = step_weight(self._engine.model.adapter_strength(weights))
        for witness in self._witnesses:
            witness.add(step, result.input_gradients, weight)
        fault = f"the gradient at step {step + 1} is {result.share:,.1f} times the bound away"
        return Comparison(result.share, Reason.STEP, fault)

    def compare_divergence(self, step: int, weights: Vector, rows: Sequence[Row]) -> Comparison:
        return false_divergence(step, check_divergence(self._engine, self._recipe, weights, rows))

    def witnesses(self) -> list[int]:
        return [witness.packed() for witness in self._witnesses]

    def describe_match(self) -> str:
        if self._slow_steps:
            return f"all matching, {self._slow_steps} of the steps at a higher precision"
        return "all matching"


@dataclass(frozen=True)
class StepCheck:
    """The result of recomputing one logged step."""

    share: float  # Of the bound. The step passes at 1 or less.
    took_slow_path: bool
    input_gradients: list[Vector]


def check_step(
    engine: FloatEngine, recipe: Recipe, weights: Vector, logged: Vector, rows: Sequence[Row]
) -> StepCheck:
    """Compare a logged gradient with our own.

    A step never fails on the fuzzy match alone. It goes on to the slow path, which computes it
    again at a higher precision and measures how far honest rounding could move it.
    """
    ours = engine.step(weights, rows, witness=True)
    share = fast_share(engine.layout, recipe, logged, ours.gradient)
    if share <= 1:
        return StepCheck(share, False, ours.input_gradients)
    with at_higher_precision(engine):
        precise = engine.step(weights, rows, witness=True)
    noisy = (probe.gradient for probe in probes(engine, recipe, weights, rows))
    share = slow_share(engine.layout, recipe, logged, precise.gradient, noisy)
    share /= saturation_allowance(recipe, engine.model.adapter_strength(weights))
    # The step may be unstable, and only precise backward passes would then agree with each other.
    return StepCheck(share, True, precise.input_gradients)


def check_divergence(
    engine: FloatEngine, recipe: Recipe, weights: Vector, rows: Sequence[Row]
) -> float:
    """Check a claim that a step diverges, and return a share of the bound, as for a step.

    A step may blow up on some hardware only, so the probes count too.
    """
    furthest = 1e-9
    for step in chain([engine.step(weights, rows)], probes(engine, recipe, weights, rows)):
        furthest = max(furthest, step.divergence)
        if furthest >= 1:
            break
    return 1 / furthest


def probes(
    engine: FloatEngine, recipe: Recipe, weights: Vector, rows: Sequence[Row]
) -> Iterator[FloatStep]:
    """Compute the step as other honest machines might. Every verifier uses the same seeds."""
    for seed in range(MAX_PROBES):
        with with_rounding_noise(engine, seed, TOLERANCES[recipe.precision].jitter):
            probe = engine.step(weights, rows)
        yield probe
