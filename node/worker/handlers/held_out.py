"""Version 2's losses on single held-out rows, and the check of those that a seat stated."""

import math
from collections.abc import Iterator, Sequence
from functools import partial
from pathlib import Path

from node.store.row_files import read_held_out_rows
from node.worker.compute.batch import labels_in
from node.worker.compute.engine import Engine
from node.worker.compute.float_engine import FloatEngine
from node.worker.compute.rounding import with_rounding_noise
from node.worker.handlers.adapters import delivered_weights, start_weights
from node.worker.messages import MeasuredRows, MeasureRows
from protocol.adapter import Vector
from protocol.money import PPM
from protocol.rows import Row
from protocol.task import Precision
from protocol.tolerance import MAX_PROBES, TOLERANCES
from protocol.v2.ballots import RowLosses
from protocol.v2.claims import CLEAR
from protocol.v2.differences import LOSS_TOLERANCES, loss_gap
from protocol.witness import step_weight

_MAX_TOKEN_LOSS = 1024
_NOISE_FACTOR = 4


def measure_rows(engine: Engine, request: MeasureRows) -> MeasuredRows:
    assignment = request.assignment
    held_out = read_held_out_rows(
        Path(request.held_out_file), assignment.spec, assignment.split_seed
    )
    rows = [held_out[position] for position in request.positions]
    ends = [read(engine.layout, assignment) for read in (start_weights, delivered_weights)]
    measured = tuple(_losses(engine, ends, rows))
    if request.stated is None:
        return MeasuredRows(measured)
    precision = assignment.spec.recipe.precision
    return MeasuredRows(
        measured, _distance(engine, precision, ends, rows, measured[0], request.stated)
    )


def _losses(engine: Engine, ends: Sequence[Vector], rows: Sequence[Row]) -> Iterator[RowLosses]:
    """A row that the model cannot run has no loss, so that every seat finds the same."""
    runnable = [row for row in rows if not engine.cannot_run(row)]
    # A juror measures one row alone, and in floats a batch would round it otherwise.
    batches = [[row] for row in runnable] if isinstance(engine, FloatEngine) else [runnable]
    by_end = (
        [loss for batch in batches if batch for loss in engine.row_losses(weights, batch)]
        for weights in ends
    )
    found = zip(*by_end, strict=True)
    for row in rows:
        labels, losses = labels_in([row]), (0.0, 0.0) if engine.cannot_run(row) else next(found)
        most = _MAX_TOKEN_LOSS * labels
        before, after = (round(PPM * (max(x, 0) if x < most else most)) for x in losses)
        yield RowLosses(before, after, row.length, labels)


def _distance(
    engine: Engine,
    precision: Precision,
    ends: Sequence[Vector],
    rows: Sequence[Row],
    ours: RowLosses,
    stated: RowLosses,
) -> float:
    if not isinstance(engine, FloatEngine) or (stated.tokens, stated.labels) != (
        ours.tokens,
        ours.labels,
    ):
        return 0.0 if stated == ours else math.inf

    gap = partial(loss_gap, ours)
    bound = LOSS_TOLERANCES[precision]
    if gap(stated) > bound / CLEAR:
        # An adapter that outgrows the model makes any loss unstable, but not without limit.
        if any(step_weight(engine.model.adapter_strength(weights)) < 1 for weights in ends):
            bound = max(bound, 0.25)
        for seed in range(MAX_PROBES):
            with with_rounding_noise(engine, seed, TOLERANCES[precision].jitter):
                bound = max(bound, _NOISE_FACTOR * gap(next(_losses(engine, ends, rows))))
    return gap(stated) / bound
