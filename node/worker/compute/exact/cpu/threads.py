"""Shares the cores among the passes that are running, and each pass's cores among a kernel's work.

Passes on different rows never wait for each other. When one ends, the others get its cores.
"""

from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor, wait
from contextlib import contextmanager
from threading import Lock

# Waking a thread takes about as long as this many vector instructions.
_MIN_WORK = 400_000


class KernelThreads:
    """The threads that run kernels."""

    def __init__(self, count: int) -> None:
        self._count = count
        self._pool = ThreadPoolExecutor(count, "kernels")
        self._passes = 0
        self._lock = Lock()

    @contextmanager
    def running_pass(self) -> Iterator[None]:
        with self._lock:
            self._passes += 1
        try:
            yield
        finally:
            with self._lock:
                self._passes -= 1

    def count_for(self, units: int, work: int) -> int:
        """Choose the threads for about `work` instructions, in `units` that cannot be split."""
        return max(1, min(self._count // max(1, self._passes), units, work // _MIN_WORK))

    def run(self, kernel: Callable[..., None], count: int, *arguments: float) -> None:
        if count == 1:
            kernel(0, 1, *arguments)
            return
        others = []
        try:
            for thread in range(1, count):
                others.append(self._pool.submit(kernel, thread, count, *arguments))
            kernel(0, count, *arguments)
        finally:
            wait(others)  # They write to memory that the caller's arrays own.
        for each in others:
            each.result()
