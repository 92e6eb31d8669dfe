"""Splits a process's processor time among named parts."""

import time
from collections import Counter
from contextlib import ExitStack, contextmanager
from unittest.mock import patch


class Stopwatch:
    """Each second of the process's threads goes to the innermost part that is running."""

    def __init__(self):
        self.seconds, self.calls = Counter(), Counter()
        self._running, self._since = [None], 0.0

    @contextmanager
    def part(self, name):
        self._book()
        self._running.append(name)
        self.calls[name] += 1
        try:
            yield
        finally:
            self._book()
            self._running.pop()

    @contextmanager
    def timing(self, name, *inner):
        """`inner` holds an owner, the name of its function, and the part that this is."""
        with ExitStack() as stack:
            for owner, function, part in inner:
                stack.enter_context(
                    patch.object(owner, function, self.part(part)(getattr(owner, function)))
                )
            stack.enter_context(self.part(name))
            yield

    def _book(self):
        now = time.process_time()
        self.seconds[self._running[-1]] += now - self._since
        self._since = now
