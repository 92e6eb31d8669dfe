"""The interface between a verifier's checks and the way that one precision judges steps."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Protocol

from protocol.adapter import Vector
from protocol.rows import Row
from protocol.votes import Reason


@dataclass(frozen=True)
class Comparison:
    """How far a trainer's claim about one step is from what a verifier finds."""

    share: float = 0.0  # Of the bound. The claim passes at 1 or less.
    reason: Reason = Reason.PASSED
    fault: str = ""  # What to say if it does not pass.


class StepAudit(Protocol):
    """Recomputes the steps of one audit, and keeps a witness of that work for each seed."""

    def compare_step(
        self, step: int, weights: Vector, logged: Vector, rows: Sequence[Row]
    ) -> Comparison:
        """Judge the gradient that the trainer logged at these weights."""

    def compare_divergence(self, step: int, weights: Vector, rows: Sequence[Row]) -> Comparison:
        """Judge the trainer's claim that this step diverges."""

    def witnesses(self) -> list[int]:
        """Give each seed's witness of the steps so far, as a ballot holds it."""

    def describe_match(self) -> str:
        """Say how the steps matched, once all have passed."""


def false_divergence(step: int, share: float) -> Comparison:
    fault = f"step {step + 1} does not diverge, as the trainer claims"
    return Comparison(share, Reason.DIVERGENCE, fault)
