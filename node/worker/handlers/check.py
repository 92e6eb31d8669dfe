"""A verifier's checks, in order: form, blocks, steps, quality.

`PeerError` means that the opening is not what the trainer committed to, so it shows nothing.
"""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from itertools import chain
from pathlib import Path
from typing import IO

from node.common.files import read_frame
from node.store.row_files import read_held_out_rows
from node.worker.compute.clipping import Step
from node.worker.compute.engine import Engine
from node.worker.compute.rounding import at_higher_precision, with_rounding_noise
from node.worker.handlers.adapters import delivered_weights, start_weights
from node.worker.messages import CheckForm, CheckWork, Finding
from protocol import opening
from protocol.adapter import MalformedAdapterError, Vector
from protocol.errors import PeerError
from protocol.fold import max_weight_change
from protocol.log_encoding import rounded
from protocol.rows import ProvenRows, Row, RowTree, Split
from protocol.sampling import draw_sample
from protocol.task import AuditMode, Recipe, Spec
from protocol.tolerance import MAX_PROBES, TOLERANCES, fast_share, saturation_allowance, slow_share
from protocol.votes import (
    MAX_DISTANCE,
    Ballot,
    Reason,
    Verdict,
    distance_to_ballot,
    loss_to_ballot,
)
from protocol.witness import Witness, step_weight

# Past this share of the bound no honest verifier can disagree, so the other steps add nothing.
_CONCLUSIVE_SHARE = 4.0


@dataclass(frozen=True)
class StepCheck:
    """The result of recomputing one logged step."""

    share: float  # Of the bound. The step passes at 1 or less.
    took_slow_path: bool
    input_gradients: list[Vector]


def check_step(
    engine: Engine, recipe: Recipe, weights: Vector, logged: Vector, rows: Sequence[Row]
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
    probes = (probe.gradient for probe in _probes(engine, recipe, weights, rows))
    share = slow_share(engine.layout, recipe, logged, precise.gradient, probes)
    share /= saturation_allowance(recipe, engine.model.adapter_strength(weights))
    # The step may be unstable, and only precise backward passes would then agree with each other.
    return StepCheck(share, True, precise.input_gradients)


def check_divergence(engine: Engine, recipe: Recipe, weights: Vector, rows: Sequence[Row]) -> float:
    """Check a claim that a step diverges, and return a share of the bound, as for a step.

    A step may blow up on some hardware only, so the probes count too.
    """
    furthest = 1e-9
    for step in chain([engine.step(weights, rows)], _probes(engine, recipe, weights, rows)):
        furthest = max(furthest, step.divergence)
        if furthest >= 1:
            break
    return 1 / furthest


def _probes(engine: Engine, recipe: Recipe, weights: Vector, rows: Sequence[Row]) -> Iterator[Step]:
    """Compute the step as other honest machines might. Every verifier uses the same seeds."""
    for seed in range(MAX_PROBES):
        with with_rounding_noise(engine, seed, TOLERANCES[recipe.precision].jitter):
            probe = engine.step(weights, rows)
        yield probe


def check_form(engine: Engine, request: CheckForm) -> Finding:
    """Check that the delivered adapter has the task's tensors, with usable values."""
    try:
        end = delivered_weights(engine.layout, request.assignment)
        if request.assignment.spec.audit.mode == AuditMode.NONE:
            _require_reachable(
                request.assignment.spec, start_weights(engine.layout, request.assignment), end
            )
    except MalformedAdapterError as error:
        return Finding(Ballot(Verdict.MALFORMED, Reason.FORM, MAX_DISTANCE), str(error))
    return Finding(Ballot(Verdict.ACCEPTED, Reason.PASSED), "the adapter is well formed")


def _require_reachable(spec: Spec, start: Vector, end: Vector) -> None:
    """Refuse weights that are further from the start than the recipe can move them.

    With no log to fold, this is all that ties an adapter to its task.
    """
    limit = max_weight_change(spec.recipe, spec.first_step, spec.steps, float(abs(start).max()))
    if float(abs(end.astype("f8") - start).max()) > limit:
        raise MalformedAdapterError("the recipe cannot reach these weights from the task's start")


def check_work(engine: Engine, request: CheckWork) -> Finding:
    """Audit the opening, if the task has one, and measure held-out loss."""
    checks = _Checks(engine, request)
    if request.opening_file is None:
        ballot = Ballot(Verdict.ACCEPTED, Reason.PASSED, 0, *checks.quality())
        return Finding(ballot, "the adapter is well formed; the training was not audited")
    try:
        with Path(request.opening_file).open("rb") as file:
            return checks.audit(file)
    except opening.ForgeryError as error:
        return Finding(Ballot(Verdict.FORGED, Reason.BLOCK, MAX_DISTANCE), str(error))


class _Checks:
    def __init__(self, engine: Engine, request: CheckWork) -> None:
        self._engine = engine
        self._order = request
        self._spec = request.assignment.spec
        self._start = start_weights(engine.layout, request.assignment)
        self._end = delivered_weights(engine.layout, request.assignment)

    def quality(self) -> tuple[int, int]:
        """Measure held-out loss before and after. Rows that will not run count as withheld."""
        if self._order.held_out_file is None:
            return 0, 0
        path, seed = Path(self._order.held_out_file), self._order.assignment.split_seed
        try:
            rows = read_held_out_rows(path, self._spec, seed)
            self._engine.model.require_runnable(rows)
        except PeerError:
            return 0, 0
        before, after = (self._engine.loss(weights, rows) for weights in (self._start, self._end))
        return loss_to_ballot(before), loss_to_ballot(after)

    def audit(self, file: IO[bytes]) -> Finding:
        request, spec, start, end = self._order, self._spec, self._start, self._end
        steps_done, limit = request.commitment.steps_done, opening.max_frame_bytes(spec)
        sample = draw_sample(spec, steps_done, request.group, request.seed, start, end)
        header = read_frame(file, opening.OpeningHeader, limit)
        roots = opening.committed_step_roots(header, steps_done, request.commitment.log_root)
        split = Split(spec, header.groups, request.assignment.split_seed)

        blocks = (read_frame(file, opening.BlockOpening, limit) for _ in roots)
        opening.check_blocks(spec, sample.blocks, start, end, roots, blocks)

        witnesses = [Witness(seed) for seed in (request.seed, request.appeal_seed) if seed]
        worst, reason, fault, slow_steps = 0.0, Reason.STEP, "", 0
        for step in sample.steps:
            opened = read_frame(file, opening.StepOpening, limit)
            weights, logged = opening.opened_step(spec, step, roots[step], opened, start)
            rows = self._batch(split, step, opened.rows)
            result = check_step(self._engine, spec.recipe, weights, logged, rows)
            slow_steps += result.took_slow_path
            weight = step_weight(self._engine.model.adapter_strength(weights))
            for witness in witnesses:
                witness.add(step, result.input_gradients, weight)
            if result.share > worst:
                worst = result.share
                fault = f"the gradient at step {step + 1} is {worst:,.1f} times the bound away"
            if worst > _CONCLUSIVE_SHARE:
                return Finding(Ballot(Verdict.FORGED, reason, distance_to_ballot(worst)), fault)

        if steps_done < spec.steps and request.group == 0:
            rows = self._batch(split, steps_done, header.diverged_rows)
            seen = rounded(end, spec.recipe.precision)
            share = check_divergence(self._engine, spec.recipe, seen, rows)
            if share > worst:
                worst, reason = share, Reason.DIVERGENCE
                fault = f"step {steps_done + 1} does not diverge, as the trainer claims"

        evidence = (distance_to_ballot(worst), *self.quality(), *(w.packed() for w in witnesses))
        if worst > 1:
            return Finding(Ballot(Verdict.FORGED, reason, *evidence), fault)
        detail = (
            f"{len(sample.steps)} steps recomputed and {len(sample.blocks)} slices of the "
            "adapter rebuilt, all matching"
        )
        if slow_steps:
            detail += f", {slow_steps} of the steps at a higher precision"
        return Finding(Ballot(Verdict.ACCEPTED, Reason.PASSED, *evidence), detail)

    def _batch(self, split: Split, step: int, proven: ProvenRows | None) -> list[Row]:
        if proven is None:
            raise PeerError(f"the rows of step {step + 1} were not opened")
        indices = split.batch(step)
        tree = RowTree(self._spec.data, indices, proven)
        self._engine.model.require_runnable(proven.rows)
        return [tree.rows[index] for index in indices]
