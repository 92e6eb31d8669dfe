"""A CPU's cores each take rows of their own, rather than meet after every operation."""

from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor, wait
from typing import TypeVar

import torch

from node.worker.compute.micro_batching import even_shares, tokens_in
from protocol.rows import Row

S = TypeVar("S")
T = TypeVar("T")

MAX_LANES = 8  # Each has a gradient of its own.
_LEAST_TOKENS = 128  # With fewer, a lane mostly waits for the weights to arrive from memory.
_MOST_IMBALANCE = 1.2
_threads = ThreadPoolExecutor(MAX_LANES, "lane")


def share_among_lanes(rows: Sequence[Row], most_lanes: int) -> list[list[int]]:
    """Each lane's rows, by position. They depend on the rows and the thread count alone."""
    threads, tokens = torch.get_num_threads(), sum(row.length for row in rows)
    for count in range(min(most_lanes, threads, MAX_LANES, tokens // _LEAST_TOKENS), 1, -1):
        shares = even_shares(rows, count)
        longest = max(tokens_in(rows, share) for share in shares)
        if longest / (threads // count) <= _MOST_IMBALANCE * tokens / threads:
            return shares
    return [list(range(len(rows)))]


def run_lanes(work: Callable[[S], T], shares: Sequence[S]) -> list[T]:
    if len(shares) == 1:
        return [work(shares[0])]
    threads_each = torch.get_num_threads() // len(shares)

    def run(share: S) -> T:
        if torch.get_num_threads() != threads_each:  # Each thread has a count of its own.
            torch.set_num_threads(threads_each)
        return work(share)

    running = [_threads.submit(run, share) for share in shares]
    wait(running)  # If one fails, the others' memory must be free before the next try.
    try:
        return [each.result() for each in running]
    finally:
        del running  # A failure's traceback would hold this frame, and this frame the failure.
