"""Hashes and stores one step while the next is computed."""

from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor
from typing import Self


class LogWriter:
    """A background thread for writes to the log.

    At most one write is pending, and its error is raised by the next call.
    """

    def __init__(self) -> None:
        self._thread = ThreadPoolExecutor(1, "log-writer")
        self._pending: Future[None] | None = None

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_error: object) -> None:
        with self._thread:
            self._wait()

    def submit(self, write: Callable[[], None]) -> None:
        self._wait()
        self._pending = self._thread.submit(write)

    def _wait(self) -> None:
        pending, self._pending = self._pending, None
        if pending:
            pending.result()
