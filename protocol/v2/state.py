"""A version 2 task's state on chain."""

from enum import IntEnum
from typing import Annotated

from msgspec import Meta

from protocol.codec import Address, Count, Hash, Record, Wei
from protocol.ledger import Attempt, Commitment, Deposit, Payment, Phase
from protocol.v2.terms import TermsV2
from protocol.v2.votes import ClaimKind, JurorFinding, JuryOutcome, SeatFault, ShareBallot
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
    block: Count  # That it was committed in. The next one's hash picks its sample.


class Share(Record, frozen=True):
    """One part of the sample, and the vote of the seat that now holds it."""

    holder: Address | None = None
    is_voting: bool = False  # In the present round.
    committed: bool = False
    ballot: ShareBallot | None = None
    missed: tuple[ClaimKind, ...] = ()  # What this holder has objected that it was not shown.


class FormerSeat(Record, frozen=True):
    """A seat that gave up or lost a share."""

    share: Count
    holder: Address
    ballot: ShareBallot | None
    fault: SeatFault | None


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
    timer: Timer
    phase: JuryPhase = JuryPhase.DRAWING
    ticket: Count = 0
    asked_block: Count = 0  # For the latest draw.
    jurors: tuple[Juror, ...] = ()
    outcome: JuryOutcome | None = None

    @property
    def votes(self) -> tuple[int, int]:
        """Those for the claim, and those against it."""
        cast = [x.finding <= JurorFinding.NARROWLY_TRUE for x in self.jurors if x.finding]
        return cast.count(True), cast.count(False)


class CheckV2(Record, frozen=True):
    """A task's audit: its shares, its disputes and its latest verdict."""

    shares: tuple[Share, ...]
    phase: CourtPhase = CourtPhase.DRAWING
    ticket: Count = 0
    asked_block: Count = 0  # For the latest draw.
    seed: _Word | None = None
    round: Count = 0
    timer: Timer = Timer()
    disputes: tuple[Dispute, ...] = ()
    verdict: Verdict | None = None
    gain_ppm: Count = 0
    waived: tuple[Address, ...] = ()
    former_seats: tuple[FormerSeat, ...] = ()

    @property
    def passed(self) -> dict[int, ShareBallot]:
        """The ballots that pass their share, by share."""
        ballots = enumerate(share.ballot for share in self.shares)
        return {at: x for at, x in ballots if x is not None and x.objection == ClaimKind.NONE}

    @property
    def open_dispute(self) -> Dispute | None:
        return self.disputes[-1] if self.phase == CourtPhase.DISPUTED else None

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
    posted_block: Count = 0
    phase: Phase = Phase.OPEN
    timer: Timer = Timer()
    challenge: Timer | None = None  # While one is unanswered.
    challenges: Count = 0  # Of the present trainer.
    trainer: Address | None = None
    price_wei: Wei = 0
    accepted_at: Count = 0
    attempts: tuple[Attempt, ...] = ()
    windows: tuple[LogWindow, ...] = ()  # All but the last, which is in the commitment.
    commitment: Commitment | None = None
    trained_s: Count = 0  # From the bond to the commit.
    check: CheckV2 | None = None
    outcome: Verdict | None = None
    quality_ppm: Count = 0
    closed_at: Count = 0
    deposits: tuple[Deposit, ...] = ()
    payments: tuple[Payment, ...] = ()
    transactions: tuple[Hash, ...] = ()

    @property
    def deadline(self) -> int:
        """Until the commit, when the present phase or challenge runs out."""
        return (self.challenge or self.timer).deadline

    @property
    def train_by(self) -> int:
        return self.timer.deadline

    @property
    def is_challenged(self) -> bool:
        return self.challenge is not None

    @property
    def escrow_wei(self) -> int:
        return 0 if self.phase == Phase.CLOSED else self.terms.budget_wei

    @property
    def planned_steps(self) -> int:
        return (self.commitment and self.commitment.chosen_steps) or self.terms.steps

    @property
    def has_diverged(self) -> bool:
        return self.commitment is not None and self.commitment.steps_done < self.planned_steps

    @property
    def verifiers(self) -> list[str]:
        """Everyone who was drawn: the shares' seats, then the jurors, then former seats."""
        if self.check is None:
            return []
        seats = [share.holder for share in self.check.shares if share.holder]
        jurors = [juror.holder for each in self.check.disputes for juror in each.jurors]
        return seats + jurors + [seat.holder for seat in self.check.former_seats]

    def involves(self, address: str) -> bool:
        return address in (self.terms.requester, self.trainer) or address in self.verifiers

    def net_wei(self, address: str) -> int:
        """Return what `address` has had from the task so far, less what it has put in."""
        paid = sum(each.amount_wei for each in self.payments if each.payee == address)
        return paid - sum(each.amount_wei for each in self.deposits if each.payer == address)
