"""What peers say to each other, and the signed envelope that it travels in."""

from enum import StrEnum
from typing import Annotated, TypeVar

import msgspec
from msgspec import Meta

from protocol.codec import Count, Hash, PeerKey, Record, TaggedRecord, Wei, decode, encode
from protocol.errors import PeerError
from protocol.hashing import digest
from protocol.identity import Keys, is_signed
from protocol.ledger import Commitment
from protocol.model import ModelPin
from protocol.task import Precision, Spec, Terms
from protocol.votes import Ballot

VERSION = 1


class LaterVersionError(PeerError):
    """A message from a later release. It is ignored, and is no fault of whoever passed it on."""


class _Versioned(msgspec.Struct):
    """All that is known of a later release's envelope: a map that has its version."""

    version: int


class Envelope(Record, frozen=True):
    """A message as it travels: signed by its sender, for one network."""

    version: Count
    kind: Annotated[str, Meta(max_length=32)]
    network: Hash
    sender: PeerKey
    body: bytes
    signature: Annotated[bytes, Meta(min_length=64, max_length=64)]


class PoolRequest(TaggedRecord, frozen=True):
    """Gossiped: a requester wants verifiers for this model."""

    TAG = "PoolRequest"

    model: ModelPin


class Announcement(TaggedRecord, frozen=True):
    """Gossiped: a funded task is open for bids."""

    TAG = "Announcement"

    task: Hash
    spec: Spec

    def __post_init__(self) -> None:
        # The first release cannot read an exact spec, and penalises whoever forwards one to it.
        if (self.spec.recipe.precision == Precision.EXACT) != isinstance(self, ExactAnnouncement):
            raise ValueError("an exact task is announced as one, and no other task is")


class ExactAnnouncement(Announcement, frozen=True):
    """Gossiped, on a topic of its own: a funded task in exact arithmetic is open for bids."""

    TAG = "ExactAnnouncement"


ANNOUNCEMENT_KINDS = (Announcement, ExactAnnouncement)


class ExactInquiry(TaggedRecord, frozen=True):
    """Sent to a trainer before a job is quoted: would it bid on this exact task?"""

    TAG = "ExactInquiry"

    spec: Spec
    terms: Terms


class Willingness(StrEnum):
    """Whether a trainer would bid on an exact task. It is no promise."""

    WILLING = "willing"
    NOT_IN_EXACT = "not in exact"  # It might in another precision.
    UNWILLING = "unwilling"  # In any precision.


class ExactReply(Record, frozen=True):
    """The reply to an `ExactInquiry`."""

    willingness: Willingness


class Bid(TaggedRecord, frozen=True):
    """Sent to a requester: a trainer's price for an open task."""

    TAG = "Bid"

    task: Hash
    price_wei: Wei


class Progress(TaggedRecord, frozen=True):
    """Sent to a requester after each step. It is the trainer's own word, and is not checked."""

    TAG = "Progress"

    task: Hash
    steps_done: Count
    loss: Annotated[float, Meta(ge=0, le=1e30)]
    tokens: Count


class Item(StrEnum):
    """The things that one party to a task can ask of another."""

    ANNOUNCEMENT = "announcement"
    TRAINING_ROWS = "training rows"
    HELD_OUT_ROWS = "held-out rows"
    START_ADAPTER = "start adapter"
    ADAPTER = "adapter"
    OPENING = "opening"
    REPORT = "report"
    STEP_ROOTS = "step roots"  # Only of an exact task: released nodes do not know this item.
    # Only in version 2.
    LOG_SUMMARY = "log's summary"
    STEP = "sampled step"
    BLOCKS = "sampled blocks"
    START_MOMENTS = "start moments"
    MOMENTS = "optimiser's moments"


class Want(Record, frozen=True):
    """A request for one of a task's files."""

    task: Hash
    item: Item
    group: Annotated[int, Meta(ge=0, le=255)] = 0  # In version 2, the share.
    position: Count = 0  # Among the share's steps, or its blocks.


class Report(TaggedRecord, frozen=True):
    """A verifier's vote, in a form that can be checked without the chain."""

    TAG = "Report"

    task: Hash
    group: Count
    commitment: Commitment
    ballot: Ballot
    detail: Annotated[str, Meta(max_length=400)]


M = TypeVar("M", bound=TaggedRecord)


def announcement_of(task: bytes, spec: Spec) -> Announcement:
    """Build the task's announcement, of the kind that its precision needs."""
    is_exact = spec.recipe.precision == Precision.EXACT
    return ExactAnnouncement(task, spec) if is_exact else Announcement(task, spec)


def announcement_kind(sealed: bytes) -> type[Announcement]:
    """Return the kind to unseal an announcement as. Raises `PeerError` if it is no envelope."""
    is_exact = decode(sealed, Envelope).kind == ExactAnnouncement.TAG
    return ExactAnnouncement if is_exact else Announcement


def seal(message: TaggedRecord, keys: Keys, network_id: bytes) -> bytes:
    """Sign the message, with its tag and its network, and put it in an envelope."""
    kind, body = message.TAG, encode(message)
    signature = keys.sign(_statement(kind, network_id, keys.peer_key, body))
    return encode(Envelope(VERSION, kind, network_id, keys.peer_key, body, signature))


def unseal(data: bytes, kind: type[M], network_id: bytes) -> tuple[bytes, M]:
    """The sender's peer key and its message, if that is a valid `kind` for this network."""
    if version := later_version(data):
        raise LaterVersionError(f"message version {version} is later than this node's; upgrade it")
    envelope = decode(data, Envelope)
    if envelope.version != VERSION:
        raise PeerError(f"message version {envelope.version} is not supported")
    if envelope.network != network_id:
        raise PeerError("the message is for another network")
    if envelope.kind != kind.TAG:
        raise PeerError(f"expected {kind.TAG}, got {envelope.kind!r}")
    statement = _statement(envelope.kind, network_id, envelope.sender, envelope.body)
    if not is_signed(envelope.sender, statement, envelope.signature):
        raise PeerError("the message's signature is wrong")
    return envelope.sender, decode(envelope.body, kind)


def signed_for(data: bytes) -> bytes | None:
    """Return the network that an envelope names, unless it is of a later version."""
    return None if later_version(data) else decode(data, Envelope).network


def later_version(data: bytes) -> int | None:
    """Return the version that an envelope states, if it is later than this node's."""
    try:
        version = msgspec.msgpack.decode(data, type=_Versioned).version
    except (msgspec.DecodeError, UnicodeError, RecursionError):
        return None  # The strict decoder says what is wrong.
    return version if version > VERSION else None


def _statement(kind: str, network_id: bytes, sender: bytes, body: bytes) -> bytes:
    return digest("message", VERSION, kind.encode(), network_id, sender, body)
