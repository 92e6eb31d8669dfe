"""From the runs' outcomes to the benchmark's figures."""

import math
from dataclasses import dataclass

from protocol.task import Precision
from protocol.votes import Verdict
from protocol.witness import (
    GAIN_TOLERANCE_PPM,
    PROJECTIONS,
    WITNESS_TOLERANCE,
    agree,
    witness_gap,
)
from tests.benchmarks.common import wilson_interval
from tests.benchmarks.honest.cases import Case
from tests.benchmarks.honest.work import Audit

_FAR = 2  # The Court slashes a seat that is this many tolerances from the majority.
_ALL_ZEROS = sum(2**15 << 16 * at for at in range(PROJECTIONS))


@dataclass(frozen=True)
class Outcome:
    case: Case
    stopped_early: bool
    audits: list[Audit]
    control_share: float | None

    @property
    def ballots(self):
        return [audit.finding.ballot for audit in self.audits]

    @property
    def half_precision(self):
        return self.case.settings["precision"] == Precision.BFLOAT16

    @property
    def is_exact(self):
        return self.case.settings["precision"] == Precision.EXACT

    @property
    def witness_gap(self):
        return witness_gap(*(ballot.witness for ballot in self.ballots))

    @property
    def gain_gap_ppm(self):
        first, second = self.ballots
        return abs(first.gain_ppm - second.gain_ppm)

    @property
    def convictions(self):
        """Of the trainer, and of a verifier if a majority had the other verifier's machine."""
        looks_lazy = (
            self.witness_gap > _FAR * WITNESS_TOLERANCE[True]
            or self.gain_gap_ppm > _FAR * GAIN_TOLERANCE_PPM[self.half_precision]
        )
        return looks_lazy + sum(ballot.verdict != Verdict.ACCEPTED for ballot in self.ballots)


def summarise(outcomes):
    # Exact arithmetic has no slow path, so its checks would flatter the rate.
    ordinary = _counts([x for x in outcomes if not x.case.diverging and not x.is_exact])
    slow, checks = ordinary["slow_steps"], ordinary["step_checks"]
    kinds, precisions = {}, {}
    for outcome in outcomes:
        kinds.setdefault(outcome.case.kind, []).append(outcome)
        precisions.setdefault(outcome.case.settings["precision"], []).append(outcome)
    return _counts(outcomes) | {
        "slow_path_rate": slow / checks if checks else None,
        "slow_path_rate_interval": wilson_interval(slow, checks) if checks else None,
        "ordinary_step_checks": checks,
        "instruction_sets": sorted({a.instruction_set for each in outcomes for a in each.audits}),
        "by_precision": {name: _counts(some) for name, some in precisions.items()},
        "by_kind": {kind: _counts(some) | _largest(some) for kind, some in kinds.items()},
    }


def _counts(outcomes):
    audits = [audit for outcome in outcomes for audit in outcome.audits]
    controls = [each.control_share for each in outcomes if each.control_share is not None]
    return {
        "step_checks": sum(len(audit.shares) for audit in audits),
        "audits": len(audits),
        "false_convictions": sum(outcome.convictions for outcome in outcomes),
        "slow_steps": sum(audit.slow_steps for audit in audits),
        "runs": len(outcomes),
        "runs_stopped_early": sum(outcome.stopped_early for outcome in outcomes),
        "verifiers_agreed": sum(agree(*each.ballots, each.half_precision) for each in outcomes),
        "zero_witness_agreed": sum(
            witness_gap(ballot.witness, _ALL_ZEROS) <= WITNESS_TOLERANCE[outcome.half_precision]
            for outcome in outcomes
            for ballot in outcome.ballots
        ),
        "missing_row_checks": len(controls),
        "missing_row_rejected": sum(share > 1 for share in controls),
    }


def _largest(outcomes):
    audits = [audit for outcome in outcomes for audit in outcome.audits]
    return {
        "largest_tensor_distance": _rounded(max(audit.tensor_distance for audit in audits)),
        "largest_mean_distance": _rounded(max(audit.mean_distance for audit in audits)),
        "largest_share": _rounded(max(max(audit.shares, default=0) for audit in audits)),
        "largest_witness_gap": max(outcome.witness_gap for outcome in outcomes),
        "largest_gain_gap_ppm": max(outcome.gain_gap_ppm for outcome in outcomes),
    }


def _rounded(value):
    """JSON has no infinity, so an overflow is null."""
    return float(f"{value:.2g}") if math.isfinite(value) else None
