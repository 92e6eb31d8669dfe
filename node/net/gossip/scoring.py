"""Limits on each gossip peer: its score, its running handlers, and its rate as an author."""

from dataclasses import dataclass, field

import trio

from node.net.rate_limits import BoundedMap, Rate, RateLimiter

PENALTY_HALF_LIFE_S = 120
GRAYLIST_ABOVE = 8
READMIT_BELOW = 1
MAX_HANDLERS_PER_PEER = 8
MAX_SHARED_HANDLERS = 64
AUTHOR_MESSAGES = Rate(per_s=5, burst=256)
AUTHOR_OLD_MESSAGES = Rate(per_s=1, burst=32)
OLD_SEQNO_GAP = 256


class PeerScores:
    """Each peer's decaying penalty, and whether it is graylisted.

    A rejected message costs its forwarder a point. Valid messages earn nothing back.
    """

    def __init__(self) -> None:
        self._records: BoundedMap[bytes, tuple[float, float, bool]] = BoundedMap()

    def penalise(self, peer: bytes) -> None:
        penalty = self.penalty(peer) + 1
        is_graylisted = penalty > GRAYLIST_ABOVE or self.is_graylisted(peer)
        self._records.put(peer, (penalty, trio.current_time(), is_graylisted))

    def penalty(self, peer: bytes) -> float:
        now = trio.current_time()
        penalty, then, _ = self._records.get(peer, (0, now, False))
        return float(penalty * 0.5 ** ((now - then) / PENALTY_HALF_LIFE_S))

    def is_graylisted(self, peer: bytes) -> bool:
        *_, was_graylisted = self._records.get(peer, (0, 0, False))
        return was_graylisted and self.penalty(peer) >= READMIT_BELOW


@dataclass
class _PeerSlots:
    count: int = 0
    released: trio.Event = field(default_factory=trio.Event)


class HandlerSlots:
    """A limit on the handlers that run at once for each forwarder.

    Every forwarder has one slot of its own, so no number of others can keep it waiting.
    """

    def __init__(self) -> None:
        self._held: dict[bytes, _PeerSlots] = {}
        self._shared = 0

    async def acquire(self, peer: bytes) -> None:
        while held := self._held.get(peer):
            if held.count < MAX_HANDLERS_PER_PEER and self._shared < MAX_SHARED_HANDLERS:
                held.count += 1
                self._shared += 1
                return
            await held.released.wait()
        self._held[peer] = _PeerSlots(1)

    def release(self, peer: bytes) -> None:
        held = self._held[peer]
        held.count -= 1
        held.released.set()
        held.released = trio.Event()
        if held.count:
            self._shared -= 1
        else:
            del self._held[peer]


class AuthorRateLimiter:
    """A limit on one author's messages by all routes, and so on what it can have forwarded.

    Anyone can replay an author's old messages, so those are counted apart from its recent ones.
    """

    def __init__(self) -> None:
        self._recent: RateLimiter[bytes] = RateLimiter(AUTHOR_MESSAGES)
        self._old: RateLimiter[bytes] = RateLimiter(AUTHOR_OLD_MESSAGES)
        self._latest: BoundedMap[bytes, int] = BoundedMap()

    def has_room(self, author: bytes, seqno: int) -> bool:
        return self._limiter(author, seqno).available(author) >= 1

    def count(self, author: bytes, seqno: int) -> None:
        """Charge an author. Check the signature first, or anyone could use up its rate."""
        self._limiter(author, seqno).charge(author, 1)
        self._latest.put(author, max(seqno, self._latest.get(author, 0)))

    def _limiter(self, author: bytes, seqno: int) -> RateLimiter[bytes]:
        is_old = self._latest.get(author, 0) - seqno > OLD_SEQNO_GAP
        return self._old if is_old else self._recent
