"""Hashes and stores one step while the next is computed."""

from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor
from typing import Self


class LogWriter:
    """At most one job is pending, and its error is raised by the next call."""

    def __init__(self) -> None:
        self._thread = ThreadPoolExecutor(1, "scribe")
        self._pending: Future[None] | None = None

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_error: object) -> None:
        with self._thread:
            self._catch_up()

    def take(self, job: Callable[[], None]) -> None:
        self._catch_up()
        self._pending = self._thread.submit(job)

    def _catch_up(self) -> None:
        pending, self._pending = self._pending, None
        if pending:
            pending.result()
