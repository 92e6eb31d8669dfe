"""One task on a test network, with a method for each move in its life."""

from collections import Counter

from eth_utils import keccak
from msgspec.structs import replace

from protocol.ledger import CheckPhase, Commitment, Phase
from protocol.money import COIN
from protocol.task import Terms, task_id
from protocol.v1.deadlines import DeadlineCall, due_calls
from protocol.v1.pay import bond_wei
from protocol.votes import vote_commitment
from tests.contracts.network import NOBODY, POOL

# Odd amounts, so that every division leaves a remainder.
PRICE = COIN + 7
FEE = COIN // 50 + 3
BUDGET = 2 * COIN + 11
FULL_BONUS = PRICE // 4
SALT = keccak(b"salt")


def make_terms(net, **changes):
    terms = Terms(
        requester=net.requester,
        pool=POOL,
        spec_hash=keccak(b"spec %d" % len(net.tasks)),
        budget_wei=BUDGET,
        fee_wei=FEE,
        bonus_ppm=250_000,
        min_gain_ppm=10_000,
        target_gain_ppm=100_000,
        steps=100,
        base_steps=changes.get("steps", 100),
        groups=1,
        audited=True,
        half_precision=False,
        train_s=5000,
        check_s=1000,
        appeal_s=200,
    )
    return replace(terms, **changes)


class Job:
    """Posts the task."""

    def __init__(self, net, **changes):
        self.net, self.calls = net, net.calls
        self.terms = make_terms(net, **changes)
        self.id = task_id(net.chain.chain_id, net.market, self.terms)
        self.requester, self.trainer = self.terms.requester, net.trainer
        net.send(self.requester, self.calls.post(self.terms))

    @property
    def task(self):
        return self.net.tasks[self.id]

    @property
    def check(self):
        return self.task.checks[0]

    @property
    def holders(self):
        return [seat.holder for seat in self.check.seats]

    @property
    def judgements(self):
        return " ".join(seat.judgement.name.lower() for seat in self.check.seats)

    @property
    def payments(self):
        """Such as {"trainer base": 5, "seat 0 fee": 1, "burn": 2}."""
        names = {self.requester: "requester ", self.trainer: "trainer ", NOBODY: ""}
        if self.task.checks:
            names |= {holder: f"seat {seat} " for seat, holder in enumerate(self.holders)}
        paid = Counter()
        for payment in self.task.payments:
            name = names.get(payment.payee, "another ") + payment.purpose.name.lower()
            paid[name] += payment.amount_wei
        return dict(paid)

    def profit(self, address):
        paid = sum(paid.amount_wei for paid in self.task.payments if paid.payee == address)
        return paid - sum(put.amount_wei for put in self.task.deposits if put.payer == address)

    def assign(self, price_wei=PRICE):
        self.net.send(self.requester, self.calls.assign(self.terms, self.trainer, price_wei))
        return self

    def accept(self):
        price_wei = self.task.price_wei
        bond = bond_wei(self.terms, self.net.rules, price_wei)
        self.net.send(self.trainer, self.calls.accept(self.terms, price_wei, bond))
        return self

    def decline(self):
        self.net.send(self.trainer, self.calls.decline(self.terms))
        return self

    def challenge(self):
        self.net.send(self.requester, self.calls.challenge(self.terms))
        return self

    def answer(self):
        self.net.send(self.trainer, self.calls.answer(self.terms))
        return self

    def back_out(self):
        self.net.send(self.trainer, self.calls.back_out(self.terms))
        return self

    def commit(self, steps_done=None, choice=(), **options):
        steps_done = self.terms.steps if steps_done is None else steps_done
        commitment = Commitment(keccak(b"log"), keccak(b"adapter"), steps_done, *choice)
        self.net.send(self.trainer, self.calls.commit(self.terms, commitment), **options)
        return self

    def train(self, price_wei=PRICE, steps_done=None):
        return self.assign(price_wei).accept().commit(steps_done)

    def draw(self, group=0):
        if self.net.chain.head.block <= self.task.checks[group].frozen_block:
            self.net.chain.mine()
        self.net.send(self.net.outsider, self.calls.draw(self.terms, group))
        return self

    def commitment(self, seat, ballot, group=0):
        held = self.task.checks[group].seats[seat]
        return vote_commitment(self.id, group, held.on_appeal, held.holder, ballot, SALT)

    def commit_vote(self, seat, ballot, group=0, commitment=None):
        commitment = commitment or self.commitment(seat, ballot, group)
        holder = self.task.checks[group].seats[seat].holder
        self.net.send(holder, self.calls.commit_vote(self.terms, group, seat, commitment))
        return self

    def reveal(self, seat, ballot, group=0):
        holder = self.task.checks[group].seats[seat].holder
        self.net.send(holder, self.calls.reveal_vote(self.terms, group, seat, ballot, SALT))
        return self

    def vote(self, *ballots, group=0):
        """Draw, then cast these ballots from the new seats. None is a seat that stays away."""
        self.draw(group)
        first = self.task.checks[group].draw_from
        cast = [(seat, ballot) for seat, ballot in enumerate(ballots, first) if ballot]
        for seat, ballot in cast:
            self.commit_vote(seat, ballot, group)
        if self.task.checks[group].phase == CheckPhase.COMMITTING:
            self.lapse_check(group)
        if self.task.checks[group].phase == CheckPhase.REVEALING:
            for seat, ballot in cast:
                self.reveal(seat, ballot, group)
        return self

    def appeal(self, appellant, group=0):
        self.net.send(appellant, self.calls.appeal(self.terms, group))
        return self

    def waive(self, party):
        self.net.send(party, self.calls.waive(self.terms))
        return self

    def advance(self):
        self.net.send(self.net.outsider, self.calls.advance(self.terms))
        return self

    def advance_check(self, group=0):
        self.net.send(self.net.outsider, self.calls.advance_check(self.terms, group))
        return self

    def lapse(self):
        self.net.skip_past(self.task.deadline)
        return self.advance()

    def lapse_check(self, group=0):
        self.net.skip_past(self.task.checks[group].deadline)
        return self.advance_check(group)

    def make(self, move, group):
        if move == DeadlineCall.ADVANCE_TASK:
            return self.advance()
        return self.draw(group) if move == DeadlineCall.DRAW else self.advance_check(group)

    def finish(self):
        """Close the task with everybody silent but an outsider who makes the due moves."""
        for _ in range(20 * self.terms.groups):
            if self.task.phase == Phase.CLOSED:
                return self
            self.net.chain.mine()
            if not due_calls(self.task, self.net.chain.head):
                deadlines = [check.deadline for check in self.task.checks] or [self.task.deadline]
                self.net.skip_past(min(at for at in deadlines if at >= self.net.chain.head.time))
            for move, group in due_calls(self.task, self.net.chain.head):
                self.make(move, group)
        raise AssertionError("the due moves do not close the task")


def fees(*seats):
    return {f"seat {seat} fee": FEE for seat in seats}
