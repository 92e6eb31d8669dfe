"""The messages that only a version 2 network has."""

from enum import StrEnum
from typing import Annotated

from msgspec import Meta
from msgspec.structs import astuple

from protocol.codec import Count, Hash, Record, TaggedRecord
from protocol.hashing import digest
from protocol.ledger import Commitment
from protocol.task import Spec
from protocol.v2.state import TaskV2
from protocol.v2.terms import TermsV2
from protocol.v2.votes import ShareBallot


class ExactInquiryV2(TaggedRecord, frozen=True):
    """Sent to a trainer before a job is quoted: would it bid on this exact task?"""

    TAG = "ExactInquiryV2"

    spec: Spec
    terms: TermsV2


class RowInquiry(TaggedRecord, frozen=True):
    """Sent by a party to a seat: does it find the same losses on a row of another seat's share?"""

    TAG = "RowInquiry"

    task: Hash
    share: Count
    position: Count


class Opinion(StrEnum):
    """What a seat makes of another's losses."""

    PENDING = "pending"  # Ask again.
    AGREES = "agrees"
    DIFFERS = "differs"  # The seat disputes the ballot, if it can.


class RowReply(Record, frozen=True):
    """The reply to a `RowInquiry`."""

    opinion: Opinion


class ShareReport(TaggedRecord, frozen=True):
    """A seat's vote, in a form that can be checked without the chain."""

    TAG = "ShareReport"

    task: Hash
    group: Count  # The share.
    commitment: Commitment
    ballot_hash: Hash
    detail: Annotated[str, Meta(max_length=400)]

    def is_faithful(self, task: TaskV2, address: str) -> bool:
        """Whether it says what `address` revealed on a share that it still holds."""
        if self.task != task.id or task.check is None or self.group >= len(task.check.shares):
            return False
        share = task.check.shares[self.group]
        is_revealed = share.ballot is not None and ballot_hash(share.ballot) == self.ballot_hash
        return is_revealed and share.holder == address and self.commitment == task.commitment


def ballot_hash(ballot: ShareBallot) -> bytes:
    return digest("ballot", *astuple(ballot))
