"""Fitting a batch into the memory that there is: smaller passes, and then recomputed layers."""

import heapq
from collections.abc import Callable, Sequence
from typing import Any, TypeVar

import psutil
import torch

from node.common.memory import find_memory
from node.worker.memory_estimate import Pace, paces
from protocol.errors import LocalError
from protocol.rows import Row

T = TypeVar("T")


class Pacing:
    def __init__(self, model: Any, device: torch.device) -> None:
        self.sharers = 1  # Processes that all reach for the same free memory at once.
        self._model = model
        self._device = device
        self._ceiling_bytes = float("inf")  # The least that has proved too much.
        self._resting_bytes = _own_bytes()

    def run(
        self,
        most_tokens: int,
        rows: Sequence[Row],
        pass_bytes: Callable[[Pace, int], int],
        work: Callable[[Pace], T],
    ) -> T:
        """At the quickest pace that seems to fit, and at a leaner one if it did not."""
        longest = max(row.length for row in rows)
        room_bytes = min(self.room_bytes(), self._ceiling_bytes)
        *quicker, leanest = paces(most_tokens, longest)
        for pace in [*(x for x in quicker if pass_bytes(x, longest) < room_bytes), leanest]:
            try:
                return work(pace)
            except (RuntimeError, MemoryError) as error:
                if not _is_lack_of_memory(error):
                    raise
                if pace != leanest:
                    self._ceiling_bytes = pass_bytes(pace, longest)
            torch.cuda.empty_cache()  # Here, where the failed pass's tensors have been let go.
        raise LocalError(f"A row of {longest:,} tokens does not fit in this device's memory.")

    def room_bytes(self) -> int:
        """What earlier passes took is still this process's, and is used again."""
        if self._device.type == "cuda":
            held = torch.cuda.memory_reserved(self._device)
            unused = held - torch.cuda.memory_allocated(self._device)
            return torch.cuda.mem_get_info(self._device)[0] + unused
        weights = sum(value.nbytes for value in self._model.parameters())
        free_bytes = find_memory().free_bytes // self.sharers
        return free_bytes + max(0, _own_bytes() - self._resting_bytes - weights)


def even_shares(rows: Sequence[Row], count: int) -> list[list[int]]:
    """The rows' positions, in `count` shares with about as many tokens each."""
    shares: list[list[int]] = [[] for _ in range(count)]
    loads = [(0, number) for number in range(count)]
    for at in sorted(range(len(rows)), key=lambda at: -rows[at].length):
        tokens, lightest = loads[0]
        shares[lightest].append(at)
        heapq.heapreplace(loads, (tokens + rows[at].length, lightest))
    return shares


def tokens_in(rows: Sequence[Row], positions: Sequence[int]) -> int:
    return sum(rows[at].length for at in positions)


def _is_lack_of_memory(error: Exception) -> bool:
    is_named = isinstance(error, torch.OutOfMemoryError | MemoryError)
    return is_named or "DefaultCPUAllocator" in str(error)


def _own_bytes() -> int:
    return psutil.Process().memory_info().rss
