"""A version 2 task's state on chain."""

from enum import IntEnum
from typing import Annotated

from msgspec import Meta

from protocol.codec import Address, Count, Hash, Record, Wei
from protocol.ledger import Attempt, Commitment, Deposit, Payment, Phase
from protocol.v2.terms import TermsV2
from protocol.v2.votes import ClaimKind, JurorFinding, JuryOutcome, ShareBallot
from protocol.votes import Verdict

_Word = Annotated[int, Meta(ge=0)]


class CourtPhase(IntEnum):
    """The stage that a task's check has reached."""

    DRAWING = 1
    COMMITTING = 2
    REVEALING = 3
    DISPUTED = 4
    DECIDED = 5
    FINAL = 6


class JuryPhase(IntEnum):
    """The stage that a dispute has reached."""

    DRAWING = 1
    COMMITTING = 2
    REVEALING = 3
    DECIDED = 4


class Timer(Record, frozen=True):
    """A deadline. Missing it costs nothing until a notice has extended it."""

    deadline: Count = 0
    is_extended: bool = False


class LogWindow(Record, frozen=True):
    """A committed part of the log."""

    log_root: Hash
    ticket: Count  # The block whose hash picks its sample.


class Share(Record, frozen=True):
    """One part of the sample, and the vote of the seat that now holds it."""

    holder: Address | None = None
    is_voting: bool = False  # In the present round.
    committed: bool = False
    ballot: ShareBallot | None = None
    missed: tuple[ClaimKind, ...] = ()  # What this holder has objected that it was not shown.


class Juror(Record, frozen=True):
    """One seat that was drawn for a dispute, and what it found."""

    holder: Address
    seed: _Word  # Of its batch's witness.
    committed: bool = False
    is_gone: bool = False  # It abstained, or was absent.
    finding: JurorFinding | None = None
    witness: _Word = 0


class Dispute(Record, frozen=True):
    """One claim, and its jury."""

    kind: ClaimKind
    shares: tuple[Count, ...]  # Those that objected, or that the claim is about.
    claimant: Address | None  # None if the claim came in a ballot.
    claim: Hash
    phase: JuryPhase = JuryPhase.DRAWING
    ticket: Count = 0
    timer: Timer = Timer()
    jurors: tuple[Juror, ...] = ()
    outcome: JuryOutcome | None = None


class CheckV2(Record, frozen=True):
    """A task's audit: its shares, its disputes and its latest verdict."""

    shares: tuple[Share, ...]
    phase: CourtPhase = CourtPhase.DRAWING
    ticket: Count = 0
    seed: _Word | None = None
    round: Count = 0
    timer: Timer = Timer()
    disputes: tuple[Dispute, ...] = ()
    verdict: Verdict | None = None
    gain_ppm: Count = 0
    waived: tuple[Address, ...] = ()

    @property
    def were_rows_withheld(self) -> bool:
        upheld = (each.kind for each in self.disputes if each.outcome == JuryOutcome.UPHELD)
        return ClaimKind.MISSING_ROWS in upheld

    def may_object(self, share: int, kind: ClaimKind) -> bool:
        """Whether the Court would take such a ballot."""
        if kind == ClaimKind.MISSING_ROWS and self.were_rows_withheld:
            return False
        return kind != ClaimKind.MISREPORT and kind not in self.shares[share].missed


class TaskV2(Record, frozen=True):
    """A task's whole state on chain."""

    id: Hash
    terms: TermsV2
    phase: Phase = Phase.OPEN
    timer: Timer = Timer()
    challenge: Timer | None = None  # While one is unanswered.
    trainer: Address | None = None
    price_wei: Wei = 0
    attempts: tuple[Attempt, ...] = ()
    windows: tuple[LogWindow, ...] = ()  # All but the last, which is in the commitment.
    commitment: Commitment | None = None
    check: CheckV2 | None = None
    outcome: Verdict | None = None
    quality_ppm: Count = 0
    deposits: tuple[Deposit, ...] = ()
    payments: tuple[Payment, ...] = ()

    def net_wei(self, address: str) -> int:
        """Return what `address` has had from the task so far, less what it has put in."""
        paid = sum(each.amount_wei for each in self.payments if each.payee == address)
        return paid - sum(each.amount_wei for each in self.deposits if each.payer == address)
