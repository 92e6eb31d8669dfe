"""What each gossip peer is allowed: its score, its handlers, and its share as an author."""

from dataclasses import dataclass, field

import trio

from node.net.rate_limits import Allowances, Rate, Recent

PENALTY_HALF_LIFE_S = 120
SHUN_ABOVE = 8
PARDON_BELOW = 1
MAX_HANDLERS_PER_PEER = 8
MAX_SHARED_HANDLERS = 64
AUTHORED = Rate(per_s=5, burst=256)
AUTHORED_LONG_AGO = Rate(per_s=1, burst=32)
LONG_AGO_MESSAGES = 256


class Scores:
    """Each rejected message costs its forwarder a point. Good messages buy nothing back."""

    def __init__(self) -> None:
        self._records: Recent[bytes, tuple[float, float, bool]] = Recent()

    def blame(self, peer: bytes) -> None:
        penalty = self.penalty(peer) + 1
        is_shunned = penalty > SHUN_ABOVE or self.is_shunned(peer)
        self._records.put(peer, (penalty, trio.current_time(), is_shunned))

    def penalty(self, peer: bytes) -> float:
        now = trio.current_time()
        penalty, then, _ = self._records.get(peer, (0, now, False))
        return float(penalty * 0.5 ** ((now - then) / PENALTY_HALF_LIFE_S))

    def is_shunned(self, peer: bytes) -> bool:
        *_, was_shunned = self._records.get(peer, (0, 0, False))
        return was_shunned and self.penalty(peer) >= PARDON_BELOW


@dataclass
class _Held:
    count: int = 0
    released: trio.Event = field(default_factory=trio.Event)


class HandlerSlots:
    """Every forwarder has one slot of its own, so no number of others can keep it waiting."""

    def __init__(self) -> None:
        self._held: dict[bytes, _Held] = {}
        self._shared = 0

    async def acquire(self, peer: bytes) -> None:
        while held := self._held.get(peer):
            if held.count < MAX_HANDLERS_PER_PEER and self._shared < MAX_SHARED_HANDLERS:
                held.count += 1
                self._shared += 1
                return
            await held.released.wait()
        self._held[peer] = _Held(1)

    def release(self, peer: bytes) -> None:
        held = self._held[peer]
        held.count -= 1
        held.released.set()
        held.released = trio.Event()
        if held.count:
            self._shared -= 1
        else:
            del self._held[peer]


class Authors:
    """What is taken from one author by all routes, and so the most that it can have relayed.

    Anyone can replay an author's old messages, so those have an allowance apart from its news.
    """

    def __init__(self) -> None:
        self._news: Allowances[bytes] = Allowances(AUTHORED)
        self._old: Allowances[bytes] = Allowances(AUTHORED_LONG_AGO)
        self._latest: Recent[bytes, int] = Recent()

    def has_room(self, author: bytes, number: int) -> bool:
        return self._allowances(author, number).left(author) >= 1

    def count(self, author: bytes, number: int) -> None:
        """Only once the signature is checked, or anyone could use up an author's share."""
        self._allowances(author, number).charge(author, 1)
        self._latest.put(author, max(number, self._latest.get(author, 0)))

    def _allowances(self, author: bytes, number: int) -> Allowances[bytes]:
        is_old = self._latest.get(author, 0) - number > LONG_AGO_MESSAGES
        return self._old if is_old else self._news
