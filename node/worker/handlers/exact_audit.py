"""The audit of steps in exact arithmetic: a step passes only if its log entry has our hash."""

import math
from collections.abc import Sequence

from node.worker.compute.exact.engine import ExactEngine, WitnessedStep
from node.worker.handlers.step_audit import Comparison, StepAudit, false_divergence
from protocol.adapter import Layout, Vector
from protocol.hashing import content_hash
from protocol.log_encoding import rounded, to_entry
from protocol.rows import Row
from protocol.task import Precision
from protocol.votes import Reason
from protocol.witness import ExactWitness


class ExactAudit(StepAudit):
    """A `StepAudit` with no tolerance. Each distance is zero or infinite."""

    def __init__(self, engine: ExactEngine, seeds: Sequence[bytes]) -> None:
        self._engine = engine
        self._witnesses = [ExactWitness(seed) for seed in seeds]

    def compare_step(
        self, step: int, weights: Vector, logged: Vector, rows: Sequence[Row]
    ) -> Comparison:
        ours = self._recompute(step, weights, rows)
        if ours.diverges:
            fault = f"step {step + 1} diverges, so the training should have ended before it"
            return Comparison(math.inf, Reason.DIVERGENCE, fault)
        if _entry_hash(ours.gradient) == _entry_hash(logged):
            return Comparison()
        recomputed = rounded(ours.gradient, Precision.EXACT)
        tensor = _first_difference(self._engine.layout, recomputed, logged)
        fault = (
            f"the gradient at step {step + 1} differs from the recomputed one, first in {tensor}"
        )
        return Comparison(math.inf, Reason.STEP, fault)

    def compare_divergence(self, step: int, weights: Vector, rows: Sequence[Row]) -> Comparison:
        if self._recompute(step, weights, rows).diverges:
            return Comparison()
        return false_divergence(step, math.inf)

    def witnesses(self) -> list[int]:
        return [witness.packed() for witness in self._witnesses]

    def describe_match(self) -> str:
        return "all matching bit for bit"

    def _recompute(self, step: int, weights: Vector, rows: Sequence[Row]) -> WitnessedStep:
        ours = self._engine.witnessed_step(weights, rows)
        for witness in self._witnesses:
            witness.add(step, ours.row_witnesses)
        return ours


def _entry_hash(gradient: Vector) -> bytes:
    return content_hash(to_entry(gradient, Precision.EXACT))


def _first_difference(layout: Layout, first: Vector, second: Vector) -> str:
    """Name the first tensor whose bits differ. Minus zero differs from zero."""
    return next(x.name for x, at in layout.spans() if first[at].tobytes() != second[at].tobytes())
