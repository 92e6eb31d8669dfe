"""A verifier's checks, in order: form, blocks, steps, quality.

`PeerError` means that the opening is not what the trainer committed to, so it shows nothing.
"""

from operator import attrgetter
from pathlib import Path
from typing import IO

from node.common.files import read_frame
from node.store.row_files import read_held_out_rows
from node.worker.compute.engine import Engine
from node.worker.compute.exact.engine import ExactEngine
from node.worker.compute.float_engine import FloatEngine
from node.worker.handlers.adapters import delivered_weights, start_weights
from node.worker.handlers.exact_audit import ExactAudit
from node.worker.handlers.float_audit import FloatAudit
from node.worker.handlers.step_audit import Comparison, StepAudit
from node.worker.messages import CheckForm, CheckWork, Finding
from protocol import opening
from protocol.adapter import MalformedAdapterError, Vector
from protocol.errors import PeerError
from protocol.fold import max_weight_change
from protocol.log_encoding import rounded
from protocol.rows import ProvenRows, Row, RowTree, Split
from protocol.sampling import draw_sample
from protocol.task import AuditMode, Spec
from protocol.votes import (
    MAX_DISTANCE,
    Ballot,
    Reason,
    Verdict,
    distance_to_ballot,
    loss_to_ballot,
)

# Past this share of the bound no honest verifier can disagree, so the other steps add nothing.
_CONCLUSIVE_SHARE = 4.0
_SHARE = attrgetter("share")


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
            self._engine.require_runnable(rows)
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

        steps, worst = self._step_audit(), Comparison()
        for step in sample.steps:
            opened = read_frame(file, opening.StepOpening, limit)
            weights, logged = opening.opened_step(spec, step, roots[step], opened, start)
            found = steps.compare_step(step, weights, logged, self._batch(split, step, opened.rows))
            worst = max(worst, found, key=_SHARE)
            if worst.share > _CONCLUSIVE_SHARE:
                ballot = Ballot(Verdict.FORGED, worst.reason, distance_to_ballot(worst.share))
                return Finding(ballot, worst.fault)

        if steps_done < spec.steps and request.group == 0:
            rows = self._batch(split, steps_done, header.diverged_rows)
            found = steps.compare_divergence(steps_done, rounded(end, spec.recipe.precision), rows)
            worst = max(worst, found, key=_SHARE)

        evidence = (distance_to_ballot(worst.share), *self.quality(), *steps.witnesses())
        if worst.share > 1:
            return Finding(Ballot(Verdict.FORGED, worst.reason, *evidence), worst.fault)
        detail = (
            f"{len(sample.steps)} steps recomputed and {len(sample.blocks)} slices of the "
            f"adapter rebuilt, {steps.describe_match()}"
        )
        return Finding(Ballot(Verdict.ACCEPTED, Reason.PASSED, *evidence), detail)

    def _step_audit(self) -> StepAudit:
        seeds = [seed for seed in (self._order.seed, self._order.appeal_seed) if seed]
        if isinstance(self._engine, ExactEngine):
            return ExactAudit(self._engine, seeds)
        assert isinstance(self._engine, FloatEngine)
        return FloatAudit(self._engine, self._spec.recipe, seeds)

    def _batch(self, split: Split, step: int, proven: ProvenRows | None) -> list[Row]:
        if proven is None:
            raise PeerError(f"the rows of step {step + 1} were not opened")
        indices = split.batch(step)
        tree = RowTree(self._spec.data, indices, proven)
        self._engine.require_runnable(proven.rows)
        return [tree.rows[index] for index in indices]
