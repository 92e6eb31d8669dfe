"""What a group audits, and what that is likely to catch."""

import math
from dataclasses import dataclass

import numpy as np

from protocol.adapter import Vector
from protocol.grid import Grid
from protocol.hashing import HashStream
from protocol.task import AuditMode, Spec

SAMPLED_BLOCKS = 64


@dataclass(frozen=True)
class Sample:
    steps: list[int]
    blocks: list[int]


def default_audit_steps(steps: int) -> int:
    return min(steps, max(3, min(60, -(-steps * 3 // 100))))


def draw_sample(
    spec: Spec, steps_done: int, group: int, seed: bytes, start: Vector, end: Vector
) -> Sample:
    grid = Grid(spec)
    match spec.audit.mode:
        case AuditMode.NONE:
            return Sample([], [])
        case AuditMode.FULL:
            groups = spec.audit.groups
            return Sample(_shard(steps_done, group, groups), _shard(grid.blocks, group, groups))
        case AuditMode.SAMPLE:
            steps = draw_steps(steps_done, spec.audit.steps, seed)
            return Sample(steps, draw_blocks(block_changes(grid, start, end), seed))


def draw_steps(steps_done: int, count: int, seed: bytes) -> list[int]:
    """The first step is always checked: Adam amplifies it most."""
    if steps_done == 0:
        return []
    return [0, *sorted(HashStream("steps", seed).choose(range(1, steps_done), count - 1))]


def block_changes(grid: Grid, start: Vector, end: Vector) -> list[int]:
    """Each block's squared change, in integers, since float sums differ between machines."""
    change = np.abs(end.astype(np.float64) - start)
    largest = change.max()
    if largest == 0:
        return [0] * grid.blocks
    units = (change / largest * 2**15).astype(np.int64)
    sums: list[int] = np.add.reduceat(units**2, np.arange(0, grid.size, grid.block_size)).tolist()
    return sums


def draw_blocks(changes: list[int], seed: bytes) -> list[int]:
    """Half by their share of the change, so a small, strong edit is hit; the rest uniformly."""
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


def catch_chance(steps: int, checked: int, forged: int) -> float:
    """The chance of checking a forged step, against a cheat who spares the first."""
    if checked == 0 or forged == 0:
        return 0.0
    if forged >= steps or checked >= steps:
        return 1.0
    return 1 - math.prod(
        max(steps - 1 - forged - drawn, 0) / (steps - 1 - drawn) for drawn in range(checked - 1)
    )
