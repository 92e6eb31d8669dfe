"""Which steps and blocks a group of verifiers audits, and what that is likely to catch."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from protocol.adapter import Vector
from protocol.grid import Grid
from protocol.hashing import HashStream
from protocol.task import AuditMode, Spec

SAMPLED_BLOCKS = 64
MIN_AUDIT_STEPS = 3  # Of a task.


@dataclass(frozen=True)
class Sample:
    """The steps that one group recomputes, and the blocks of weights whose fold it repeats."""

    steps: list[int]
    blocks: list[int]


def default_audit_steps(steps: int) -> int:
    return min(steps, max(MIN_AUDIT_STEPS, min(60, -(-steps * 3 // 100))))


def draw_sample(
    spec: Spec, steps_done: int, group: int, seed: bytes, start: Vector, end: Vector
) -> Sample:
    """Derive a group's sample from its seed, which nobody knew when the trainer committed."""
    grid, steps = Grid(spec), sampled_steps(spec, steps_done, group, seed)
    match spec.audit.mode:
        case AuditMode.NONE:
            return Sample(steps, [])
        case AuditMode.FULL:
            return Sample(steps, _shard(grid.blocks, group, spec.audit.groups))
        case AuditMode.SAMPLE:
            return Sample(steps, draw_blocks(block_changes(grid, start, end), seed))


def sampled_steps(spec: Spec, steps_done: int, group: int, seed: bytes) -> list[int]:
    match spec.audit.mode:
        case AuditMode.NONE:
            return []
        case AuditMode.FULL:
            return _shard(steps_done, group, spec.audit.groups)
        case AuditMode.SAMPLE:
            return draw_steps(steps_done, spec.audit.steps, seed)


def draw_steps(steps_done: int, count: int, seed: bytes) -> list[int]:
    """Draw the steps to recompute. The first is always one, since Adam amplifies it most."""
    if steps_done == 0:
        return []
    return [0, *sorted(HashStream("steps", seed).choose(range(1, steps_done), count - 1))]


def block_changes(grid: Grid, start: Vector, end: Vector) -> list[int]:
    """Return each block's squared change, in integers, since float sums differ between machines."""
    change = np.abs(end.astype(np.float64) - start)
    largest = change.max()
    if largest == 0:
        return [0] * grid.blocks
    units = (change / largest * 2**15).astype(np.int64)
    sums: list[int] = np.add.reduceat(units**2, np.arange(0, grid.size, grid.block_size)).tolist()
    return sums


def draw_blocks(changes: list[int], seed: bytes) -> list[int]:
    """Draw the blocks to fold.

    Half are drawn by their share of the change, so a small, strong edit is hit. The rest are drawn
    uniformly.
    """
    stream = HashStream("blocks", seed)
    shares = np.array(changes, np.int64)
    chosen: set[int] = set()
    while len(chosen) < SAMPLED_BLOCKS // 2 and shares.any():
        totals = shares.cumsum()
        block = int(np.searchsorted(totals, stream.below(int(totals[-1])), side="right"))
        chosen.add(block)
        shares[block] = 0
    others = [block for block in range(len(changes)) if block not in chosen]
    return sorted(chosen.union(stream.choose(others, SAMPLED_BLOCKS - len(chosen))))


def _shard(total: int, group: int, groups: int) -> list[int]:
    return list(range(total * group // groups, total * (group + 1) // groups))


def catch_chance(tasks: Sequence[tuple[int, int]], forged: int) -> float:
    """Return the least chance that the audit checks one of `forged` steps, however they are spread.

    `tasks` gives each task's steps, and how many of them are checked. Each further step forged in a
    task is likelier to be seen than the last, so the safest steps of all are also a way to spread
    them.
    """
    if not any(checked for _, checked in tasks) or forged == 0:
        return 0.0
    unseen = []
    for steps, checked in tasks:
        left = np.arange(steps - 1, 0, -1)  # The first step is always checked.
        unseen.append(np.maximum(1 - max(checked - 1, 0) / left, 0))
    safest = np.sort(np.concatenate(unseen))[::-1][:forged]
    return 1 - float(safest.prod()) if len(safest) == forged else 1.0
