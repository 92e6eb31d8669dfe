"""Data parallelism on a CPU: each thread takes rows and cores of its own.

The cores then need not wait for each other after every operation.
"""

from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor, wait
from typing import TypeVar

import torch

from node.worker.compute.row_splitting import split_evenly, tokens_in
from protocol.rows import Row

S = TypeVar("S")
T = TypeVar("T")

MAX_THREADS = 8  # Each has a gradient of its own.
_MIN_TOKENS = 128  # With fewer, a thread mostly waits for the weights to arrive from memory.
_MAX_IMBALANCE = 1.2
_pool = ThreadPoolExecutor(MAX_THREADS, "rows")


def split_among_threads(rows: Sequence[Row], max_threads: int) -> list[list[int]]:
    """Split the rows' positions among as many threads as can be kept busy.

    The split depends on the rows and the number of cores alone, so that a step is repeatable.
    """
    cores, tokens = torch.get_num_threads(), sum(row.length for row in rows)
    for count in range(min(max_threads, cores, MAX_THREADS, tokens // _MIN_TOKENS), 1, -1):
        parts = split_evenly(rows, count)
        longest = max(tokens_in(rows, part) for part in parts)
        if longest / (cores // count) <= _MAX_IMBALANCE * tokens / cores:
            return parts
    return [list(range(len(rows)))]


def run_in_threads(work: Callable[[S], T], parts: Sequence[S]) -> list[T]:
    """Run `work` on each part in a thread of its own, with an equal share of the cores."""
    if len(parts) == 1:
        return [work(parts[0])]
    cores_each = torch.get_num_threads() // len(parts)

    def run(part: S) -> T:
        if torch.get_num_threads() != cores_each:  # Each thread has a count of its own.
            torch.set_num_threads(cores_each)
        return work(part)

    running = [_pool.submit(run, part) for part in parts]
    wait(running)  # If one fails, the others' memory must be free before the next try.
    try:
        return [each.result() for each in running]
    finally:
        del running  # A failure's traceback would hold this frame, and this frame the failure.
