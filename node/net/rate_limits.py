"""Token buckets, and the bounded map that holds anything kept about peers."""

from collections import OrderedDict
from collections.abc import Hashable
from dataclasses import dataclass
from typing import Generic, TypeVar

import trio

MAX_TRACKED = 4096

K = TypeVar("K", bound=Hashable)
V = TypeVar("V")


class BoundedMap(Generic[K, V]):
    """A map of limited size, which evicts the key that was written longest ago."""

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
    """A token bucket's refill rate and capacity."""

    per_s: float
    burst: float

    def with_margin(self) -> "Rate":
        """Return the rate for a sender, since the network can bunch up what was sent evenly."""
        return Rate(self.per_s, self.burst * 3 / 4)


class RateLimiter(Generic[K]):
    """A token bucket for each key. It outlasts connections, so reconnecting gains nothing."""

    def __init__(self, rate: Rate) -> None:
        self.rate = rate
        self._buckets: BoundedMap[K, tuple[float, float]] = BoundedMap()

    def available(self, key: K) -> float:
        now = trio.current_time()
        tokens, then = self._buckets.get(key, (self.rate.burst, now))
        return min(tokens + (now - then) * self.rate.per_s, self.rate.burst)

    def charge(self, key: K, amount: float) -> None:
        """Take tokens without waiting, even if that leaves the key in debt."""
        self._buckets.put(key, (self.available(key) - amount, trio.current_time()))

    def try_acquire(self, key: K) -> bool:
        """Take one token if there is one, and return whether there was."""
        is_allowed = self.available(key) >= 1
        # Writing either way keeps a busy key from being forgotten.
        self.charge(key, int(is_allowed))
        return is_allowed

    async def acquire(self, key: K, amount: float = 1) -> None:
        """Take `amount` tokens, waiting for them if need be. If cancelled, none is taken."""
        self.charge(key, amount)
        if (debt := -self.available(key)) > 0:
            try:
                await trio.sleep(debt / self.rate.per_s)
            except trio.Cancelled:
                self.charge(key, -amount)
                raise
