"""Rebuilding a version 2 task from the contracts' events alone."""

from typing import Any

from msgspec.structs import replace

from protocol.ledger import Attempt, Commitment, Deposit, Event, Lapse, Payment, Phase, Purpose
from protocol.v2.rules import MAX_SEATS
from protocol.v2.state import (
    CheckV2,
    CourtPhase,
    Dispute,
    FormerSeat,
    Juror,
    JuryPhase,
    LogWindow,
    Share,
    TaskV2,
    Timer,
)
from protocol.v2.terms import TermsV2
from protocol.v2.votes import ClaimKind, JurorFinding, JuryOutcome, SeatFault, ShareBallot
from protocol.votes import Verdict


def apply(task: TaskV2 | None, event: Event) -> TaskV2:
    """Return the task after one of its own events. Only `Posted` comes without a task."""
    fields = event.fields
    if task is None:
        task = TaskV2(fields["task"], TermsV2(*fields["terms"]), event.block)
        task = _deposit(task, task.terms.requester, "budget", task.terms.budget_wei)
    if event.transaction not in task.transactions[-1:]:
        task = replace(task, transactions=(*task.transactions, event.transaction))

    match event.name:
        case "Posted":
            return task
        case "Offered":
            attempts = task.attempts
            if task.trainer is not None:
                attempts += (Attempt(task.trainer, Lapse(fields["cause"]), fields["time"]),)
            task = replace(task, attempts=attempts, trainer=None, price_wei=0, windows=())
            task = replace(task, challenge=None, challenges=0, accepted_at=0)
            return replace(task, phase=Phase.OPEN, timer=_timer(event))
        case "Assigned":
            task = replace(task, trainer=fields["trainer"], price_wei=fields["price_wei"])
            return replace(task, phase=Phase.ASSIGNED, timer=_timer(event))
        case "Bonded":
            task = _deposit(task, str(task.trainer), "bond", fields["bond_wei"])
            task = replace(task, accepted_at=fields["deadline"] - task.terms.train_s)
            return replace(task, phase=Phase.TRAINING, timer=_timer(event))
        case "Challenged":
            return replace(task, challenge=_timer(event), challenges=task.challenges + 1)
        case "Answered":
            return replace(task, challenge=None)
        case "TrainingExtended" if fields["is_challenge"]:
            return replace(task, challenge=_timer(event, is_extended=True))
        case "TrainingExtended":
            return replace(task, timer=_timer(event, is_extended=True))
        case "WindowCommitted":
            window = LogWindow(fields["log_root"], event.block)
            return replace(task, windows=(*task.windows, window))
        case "Committed":
            result = Commitment(*(fields[name] for name in Commitment.__struct_fields__))
            task = replace(task, check=CheckV2((Share(),) * task.terms.seats), challenge=None)
            return replace(
                task, phase=Phase.CHECKING, commitment=result, trained_s=fields["took_s"]
            )
        case "Deposited":
            return _deposit(task, fields["claimant"], "deposit", fields["amount_wei"])
        case "StakeSpent":
            return _deposit(task, fields["holder"], "penalty: outvoted", fields["amount_wei"])
        case "Paid":
            payment = Payment(fields["payee"], Purpose(fields["purpose"]), fields["amount_wei"])
            return replace(task, payments=(*task.payments, payment))
        case "Closed":
            task = replace(task, quality_ppm=fields["quality_ppm"], closed_at=fields["time"])
            return replace(task, phase=Phase.CLOSED, outcome=Verdict(fields["outcome"]))
    assert task.check
    return replace(task, check=_apply_to_check(task.check, event))


def _apply_to_check(check: CheckV2, event: Event) -> CheckV2:
    fields = event.fields
    if "share" in fields:
        at = fields["share"]
        if event.name == "Vacated":
            fault = SeatFault(fields["judgement"]) if fields["judgement"] else None
            former = FormerSeat(at, str(check.shares[at].holder), check.shares[at].ballot, fault)
            check = replace(check, former_seats=(*check.former_seats, former))
        share = _apply_to_share(check.shares[at], event)
        return replace(check, shares=(*check.shares[:at], share, *check.shares[at + 1 :]))

    match event.name:
        case "DrawRequested":
            return replace(
                check, phase=CourtPhase.DRAWING, ticket=fields["ticket"], asked_block=event.block
            )
        case "Seeded":
            return replace(check, seed=fields["seed"])
        case "RoundOpened":
            shares = list(check.shares)
            for at in _set_bits(fields["shares"]):
                shares[at] = replace(shares[at], is_voting=True, committed=False, ballot=None)
            check = replace(check, shares=tuple(shares), round=fields["round"])
            return replace(check, phase=CourtPhase.COMMITTING, timer=_timer(event))
        case "RevealOpened":
            return replace(check, phase=CourtPhase.REVEALING, timer=_timer(event))
        case "CheckExtended":
            return replace(check, timer=_timer(event, is_extended=True))
        case "Disputed":
            claimant = fields["claimant"] if int(fields["claimant"], 16) else None
            named = _set_bits(fields["shares"])
            ballot = None if claimant else check.shares[named[0]].ballot
            claim = ballot.claim if ballot else fields["claim"]
            disputes = (
                *check.disputes,
                Dispute(ClaimKind(fields["kind"]), named, claimant, claim, Timer()),
            )
            return replace(check, phase=CourtPhase.DISPUTED, disputes=disputes, waived=())
        case "Decided":
            verdict = Verdict(fields["verdict"])
            phase = CourtPhase.FINAL if verdict == Verdict.UNDECIDED else CourtPhase.DECIDED
            check = replace(check, verdict=verdict, gain_ppm=fields["gain_ppm"])
            return replace(check, phase=phase, timer=_timer(event))
        case "Waived":
            return replace(check, waived=(*check.waived, fields["party"]))
    *earlier, latest = check.disputes
    return replace(check, disputes=(*earlier, _apply_to_dispute(latest, event)))


def _apply_to_share(share: Share, event: Event) -> Share:
    match event.name:
        case "Drawn":
            return Share(event.fields["holder"])
        case "Vacated":
            return Share()
        case "VoteCommitted":
            return replace(share, committed=True)
        case "VoteRevealed":
            objection, *rest = event.fields["ballot"]
            ballot = ShareBallot(ClaimKind(objection), *rest)
            if ballot.objection.is_download:
                share = replace(share, missed=(*share.missed, ballot.objection))
            return replace(share, is_voting=False, ballot=ballot)
    raise ValueError(f"no share has the event {event.name}")


def _apply_to_dispute(dispute: Dispute, event: Event) -> Dispute:
    fields = event.fields

    def with_juror(**changes: Any) -> Dispute:
        jurors = list(dispute.jurors)
        jurors[fields["juror"]] = replace(jurors[fields["juror"]], **changes)
        return replace(dispute, jurors=tuple(jurors))

    match event.name:
        case "JuryRequested":
            return replace(
                dispute, phase=JuryPhase.DRAWING, ticket=fields["ticket"], asked_block=event.block
            )
        case "JurorsDrawn":
            jurors = (*dispute.jurors, *(Juror(each, fields["seed"]) for each in fields["holders"]))
            return replace(dispute, phase=JuryPhase.COMMITTING, jurors=jurors, timer=_timer(event))
        case "JurorDismissed":
            return with_juror(is_gone=True)
        case "FindingCommitted":
            return with_juror(committed=True)
        case "JuryRevealOpened":
            return replace(dispute, phase=JuryPhase.REVEALING, timer=_timer(event))
        case "FindingRevealed":
            return with_juror(finding=JurorFinding(fields["finding"]), witness=fields["witness"])
        case "JuryExtended":
            return replace(dispute, timer=_timer(event, is_extended=True))
        case "JuryDecided":
            return replace(dispute, phase=JuryPhase.DECIDED, outcome=JuryOutcome(fields["outcome"]))
    raise ValueError(f"no task has the event {event.name}")


def _timer(event: Event, *, is_extended: bool = False) -> Timer:
    return Timer(event.fields["deadline"], is_extended)


def _set_bits(word: int) -> tuple[int, ...]:
    return tuple(at for at in range(MAX_SEATS) if word >> at & 1)


def _deposit(task: TaskV2, payer: str, kind: str, amount_wei: int) -> TaskV2:
    return replace(task, deposits=(*task.deposits, Deposit(payer, kind, amount_wei)))
