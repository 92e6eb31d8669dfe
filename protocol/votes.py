"""Ballots and verdicts. The numbers are the contracts' own."""

from collections import Counter
from collections.abc import Iterable
from enum import IntEnum
from typing import Annotated

import msgspec
from eth_abi.abi import encode as abi_encode
from eth_utils.crypto import keccak
from msgspec import Meta

from protocol.codec import Record
from protocol.money import PPM

BOUND = 1000  # Distances are in thousandths of the bound that they are judged against.
MAX_DISTANCE = 2**24 - 1
UNMEASURED_GAIN = PPM + 1
_MAX_LOSS = 2**32 - 1
_LOSS_FLOOR = 10_000  # Below this loss, rounding alone would part honest votes' gains.


class Verdict(IntEnum):
    """The result of one vote, of a group's check, or of a whole task."""

    ACCEPTED = 1
    UNDECIDED = 2  # As a vote: this verifier could not check. As a verdict: no quorum.
    UNDRAWN = 3
    WITHHELD = 4
    MALFORMED = 5
    FORGED = 6
    UNHELPFUL = 7
    CANCELLED = 8
    EXPIRED = 9

    @property
    def summary(self) -> str:
        """One word for the requester."""
        if self in (Verdict.ACCEPTED, Verdict.UNDECIDED, Verdict.CANCELLED, Verdict.EXPIRED):
            return self.name.lower()
        return "rejected"

    @property
    def meaning(self) -> str:
        return _MEANINGS[self]


_MEANINGS = {
    Verdict.ACCEPTED: "the work passed its checks",
    Verdict.UNDECIDED: "too few verifiers agreed on a verdict",
    Verdict.UNDRAWN: "the trainer did not have its verifiers picked in time",
    Verdict.WITHHELD: "the trainer did not hand over what it had committed to",
    Verdict.MALFORMED: "the adapter is malformed",
    Verdict.FORGED: "the adapter was not trained as agreed",
    Verdict.UNHELPFUL: "the adapter did not reach the minimum held-out gain",
    Verdict.CANCELLED: "the requester withdrew the task",
    Verdict.EXPIRED: "no trainer took the task in time",
}


class Reason(IntEnum):
    """Which check decided a vote. The contracts carry it and do not read it."""

    PASSED = 0
    FORM = 1
    BLOCK = 2
    STEP = 3
    DIVERGENCE = 4
    NOT_OPENED = 5
    UNFAIR_TERMS = 6
    OWN_FAILURE = 7


class Judgement(IntEnum):
    """The contracts' ruling on one verifier's vote, which decides its fee or its penalty."""

    UNPAID = 0
    PAID = 1
    ABSENT = 2
    LAZY = 3
    LIED = 4


class Ballot(Record, frozen=True):
    """A verifier's vote, with what it measured.

    It is the contracts' struct of the same name, in its order.
    """

    verdict: Verdict
    reason: Annotated[int, Meta(ge=0, le=255)]  # A `Reason`, unless the voter made one up.
    distance: Annotated[int, Meta(ge=0, le=MAX_DISTANCE)] = 0
    loss_before: Annotated[int, Meta(ge=0, le=_MAX_LOSS)] = 0  # Millionths; 0 if unmeasured.
    loss_after: Annotated[int, Meta(ge=0, le=_MAX_LOSS)] = 0
    witness: Annotated[int, Meta(ge=0)] = 0
    appeal_witness: Annotated[int, Meta(ge=0)] = 0

    @property
    def gain_ppm(self) -> int:
        """The relative fall in the held-out loss, in millionths."""
        if self.loss_before == 0:
            return UNMEASURED_GAIN
        fall = max(self.loss_before - self.loss_after, 0)
        return fall * PPM // max(self.loss_before, _LOSS_FLOOR)

    @property
    def is_measured(self) -> bool:
        return self.verdict in (Verdict.ACCEPTED, Verdict.MALFORMED, Verdict.FORGED)


def loss_to_ballot(loss: float) -> int:
    return max(1, round(loss * PPM)) if loss * PPM < _MAX_LOSS else _MAX_LOSS


def distance_to_ballot(share_of_bound: float) -> int:
    """Convert a share of the bound to a ballot's distance.

    It rounds up, so that a distance is within `BOUND` exactly when the check passed.
    """
    if not share_of_bound * BOUND < MAX_DISTANCE:
        return MAX_DISTANCE
    return -int(-share_of_bound * BOUND // 1)


def vote_commitment(
    task: bytes, group: int, on_appeal: bool, voter: str, ballot: Ballot, salt: bytes
) -> bytes:
    """Return the salted hash that a verifier puts on chain before any vote is revealed."""
    ballot_type = "(uint256,uint8,uint256,uint32,uint32,uint96,uint96)"
    types = ["bytes32", "uint256", "uint256", "address", ballot_type, "bytes32"]
    values = [task, group, int(on_appeal), voter, msgspec.structs.astuple(ballot), salt]
    return keccak(abi_encode(types, values))


def majority(ballots: Iterable[Ballot], group_size: int) -> Verdict:
    """Return the verdict that the Court contract reaches on these ballots."""
    cast = Counter(ballot.verdict for ballot in ballots)
    needed = max(group_size, cast.total()) // 2 + 1
    forged, malformed = cast[Verdict.FORGED], cast[Verdict.MALFORMED]
    if cast[Verdict.ACCEPTED] >= needed:
        return Verdict.ACCEPTED
    if forged + malformed >= needed:
        return Verdict.FORGED if forged > malformed else Verdict.MALFORMED
    if forged + malformed + cast[Verdict.WITHHELD] >= needed:
        return Verdict.WITHHELD
    return Verdict.UNDECIDED


def median_ballot(ballots: Iterable[Ballot]) -> Ballot | None:
    """Return the accepting ballot whose gain decides the trainer's bonus."""
    accepting = [ballot for ballot in ballots if ballot.verdict == Verdict.ACCEPTED]
    accepting.sort(key=lambda ballot: ballot.gain_ppm)
    return accepting[len(accepting) // 2] if accepting else None
