"""Which steps and blocks of each window are checked, and which share of the sample each goes to."""

from collections.abc import Sequence
from dataclasses import dataclass, field

import numpy as np

from protocol.adapter import Vector
from protocol.grid import Grid
from protocol.hashing import HashStream, digest
from protocol.rows import held_out_count
from protocol.sampling import MIN_AUDIT_STEPS, SAMPLED_BLOCKS, draw_blocks
from protocol.task import AuditMode, Spec
from protocol.v2.log import steps_in, window_count


@dataclass(frozen=True)
class BlockSet:
    """One of the parts into which a window's sampled blocks are cut."""

    window: int
    part: int


@dataclass
class ShareWork:
    """What one seat checks. A file or a claim names an item by its position here."""

    rows: range  # Among the held-out rows.
    steps: list[int] = field(default_factory=list)
    block_sets: list[BlockSet] = field(default_factory=list)


def checked_steps(spec: Spec, window: int, steps_done: int) -> int:
    """Return how many of a window's steps are recomputed.

    No window is left out, since the trainer could then forge it at no risk.
    """
    steps, audit = steps_in(spec, window, steps_done), spec.audit
    if audit.mode != AuditMode.SAMPLE:
        return len(steps) if audit.mode == AuditMode.FULL else 0
    before, after = (-(-audit.steps * at // spec.steps) for at in (steps.start, steps.stop))
    return min(len(steps), max(after - before, 1 if window else MIN_AUDIT_STEPS))


def all_checked_steps(spec: Spec, steps_done: int) -> int:
    return sum(checked_steps(spec, at, steps_done) for at in range(window_count(spec)))


def block_set_count(spec: Spec) -> int:
    """Return the number of parts in each window. A juror checks one, so none is large."""
    blocks = Grid(spec).blocks
    match spec.audit.mode:
        case AuditMode.NONE:
            return 0
        case AuditMode.FULL:
            return -(-blocks // SAMPLED_BLOCKS)
        case AuditMode.SAMPLE:
            return min(spec.shares, blocks)


def window_seed(spec: Spec, window: int, randomness: bytes) -> bytes:
    return digest("window seed", spec.hash, window, randomness)


def deal(spec: Spec, steps_done: int, seeds: Sequence[bytes], *, diverged: bool) -> list[ShareWork]:
    """Deal out the samples of the windows that have these seeds.

    `spec` is the one that was posted. A later window only adds to each share, so the trainer can
    write a window's evidence before it has trained the next.
    """
    steps: list[int] = []
    block_sets: list[BlockSet] = []
    parts = block_set_count(spec)
    for window, seed in enumerate(seeds):
        steps += _draw_steps(spec, window, steps_done, seed)
        # In a random order, or a forger could put all that it forges into one share.
        order = HashStream("block sets", seed).choose(range(parts), parts)
        block_sets += [BlockSet(window, part) for part in order]
    if diverged and spec.audit.mode != AuditMode.NONE:
        steps.append(steps_done)

    rows = range(held_out_count(spec.data.rows))
    shares = [ShareWork(rows[at :: spec.shares]) for at in range(spec.shares)]
    for turn in range(len(steps) * spec.copies):
        shares[turn % spec.shares].steps.append(steps[turn // spec.copies])
    for turn in range(len(block_sets) * spec.copies):
        shares[turn % spec.shares].block_sets.append(block_sets[turn // spec.copies])
    return shares


def _draw_steps(spec: Spec, window: int, steps_done: int, seed: bytes) -> list[int]:
    steps, count = steps_in(spec, window, steps_done), checked_steps(spec, window, steps_done)
    stream = HashStream("steps", seed)
    if window or not count:
        return stream.choose(steps, count)
    return [0, *stream.choose(steps[1:], count - 1)]  # Adam amplifies the first step most.


def draw_block_sets(spec: Spec, changes: Vector, seed: bytes) -> list[list[int]]:
    """Draw a window's blocks, by part. Half go by their change, so a small, strong edit is hit."""
    parts, blocks = block_set_count(spec), range(len(changes))
    if spec.audit.mode != AuditMode.SAMPLE:
        return [list(blocks[SAMPLED_BLOCKS * at :][:SAMPLED_BLOCKS]) for at in range(parts)]
    units = (changes.astype(np.float64) / (float(changes.max()) or 1) * 2**15).astype(np.int64)
    chosen = draw_blocks((units**2).tolist(), seed)
    return [chosen[at::parts] for at in range(parts)]
