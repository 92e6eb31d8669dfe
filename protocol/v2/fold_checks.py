"""The checks that tie an adapter and its moments to the logged gradients. None needs the model."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass

import numpy as np

from protocol.adapter import Vector
from protocol.fold import Fold, Moments, are_reachable, max_weight_change
from protocol.grid import Grid, split_hashes
from protocol.opening import BlockOpening, ForgeryError, committed_blocks, fold_blocks
from protocol.task import Spec
from protocol.v2.evidence import BlockBounds, committed_bounds
from protocol.v2.log import LogSummary, furthest_moves, pack_state, state_leaves

_ROUNDING = 1 + 2.0**-20  # Each change is one float32 subtraction.


@dataclass(frozen=True)
class TaskEnds:
    """The optimiser's state at both ends of a task: the weights, then any moments."""

    start: Sequence[Vector]
    end: Sequence[Vector]


def check_changes(spec: Spec, summary: LogSummary, start: Vector, end: Vector) -> None:
    """Hold every weight to Adam's bound in every window. Raises `ForgeryError`.

    The windows' changes must add up to the adapter's. So an edit cannot be kept out of them, and
    they are what the blocks are drawn by.
    """
    grid, done, largest = Grid(spec), 0, float(np.abs(start).max())
    claimed = np.zeros(grid.blocks)
    for at, window in enumerate(summary.windows):
        steps = len(window.step_roots) // 32
        limit = max_weight_change(
            spec.recipe, spec.first_step + done, steps, largest, spec.moment_steps + done
        )
        if float(window.block_changes.max()) > limit * _ROUNDING:
            raise ForgeryError(f"the recipe cannot move a weight as far as window {at + 1} does")
        claimed += window.block_changes
        done, largest = done + steps, largest + limit
    if not (furthest_moves(grid, start, end) <= claimed * _ROUNDING).all():
        raise ForgeryError("the adapter is further from its start than the log's windows take it")


def check_block_set(
    spec: Spec,
    summary: LogSummary,
    ends: TaskEnds,
    window: int,
    blocks: Sequence[int],
    bounds: BlockBounds,
    openings: Iterable[BlockOpening],
) -> None:
    """Fold some blocks through a window, matching every leaf and the state at its end.

    Raises `ForgeryError`, or `PeerError` if the evidence is not what was committed.
    """
    grid, done = Grid(spec), window * spec.window_steps
    coordinates = grid.coordinates(blocks)
    start, end_leaves = committed_bounds(spec, summary, window, blocks, bounds)
    weights, *rest = start or [each[coordinates] for each in ends.start]
    moments = Moments(rest[0], rest[1], spec.moment_steps + done) if rest else None
    if not np.isfinite(weights).all() or (moments and not are_reachable(spec.recipe, moments)):
        raise ForgeryError(f"window {window + 1} starts from a state that Adam cannot reach")

    fold = Fold(spec.recipe, spec.first_step + done, weights, moments)
    roots = split_hashes(summary.windows[window].step_roots)
    fold_blocks(spec, fold, committed_blocks(grid, blocks, roots, openings, done))

    if end_leaves is None:
        delivered = [each[coordinates] for each in ends.end]
        if fold.weights.tobytes() != delivered[0].tobytes():
            raise ForgeryError("the adapter does not follow from the logged gradients")
        if pack_state(fold.state()[: len(delivered)]) != pack_state(delivered):
            raise ForgeryError("the optimiser's moments do not follow from the logged gradients")
    elif state_leaves(grid, fold.state()) != end_leaves:
        raise ForgeryError(f"the state after window {window + 1} does not follow from its log")
    claimed = summary.windows[window].block_changes[list(blocks)]
    if not np.array_equal(furthest_moves(grid, weights, fold.weights), claimed):
        raise ForgeryError(f"window {window + 1} misstates how far its weights moved")
