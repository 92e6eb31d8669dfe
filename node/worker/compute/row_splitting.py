"""Splits a batch's rows among passes, threads or processes."""

import heapq
from collections.abc import Sequence

from protocol.rows import Row


def split_evenly(rows: Sequence[Row], count: int) -> list[list[int]]:
    """Split the rows' positions into `count` parts with about as many tokens each."""
    parts: list[list[int]] = [[] for _ in range(count)]
    loads = [(0, number) for number in range(count)]
    for at in sorted(range(len(rows)), key=lambda at: -rows[at].length):
        tokens, lightest = loads[0]
        parts[lightest].append(at)
        heapq.heapreplace(loads, (tokens + rows[at].length, lightest))
    return parts


def tokens_in(rows: Sequence[Row], positions: Sequence[int]) -> int:
    return sum(rows[at].length for at in positions)


def split_into_passes(
    rows: Sequence[Row], positions: Sequence[int], tokens: int, fewest: int = 1
) -> list[list[int]]:
    """Split rows into as few passes as fit, of like size: a small one makes slow products."""
    count = min(len(positions), max(fewest, -(-tokens_in(rows, positions) // tokens)))
    while True:
        splits = split_evenly([rows[at] for at in positions], count)
        parts = [[positions[at] for at in split] for split in splits]
        if all(len(part) == 1 or tokens_in(rows, part) <= tokens for part in parts):
            return parts
        count = min(len(positions), count + 1 + count // 16)
