"""The one thing that a dispute is about, and what a juror makes of its own check of it."""

import struct
from dataclasses import dataclass
from enum import IntEnum

from protocol.v2.votes import JurorFinding

# A distance is a share of its bound. Machines differ, so nobody accuses within twice the bound, and
# nobody is penalised over a finding between half of it and twice it.
CLEAR = 2.0
# Against a seat, a forgery's bound is this much wider: it may have seen only half of the distance.
MISREPORT_FACTOR = 4.0
_FORMAT = struct.Struct(">BBI26s")


class Subject(IntEnum):
    """The kinds of item that a claim can name."""

    DELIVERY = 1  # The commitment, the adapter and the moments, as far as they can be judged alone.
    STEP = 2
    BLOCKS = 3
    ROW = 4  # A ballot's losses on one held-out row.
    BALLOT = 5  # Whether a ballot's sums follow from its details.


@dataclass(frozen=True)
class Claim:
    """One item of one share. The chain carries it as 32 bytes, and does not read it."""

    subject: Subject
    share: int = 0
    position: int = 0

    def to_bytes(self) -> bytes:
        return _FORMAT.pack(self.subject, self.share, self.position, b"")


def parse_claim(data: bytes) -> Claim | None:
    """Return the claim, or None if the bytes name nothing."""
    subject, share, position, rest = _FORMAT.unpack(data)
    is_known = subject in tuple(Subject) and not any(rest)
    return Claim(Subject(subject), share, position) if is_known else None


def finding_for(distance: float) -> JurorFinding:
    """Judge a claim by how far off its item is. In exact arithmetic that is 0 or infinite."""
    if distance > 1:
        return JurorFinding.CLEARLY_TRUE if distance > CLEAR else JurorFinding.NARROWLY_TRUE
    return JurorFinding.NARROWLY_FALSE if distance > 1 / CLEAR else JurorFinding.CLEARLY_FALSE
