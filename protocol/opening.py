"""Openings, the parts of its log that a trainer must show verifiers, and the exact checks on them.

An opening is a header, a `BlockOpening` for every step, then a `StepOpening` for each sampled step.
Anything that does not match the commitment raises `PeerError`: that shows only that the sender
withheld the real thing. `ForgeryError` is raised for what was committed and is wrong.
"""

import math
from collections.abc import Iterable, Iterator, Sequence

import numpy as np

from protocol.adapter import Vector
from protocol.codec import Record
from protocol.errors import PeerError, PeertuneError
from protocol.fold import Fold, max_weight_change
from protocol.grid import MAX_BLOCKS, Grid, log_root, split_hashes
from protocol.log_encoding import chunks, entry_width, from_entry, rounded, rounding_share
from protocol.merkle import MerkleTree
from protocol.rows import ProvenRows
from protocol.sampling import SAMPLED_BLOCKS
from protocol.task import AuditMode, Precision, Spec

# Rounding to bfloat16 can lengthen a clipped gradient by one part in 256.
_CLIP_MARGIN = 1.01
_MIN_NORMAL = 2.0**-126
_MAX_FINITE = np.finfo(np.float32).max


class ForgeryError(PeertuneError):
    """The trainer committed to something that the agreed training cannot have produced."""


class OpeningHeader(Record, frozen=True):
    """The first record of an opening: each step's Merkle root, and the prompt groups' sizes."""

    step_roots: bytes
    groups: bytes
    diverged_rows: ProvenRows | None = None  # The rows of the step that is said to diverge.


class BlockOpening(Record, frozen=True):
    """The sampled blocks of one step's gradient, with a Merkle proof."""

    weight_hashes: bytes
    entry: bytes
    proof: bytes


class StepOpening(Record, frozen=True):
    """All that is needed to recompute one step: its weights, its logged gradient and its rows."""

    weights: bytes  # Rounded and packed as an entry is.
    entry: bytes
    rows: ProvenRows


def max_frame_bytes(spec: Spec) -> int:
    rows = spec.recipe.batch_size * (5 * spec.data.longest_row + 1024)
    header = 32 * spec.steps + 4 * spec.data.rows
    entries = 2 * entry_width(spec.recipe.precision) * spec.adapter_parameters
    return entries + 64 * MAX_BLOCKS + rows + header


def max_opening_bytes(spec: Spec) -> int:
    grid = Grid(spec)
    steps = -(-spec.audit.steps // spec.audit.groups)
    full = spec.audit.mode == AuditMode.FULL
    blocks = -(-grid.blocks // spec.audit.groups) if full else SAMPLED_BLOCKS
    block_frame = blocks * (grid.block_size * grid.width + 13 * 32) + 1024
    return (steps + 1) * max_frame_bytes(spec) + spec.steps * block_frame


def trainer_disk_bytes(spec: Spec) -> int:
    """Return the disk space for a task's log, and for the openings that are written from it."""
    return spec.steps * Grid(spec).step_bytes + spec.audit.groups * max_opening_bytes(spec)


def committed_step_roots(header: OpeningHeader, steps_done: int, root: bytes) -> list[bytes]:
    """Return each step's root, after checking them against the committed `root`."""
    step_roots = split_hashes(header.step_roots)
    if len(header.step_roots) != 32 * steps_done or log_root(step_roots) != root:
        raise PeerError("the opened log is not the committed one")
    return step_roots


def check_blocks(
    spec: Spec,
    blocks: Sequence[int],
    start: Vector,
    end: Vector,
    step_roots: Sequence[bytes],
    openings: Iterable[BlockOpening],
) -> None:
    """Fold the blocks from the start adapter to the delivered one, matching every leaf."""
    if not blocks:
        return
    grid = Grid(spec)
    coordinates = grid.coordinates(blocks)
    fold = Fold(spec.recipe, spec.first_step, start[coordinates])

    fold_blocks(spec, fold, committed_blocks(grid, blocks, step_roots, openings))
    if fold.weights.tobytes() != end[coordinates].tobytes():
        raise ForgeryError("the adapter does not follow from the logged gradients")


def committed_blocks(
    grid: Grid,
    blocks: Sequence[int],
    step_roots: Sequence[bytes],
    openings: Iterable[BlockOpening],
    first_step: int = 0,
) -> Iterator[tuple[int, BlockOpening]]:
    """Yield each step's number, from 1, and its blocks, once they match the step's root."""
    remaining, entry_bytes = iter(openings), sum(len(grid.byte_span(x)) for x in blocks)
    for step, root in enumerate(step_roots, start=first_step + 1):
        opening = next(remaining, None)
        if opening is None:
            raise PeerError(f"no blocks were opened at step {step}")
        if (len(opening.weight_hashes), len(opening.entry)) != (32 * len(blocks), entry_bytes):
            raise PeerError(f"the blocks opened at step {step} have the wrong size")
        leaves = grid.leaves(split_hashes(opening.weight_hashes), opening.entry)
        tree = MerkleTree(grid.blocks, dict(zip(blocks, leaves, strict=True)), opening.proof)
        if tree.root != root:
            raise PeerError(f"the blocks opened at step {step} are not the committed ones")
        yield step, opening


def fold_blocks(spec: Spec, fold: Fold, committed: Iterable[tuple[int, BlockOpening]]) -> None:
    """Apply each step's gradient, after checking that the step began at the fold's weights."""
    grid = Grid(spec)
    for step, opening in committed:
        if b"".join(grid.weight_hashes(fold.weights)) != opening.weight_hashes:
            raise ForgeryError(
                f"the weights at step {step} do not follow from the logged gradients"
            )
        gradient = from_entry(opening.entry, spec.recipe.precision)
        if not _exact_norm(gradient) <= _max_norm(spec):
            raise ForgeryError(f"the gradient at step {step} is not clipped")
        fold.apply(gradient)


def _max_norm(spec: Spec) -> float:
    """Return the most that an honest step's logged gradient can measure."""
    limit = spec.recipe.clip_norm * _CLIP_MARGIN
    if spec.recipe.precision == Precision.EXACT:
        # A tiny clip norm leaves denormal numbers, which rounding can lengthen by any share.
        limit += math.sqrt(spec.adapter_parameters) * _MIN_NORMAL
    return limit


def _exact_norm(gradient: Vector) -> float:
    """Return the L2 norm, summed in index order.

    With BLAS's order, a norm at the very limit would split the votes.
    """
    if not np.isfinite(gradient).all():
        return math.inf
    return math.sqrt(np.square(gradient, dtype=np.float64).cumsum()[-1])


def opened_step(
    spec: Spec, step: int, root: bytes, opening: StepOpening, start: Vector
) -> tuple[Vector, Vector]:
    """Check and return the weights and gradient that the trainer committed to at `step`."""
    grid, precision = Grid(spec), spec.recipe.precision
    if not len(opening.weights) == len(opening.entry) == grid.width * grid.size:
        raise PeerError(f"step {step + 1} was opened with the wrong size")
    leaves = grid.leaves(grid.hash_blocks(opening.weights), opening.entry)
    if MerkleTree.whole(leaves).root != root:
        raise PeerError(f"what was opened at step {step + 1} is not what was committed")

    weights, gradient = (from_entry(x, precision) for x in (opening.weights, opening.entry))
    require_reachable(spec, step, weights, gradient, start)
    return weights, gradient


def require_reachable(
    spec: Spec, step: int, weights: Vector, gradient: Vector, start: Vector
) -> None:
    """Raise `ForgeryError` unless training could have come to these weights by `step`."""
    precision = spec.recipe.precision
    if step == 0 and weights.tobytes() != rounded(start, precision).tobytes():
        raise ForgeryError("training did not begin at the start adapter")
    # Weights forged to be huge would make the step too unstable to judge.
    largest = float(np.abs(start).max())
    limit = max_weight_change(spec.recipe, spec.first_step, step, largest, spec.moment_steps)
    limit += max(largest + limit, _MIN_NORMAL) * rounding_share(precision)
    reached = weights
    if precision == Precision.EXACT:
        # The largest weights round to infinity, and an exact step need not diverge on them.
        reached = weights.clip(-_MAX_FINITE, _MAX_FINITE)
    if not (np.isfinite(gradient).all() and _furthest(reached, start) <= limit):
        raise ForgeryError(f"step {step + 1} holds values that the optimiser cannot reach")


def _furthest(weights: Vector, start: Vector) -> float:
    gaps = [np.abs(weights[at].astype("f8") - start[at]).max() for at in chunks(len(start))]
    return float(np.max(gaps))
