"""Exponential backoff, for every loop that tries something again."""

import trio


class Backoff:
    """Delays that start at `first_s`, and grow by `factor` up to `max_s`."""

    def __init__(self, first_s: float, max_s: float, factor: float = 2) -> None:
        self._first_s = first_s
        self._max_s = max_s
        self._factor = factor
        self.delay_s = first_s

    def next_delay_s(self) -> float:
        """Return the delay that is due, and lengthen the one after it."""
        due_s, self.delay_s = self.delay_s, min(self._factor * self.delay_s, self._max_s)
        return due_s

    async def sleep(self) -> None:
        await trio.sleep(self.next_delay_s())

    def reset(self) -> None:
        self.delay_s = self._first_s
