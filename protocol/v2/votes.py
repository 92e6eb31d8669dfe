"""Seats' ballots and jurors' findings. The numbers are the contracts' own."""

from enum import IntEnum
from typing import Annotated

import msgspec
from eth_abi.abi import encode as abi_encode
from eth_utils.crypto import keccak
from msgspec import Meta

from protocol.codec import Hash, Record
from protocol.money import PPM

MAX_DETAILS_BYTES = 8192
_Loss = Annotated[int, Meta(ge=0)]


class ClaimKind(IntEnum):
    """What a ballot objects to, or a dispute claims."""

    NONE = 0
    FORGERY = 1  # Against the trainer.
    MISREPORT = 2  # Against a seat.
    MISSING_EVIDENCE = 3  # Against the trainer.
    MISSING_ROWS = 4  # Against the requester, who has the held-out rows.

    @property
    def is_download(self) -> bool:
        """Whether jurors judge it by fetching files, and not by computing."""
        return self >= ClaimKind.MISSING_EVIDENCE

    @property
    def meaning(self) -> str:
        return {
            ClaimKind.NONE: "every check passed",
            ClaimKind.FORGERY: "the adapter was not trained as agreed",
            ClaimKind.MISREPORT: "a verifier's vote is false",
            ClaimKind.MISSING_EVIDENCE: "the trainer did not hand over what it had committed to",
            ClaimKind.MISSING_ROWS: "the requester did not hand over usable held-out rows",
        }[self]


class JurorFinding(IntEnum):
    """What a juror makes of a claim. *Narrowly* means that another machine might disagree."""

    CLEARLY_TRUE = 4
    NARROWLY_TRUE = 5
    NARROWLY_FALSE = 6
    CLEARLY_FALSE = 7
    UNSUPPORTED = 8  # Nobody showed this juror the claim's evidence.


class JuryOutcome(IntEnum):
    """How a dispute ends."""

    UPHELD = 1
    DISMISSED = 2
    HUNG = 3

    @property
    def meaning(self) -> str:
        return "could not decide" if self == JuryOutcome.HUNG else f"{self.name.lower()} the claim"


class SeatFault(IntEnum):
    """Why a seat is penalised."""

    OUTVOTED = 1  # It only pays for the dispute that it lost.
    ABSENT = 2
    UNREVEALED = 3
    LIED = 4


class ShareBallot(Record, frozen=True):
    """A seat's vote on its share of the sample. It is the Court's struct `Ballot`, in its order."""

    objection: ClaimKind = ClaimKind.NONE
    claim: Hash = bytes(32)  # What a forgery is found in.
    loss_before: _Loss = 0  # Summed over the share's held-out tokens, in millionths of a nat.
    loss_after: _Loss = 0
    work_ppm: Annotated[int, Meta(ge=0, le=PPM)] = 0  # Of the most that a share can hold.
    details: Annotated[bytes, Meta(max_length=MAX_DETAILS_BYTES)] = b""


def ballot_commitment(
    task: bytes, share: int, round_: int, voter: str, ballot: ShareBallot, salt: bytes
) -> bytes:
    """Return the salted hash that a seat puts on chain before its round's votes are revealed."""
    ballot_type = "(uint256,bytes32,uint64,uint64,uint256,bytes)"
    types = ["bytes32", "uint256", "uint256", "address", ballot_type, "bytes32"]
    values = [task, share, round_, voter, msgspec.structs.astuple(ballot), salt]
    return keccak(abi_encode(types, values))


def finding_commitment(
    task: bytes, dispute: int, juror: str, finding: JurorFinding, witness: int, salt: bytes
) -> bytes:
    """Return the same for a juror. A task's disputes are numbered from 1."""
    types = ["bytes32", "uint256", "address", "uint256", "uint96", "bytes32"]
    return keccak(abi_encode(types, [task, dispute, juror, finding, witness, salt]))
