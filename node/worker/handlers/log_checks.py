"""Version 2's checks of an adapter and its moments against the log. They run no model."""

import math
from pathlib import Path

from node.store.evidence_files import reading_blocks
from node.worker.compute.engine import Engine
from node.worker.handlers.adapters import delivered_weights, start_moments, start_weights
from node.worker.messages import Assignment, CheckBlocks, CheckDelivery, Checked
from protocol.adapter import MalformedAdapterError, Vector
from protocol.codec import decode
from protocol.errors import PeerError
from protocol.opening import ForgeryError
from protocol.v2.fold_checks import TaskEnds, check_block_set, check_changes
from protocol.v2.log import LogSummary, read_moments


def check_delivery(engine: Engine, request: CheckDelivery) -> Checked:
    """Raises `PeerError` if what the task starts from is malformed, which is no trainer's doing."""
    assignment, summary = request.assignment, read_summary(request.summary_file)
    start = _start_state(engine, assignment)
    try:
        check_changes(
            assignment.spec, summary, start[0], _end_state(engine, assignment, summary)[0]
        )
    except ForgeryError as error:
        return Checked(math.inf, str(error))
    return Checked()


def check_blocks(engine: Engine, request: CheckBlocks) -> Checked:
    """Raises `PeerError` if the evidence is not what was committed."""
    assignment, summary, window = (
        request.assignment,
        read_summary(request.summary_file),
        request.window,
    )
    spec, is_last = assignment.spec, window + 1 == len(summary.windows)
    try:
        ends = TaskEnds(
            [] if window else _start_state(engine, assignment),
            _end_state(engine, assignment, summary) if is_last else [],
        )
        with reading_blocks(Path(request.evidence_file), spec) as (bounds, openings):
            check_block_set(spec, summary, ends, window, request.blocks, bounds, openings)
    except ForgeryError as error:
        return Checked(math.inf, str(error))
    return Checked()


def read_summary(file: str) -> LogSummary:
    return decode(Path(file).read_bytes(), LogSummary)


def committed_adapter(engine: Engine, assignment: Assignment) -> Vector:
    """Raises `ForgeryError` if the adapter is malformed: its hash is the trainer's own word."""
    try:
        return delivered_weights(engine.layout, assignment)
    except MalformedAdapterError as error:
        raise ForgeryError(f"the adapter is malformed: {error}") from error


def _start_state(engine: Engine, assignment: Assignment) -> list[Vector]:
    weights, moments = start_weights(engine.layout, assignment), start_moments(assignment)
    return [weights, moments.mean, moments.square] if moments else [weights]


def _end_state(engine: Engine, assignment: Assignment, summary: LogSummary) -> list[Vector]:
    spec, weights = assignment.spec, committed_adapter(engine, assignment)
    if assignment.moments_file is None:
        return [weights]
    steps = spec.moment_steps + len(summary.step_roots)
    try:
        moments = read_moments(Path(assignment.moments_file).read_bytes(), spec, steps)
    except PeerError as error:
        raise ForgeryError(str(error)) from error
    return [weights, moments.mean, moments.square]
