"""Token buckets, and the bounded table that holds anything kept about peers."""

from collections import OrderedDict
from collections.abc import Hashable
from dataclasses import dataclass
from typing import Generic, TypeVar

import trio

MAX_TRACKED = 4096

K = TypeVar("K", bound=Hashable)
V = TypeVar("V")


class Recent(Generic[K, V]):
    """A mapping that forgets whichever key was written longest ago."""

    def __init__(self, size: int = MAX_TRACKED) -> None:
        self._size = size
        self._values: OrderedDict[K, V] = OrderedDict()

    def __contains__(self, key: K) -> bool:
        return key in self._values

    def get(self, key: K, default: V) -> V:
        return self._values.get(key, default)

    def put(self, key: K, value: V) -> None:
        self._values[key] = value
        self._values.move_to_end(key)
        if len(self._values) > self._size:
            self._values.popitem(last=False)


@dataclass(frozen=True)
class Rate:
    per_s: float
    burst: float

    def with_margin(self) -> "Rate":
        """What a sender keeps to, since the network can bunch up what was sent evenly."""
        return Rate(self.per_s, self.burst * 3 / 4)


class Allowances(Generic[K]):
    """A bucket for each key. It outlasts the key's connections, so reconnecting gains nothing."""

    def __init__(self, rate: Rate) -> None:
        self.rate = rate
        self._buckets: Recent[K, tuple[float, float]] = Recent()

    def left(self, key: K) -> float:
        now = trio.current_time()
        tokens, then = self._buckets.get(key, (self.rate.burst, now))
        return min(tokens + (now - then) * self.rate.per_s, self.rate.burst)

    def charge(self, key: K, amount: float) -> None:
        """May leave the key in debt."""
        self._buckets.put(key, (self.left(key) - amount, trio.current_time()))

    def take(self, key: K) -> bool:
        is_allowed = self.left(key) >= 1
        # Writing either way keeps a busy key from being forgotten.
        self.charge(key, int(is_allowed))
        return is_allowed

    async def pace(self, key: K, amount: float = 1) -> None:
        """Wait until the key can afford `amount`. If cancelled, nothing is charged."""
        self.charge(key, amount)
        if (debt := -self.left(key)) > 0:
            try:
                await trio.sleep(debt / self.rate.per_s)
            except trio.Cancelled:
                self.charge(key, -amount)
                raise
