"""Attestations: signed statements of how an attempt at a task ended, and which of them count."""

from collections.abc import Iterator
from dataclasses import dataclass
from enum import IntEnum
from typing import Annotated

from msgspec import Meta

from protocol.codec import Address, Count, Hash, Record, TaggedRecord
from protocol.errors import PeerError
from protocol.ledger import Lapse
from protocol.versions import AnyTask
from protocol.votes import Verdict

PAGE_ATTESTATIONS = 256
MAX_SEALED_BYTES = 512
WORK_UNIT = 10**6  # An attestation counts tokens × parameters in millions.


class Conduct(IntEnum):
    """How an attempt ended."""

    DELIVERED = 1
    DECLINED = 2
    IGNORED = 3
    WITHDREW = 4
    UNHELPFUL = 5
    VANISHED = 6
    REJECTED = 7

    @property
    def is_proven(self) -> bool:
        """Whether the ending is the trainer's own doing.

        A requester can bring about the others, by what it assigns and what rows it sends.
        """
        return self in (Conduct.DELIVERED, Conduct.VANISHED, Conduct.REJECTED)


_CONDUCT_BY_LAPSE = {
    Lapse.DECLINED: Conduct.DECLINED,
    Lapse.NOT_ACCEPTED: Conduct.IGNORED,
    Lapse.WITHDREW: Conduct.WITHDREW,
    Lapse.TIMED_OUT: Conduct.VANISHED,
    Lapse.STALLED: Conduct.VANISHED,
}
# The other outcomes say nothing of the trainer.
_CONDUCT_BY_OUTCOME = {
    Verdict.ACCEPTED: Conduct.DELIVERED,
    Verdict.UNHELPFUL: Conduct.UNHELPFUL,
    Verdict.UNDRAWN: Conduct.VANISHED,
    Verdict.WITHHELD: Conduct.REJECTED,
    Verdict.MALFORMED: Conduct.REJECTED,
    Verdict.FORGED: Conduct.REJECTED,
}


class Attestation(TaggedRecord, frozen=True):
    """One party's gossiped statement of how an attempt at a task ended.

    A requester makes one about its trainer, and a trainer about the requester that paid it.
    """

    TAG = "Attestation"

    task: Hash
    attempt: Count
    subject: Address
    conduct: Conduct
    work: Count = 0  # What a trainer delivered. The chain has the time that it took.


class AttestationQuery(Record, frozen=True):
    """A request for a peer's attestations, which it numbers in the order that it received them."""

    after: Count


class AttestationPage(Record, frozen=True):
    """The reply to an `AttestationQuery`: the next signed attestations."""

    sealed: Annotated[
        tuple[Annotated[bytes, Meta(max_length=MAX_SEALED_BYTES)], ...],
        Meta(max_length=PAGE_ATTESTATIONS),
    ]
    last: Count  # The number to ask from next.
    block: Count  # A reader whose chain is behind this cannot judge them all yet.


@dataclass(frozen=True, slots=True)
class Evidence:
    """An attestation that the chain bears out, with what the chain adds to it."""

    author: str
    subject: str
    task: bytes
    attempt: int
    conduct: Conduct
    time: int
    of_trainer: bool = True
    price_wei: int = 0
    work_per_s: float = 0.0  # 0 if unmeasured.


class ChainBehindError(PeerError):
    """An attestation about an attempt that has not ended on this node's view of the chain.

    That may only mean that this node is behind.
    """


def attestations_due(task: AnyTask, author: str, work: int) -> Iterator[Attestation]:
    """Yield the attestations that `author` can make about the task so far.

    Making one again gives the same bytes.
    """
    for attempt in range(len(task.attempts) + 1):
        if (ending := _ending(task, attempt)) is None:
            continue
        trainer, conduct, _ = ending
        delivered = conduct == Conduct.DELIVERED
        if author == task.terms.requester:
            units = min(work // WORK_UNIT, 2**53 - 1) if delivered else 0
            yield Attestation(task.id, attempt, trainer, conduct, units)
        elif author == trainer and delivered:
            yield Attestation(task.id, attempt, task.terms.requester, conduct)


def evidence_of(attestation: Attestation, author: str, task: AnyTask | None) -> Evidence:
    """Check an attestation against the chain, and add the price and speed that the chain gives.

    Raises `PeerError` unless the author took part, and says what the chain says.
    """
    ending = _ending(task, attestation.attempt) if task else None
    if task is None or ending is None:
        error = PeerError if task and task.outcome else ChainBehindError
        raise error("the attestation names no attempt that has ended")
    (trainer, conduct, time), requester = ending, task.terms.requester
    if (author, attestation.subject) not in ((requester, trainer), (trainer, requester)):
        raise PeerError("the attestation is not between the attempt's parties")
    of_trainer, delivered = author == requester, conduct == Conduct.DELIVERED
    if attestation.conduct != conduct:
        raise PeerError("the attestation contradicts the chain")
    if not (of_trainer or delivered) or (attestation.work and not (of_trainer and delivered)):
        raise PeerError("the attestation says more than its author can")
    return Evidence(
        author=author,
        subject=attestation.subject,
        task=task.id,
        attempt=attestation.attempt,
        conduct=conduct,
        time=time,
        of_trainer=of_trainer,
        price_wei=task.price_wei if delivered else 0,
        work_per_s=attestation.work * WORK_UNIT / max(task.trained_s, 1),
    )


def _ending(task: AnyTask, attempt: int) -> tuple[str, Conduct, int] | None:
    """Return the attempt's trainer, conduct and end time, or None if there is nothing to attest."""
    if attempt < len(task.attempts):
        lapsed = task.attempts[attempt]
        return lapsed.trainer, _CONDUCT_BY_LAPSE[lapsed.lapse], lapsed.time
    if attempt == len(task.attempts) and task.trainer and task.outcome in _CONDUCT_BY_OUTCOME:
        return task.trainer, _CONDUCT_BY_OUTCOME[task.outcome], task.closed_at
    return None
