"""A task's state, rebuilt from the contracts' events alone."""

from collections.abc import Mapping
from dataclasses import dataclass
from enum import IntEnum
from typing import Any

from msgspec.structs import replace

from protocol.codec import Address, Count, Hash, Record, Wei
from protocol.task import Terms
from protocol.votes import Ballot, Judgement, Verdict


@dataclass(frozen=True)
class Event:
    """One decoded event of the contracts, with the block and transaction that emitted it."""

    name: str
    fields: Mapping[str, Any]
    block: int
    transaction: bytes


@dataclass(frozen=True)
class Head:
    """The number, time and base fee of the chain's latest known block."""

    block: int
    time: int
    base_fee_wei: int = 0


class Phase(IntEnum):
    """The stage that a task has reached on chain."""

    OPEN = 1
    ASSIGNED = 2
    TRAINING = 3
    CHECKING = 4
    CLOSED = 5


class CheckPhase(IntEnum):
    """The stage that one group's vote has reached."""

    DRAWING = 1
    COMMITTING = 2
    REVEALING = 3
    DECIDED = 4
    FINAL = 5


class Lapse(IntEnum):
    """Why a task went back on offer."""

    NOT_ACCEPTED = 1
    WITHDREW = 2
    TIMED_OUT = 3
    STALLED = 4
    DECLINED = 5

    @property
    def was_bonded(self) -> bool:
        """Whether the trainer had accepted the task, and so had put up its bond."""
        return self not in (Lapse.NOT_ACCEPTED, Lapse.DECLINED)


class Purpose(IntEnum):
    """What a payment out of a task is for."""

    BASE = 1
    BONUS = 2
    BOND = 3
    FEE = 4
    REFUND = 5
    COMPENSATION = 6
    APPEAL_BOND = 7
    BURN = 8
    DISPUTE_FEE = 9  # Only in version 2.


class Attempt(Record, frozen=True):
    """An assignment to a trainer that ended with no result."""

    trainer: Address
    lapse: Lapse
    time: Count


class Payment(Record, frozen=True):
    """Money that left the task."""

    payee: Address
    purpose: Purpose
    amount_wei: Wei


class Deposit(Record, frozen=True):
    """Money that entered the task: the budget, a bond, or a penalty from a verifier's stake."""

    payer: Address
    kind: str
    amount_wei: Wei


class Commitment(Record, frozen=True):
    """What a trainer puts on chain when it finishes: the hashes of its log and its adapter."""

    log_root: Hash
    adapter_hash: Hash
    steps_done: Count
    # The trainer's choice in an open recipe.
    chosen_steps: Count = 0
    chosen_rate_nano: Count = 0


class Seat(Record, frozen=True):
    """One verifier that was drawn into a group, and its vote."""

    holder: Address
    on_appeal: bool
    committed: bool = False
    ballot: Ballot | None = None
    judgement: Judgement | None = None


class Check(Record, frozen=True):
    """One group's audit of a task: its verifiers, their votes, and any appeal."""

    phase: CheckPhase
    deadline: Count
    frozen_block: Count
    seats: tuple[Seat, ...] = ()
    draw_from: Count = 0  # The latest draw's first seat.
    seed: Hash | None = None  # The first draw's, which also picks the sample.
    appeal_seed: Hash | None = None
    appellant: Address | None = None
    verdict: Verdict | None = None

    @property
    def ballots(self) -> list[Ballot]:
        return [seat.ballot for seat in self.seats if seat.ballot is not None]

    @property
    def is_decided(self) -> bool:
        return self.phase >= CheckPhase.DECIDED

    def seat_of(self, address: str) -> int | None:
        return next((at for at, seat in enumerate(self.seats) if seat.holder == address), None)


class Task(Record, frozen=True):
    """A task's whole state on chain."""

    id: Hash
    terms: Terms
    posted_block: Count
    phase: Phase
    deadline: Count = 0
    trainer: Address | None = None
    price_wei: Wei = 0
    attempts: tuple[Attempt, ...] = ()
    challenges: Count = 0  # Of the present trainer.
    cut_s: Count = 0  # What an unanswered challenge has taken off the deadline.
    commitment: Commitment | None = None
    trained_s: Count = 0  # From the bond to the commit.
    checks: tuple[Check, ...] = ()
    waived: tuple[Address, ...] = ()
    outcome: Verdict | None = None
    quality_ppm: Count = 0
    closed_at: Count = 0
    deposits: tuple[Deposit, ...] = ()
    payments: tuple[Payment, ...] = ()
    transactions: tuple[Hash, ...] = ()

    @property
    def escrow_wei(self) -> int:
        """What is left of the budget. Until the end, half of each burn is the requester's."""
        if self.phase == Phase.CLOSED:
            return 0
        burned = sum(paid.amount_wei for paid in self.payments if paid.purpose == Purpose.BURN)
        return self.terms.budget_wei - burned // 2

    @property
    def train_by(self) -> int:
        """While training, the deadline of a trainer that answers its challenges."""
        return self.deadline + self.cut_s

    @property
    def accepted_at(self) -> int:
        return self.train_by - self.terms.train_s

    @property
    def is_challenged(self) -> bool:
        return self.cut_s > 0

    @property
    def planned_steps(self) -> int:
        return (self.commitment and self.commitment.chosen_steps) or self.terms.steps

    @property
    def has_diverged(self) -> bool:
        return self.commitment is not None and self.commitment.steps_done < self.planned_steps

    @property
    def is_decided(self) -> bool:
        return bool(self.checks) and all(check.is_decided for check in self.checks)

    @property
    def verifiers(self) -> list[str]:
        return [seat.holder for check in self.checks for seat in check.seats]

    def net_wei(self, address: str) -> int:
        """Return what `address` has had from the task so far, less what it has put in."""
        paid = sum(each.amount_wei for each in self.payments if each.payee == address)
        return paid - sum(each.amount_wei for each in self.deposits if each.payer == address)

    def involves(self, address: str) -> bool:
        seated = any(check.seat_of(address) is not None for check in self.checks)
        return seated or address in (self.terms.requester, self.trainer)


def apply(task: Task | None, event: Event) -> Task:
    """Return the task after one of its own events. Only `Posted` comes without a task."""
    fields = event.fields
    if task is None:
        terms = Terms(*fields["terms"])
        budget = Deposit(terms.requester, "budget", terms.budget_wei)
        task = Task(fields["task"], terms, event.block, Phase.OPEN, deposits=(budget,))
    if event.transaction not in task.transactions:
        task = replace(task, transactions=(*task.transactions, event.transaction))
    if "group" in fields:
        task = _apply_to_check(task, event)

    match event.name:
        case "Offered":
            attempts = task.attempts
            if task.trainer is not None:
                attempts = (
                    *attempts,
                    Attempt(task.trainer, Lapse(fields["cause"]), fields["time"]),
                )
            task = replace(task, attempts=attempts, trainer=None, price_wei=0)
            task = replace(task, challenges=0, cut_s=0)
            return replace(task, phase=Phase.OPEN, deadline=fields["deadline"])
        case "Assigned":
            task = replace(task, trainer=fields["trainer"], price_wei=fields["price_wei"])
            return replace(task, phase=Phase.ASSIGNED, deadline=fields["deadline"])
        case "Bonded":
            task = _deposit(task, str(task.trainer), "bond", fields["bond_wei"])
            return replace(task, phase=Phase.TRAINING, deadline=fields["deadline"])
        case "Challenged":
            task = replace(task, cut_s=task.deadline - fields["deadline"])
            return replace(task, challenges=task.challenges + 1, deadline=fields["deadline"])
        case "Answered":
            return replace(task, cut_s=0, deadline=fields["deadline"])
        case "Committed":
            result = Commitment(*(fields[name] for name in Commitment.__struct_fields__))
            task = replace(task, trained_s=fields["took_s"])
            return replace(task, phase=Phase.CHECKING, commitment=result)
        case "Appealed":
            return _deposit(task, fields["appellant"], "appeal bond", fields["bond_wei"])
        case "Waived":
            return replace(task, waived=(*task.waived, fields["party"]))
        case "Penalised":
            kind = f"penalty: {Judgement(fields['judgement']).name.lower()}"
            return _deposit(task, fields["holder"], kind, fields["amount_wei"])
        case "Paid":
            payment = Payment(fields["payee"], Purpose(fields["purpose"]), fields["amount_wei"])
            return replace(task, payments=(*task.payments, payment))
        case "Closed":
            task = replace(task, quality_ppm=fields["quality_ppm"], closed_at=fields["time"])
            return replace(task, phase=Phase.CLOSED, outcome=Verdict(fields["outcome"]))
    return task


def _deposit(task: Task, payer: str, kind: str, amount_wei: int) -> Task:
    return replace(task, deposits=(*task.deposits, Deposit(payer, kind, amount_wei)))


def _apply_to_check(task: Task, event: Event) -> Task:
    fields, checks = event.fields, list(task.checks)
    group = fields["group"]
    if group == len(checks):
        checks.append(Check(CheckPhase.DRAWING, 0, 0))
    check = checks[group]
    seats = list(check.seats)
    on_appeal = check.appellant is not None

    match event.name:
        case "DrawRequested":
            check = replace(check, phase=CheckPhase.DRAWING, frozen_block=event.block)
        case "Drawn":
            check = replace(check, phase=CheckPhase.COMMITTING, draw_from=len(seats))
            seats += [Seat(holder, on_appeal) for holder in fields["holders"]]
            if on_appeal:
                check = replace(check, appeal_seed=check.appeal_seed or fields["seed"])
            else:
                check = replace(check, seed=check.seed or fields["seed"])
        case "VoteCommitted":
            seats[fields["seat"]] = replace(seats[fields["seat"]], committed=True)
        case "RevealOpened":
            check = replace(check, phase=CheckPhase.REVEALING)
        case "VoteRevealed":
            verdict, *rest = fields["ballot"]
            ballot = Ballot(Verdict(verdict), *rest)
            seats[fields["seat"]] = replace(seats[fields["seat"]], ballot=ballot)
        case "Decided":
            phase = CheckPhase.FINAL if fields["final"] else CheckPhase.DECIDED
            check = replace(check, phase=phase, verdict=Verdict(fields["verdict"]))
            seats = [
                replace(seat, judgement=Judgement(fields["judgements"] >> 4 * at & 15))
                for at, seat in enumerate(seats)
            ]
        case "Appealed":
            check = replace(check, appellant=fields["appellant"])

    deadline = fields.get("deadline", check.deadline)
    checks[group] = replace(check, seats=tuple(seats), deadline=deadline)
    return replace(task, checks=tuple(checks))
