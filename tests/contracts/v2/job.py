"""One version 2 task on a test network, with a method for each move in its life."""

from collections import Counter

from eth_utils import keccak
from msgspec.structs import replace

from protocol.ledger import Commitment
from protocol.money import COIN, PPM
from protocol.v2.deadlines import due_call, running_timer
from protocol.v2.state import CourtPhase, JuryPhase
from protocol.v2.terms import TermsV2, bond_wei, task_id
from protocol.v2.votes import (
    ClaimKind,
    JurorFinding,
    ShareBallot,
    ballot_commitment,
    finding_commitment,
)
from tests.contracts.network import NOBODY, POOL

# Odd amounts, so that every division leaves a remainder.
PRICE = COIN + 7
FLAT_FEE = COIN // 500 + 1
SHARE_FEE = COIN // 50 + 3
CLAIM_FEE = COIN // 200 + 5
BUDGET = 2 * COIN + 11
FULL_BONUS = PRICE // 4
SEAT_FEE = FLAT_FEE + SHARE_FEE
JUROR_FEE = FLAT_FEE + CLAIM_FEE
SALT = keccak(b"salt")
FORGED_STEP = keccak(b"step 7")
WITNESS = 0x1000_2000_3000_4000_5000_6000

PASS = ShareBallot(loss_before=2_000_000, loss_after=1_000_000, work_ppm=PPM, details=b"w" * 512)
FORGERY = ShareBallot(ClaimKind.FORGERY, FORGED_STEP, work_ppm=PPM)
NO_EVIDENCE = ShareBallot(ClaimKind.MISSING_EVIDENCE)
NO_ROWS = ShareBallot(ClaimKind.MISSING_ROWS)
TRUE, FALSE = JurorFinding.CLEARLY_TRUE, JurorFinding.CLEARLY_FALSE
ABSENT, ABSTAINS = "absent", "abstains"


def make_terms(net, **changes):
    terms = TermsV2(
        requester=net.requester,
        pool=POOL,
        spec_hash=keccak(b"spec %d" % len(net.tasks)),
        budget_wei=BUDGET,
        flat_fee_wei=FLAT_FEE,
        share_fee_wei=SHARE_FEE,
        claim_fee_wei=CLAIM_FEE,
        bonus_ppm=250_000,
        min_gain_ppm=10_000,
        target_gain_ppm=100_000,
        steps=100,
        base_steps=100,
        windows=1,
        seats=3,
        audited=True,
        witness_tolerance=0,
        train_s=5000,
        check_s=1000,
        jury_s=400,
        dispute_s=200,
    )
    return replace(terms, **changes)


class Job:
    """Posts the task."""

    def __init__(self, net, trainer=None, **changes):
        self.net, self.calls = net, net.calls
        self.terms = make_terms(net, **changes)
        self.id = task_id(net.chain.chain_id, net.market, self.terms)
        self.requester, self.trainer = self.terms.requester, trainer or net.trainer
        net.send(self.requester, self.calls.post(self.terms))

    @property
    def task(self):
        return self.net.tasks[self.id]

    @property
    def check(self):
        return self.task.check

    @property
    def case(self):
        return self.check.disputes[-1]

    @property
    def holders(self):
        return [share.holder for share in self.check.shares]

    @property
    def bond_wei(self):
        return bond_wei(self.terms, self.net.rules, PRICE)

    @property
    def payments(self):
        """Such as {"trainer base": 5, "fee": 3, "burn": 2}. Seats and jurors are summed."""
        names = {self.requester: "requester ", self.trainer: "trainer ", NOBODY: ""}
        paid = Counter()
        for payment in self.task.payments:
            paid[names.get(payment.payee, "") + payment.purpose.name.lower()] += payment.amount_wei
        return dict(paid)

    def profit(self, address):
        return self.task.net_wei(address)

    def send(self, sender, name, *arguments):
        self.net.send(sender, getattr(self.calls, name)(self.terms, *arguments))
        return self

    def assign(self, price_wei=PRICE):
        return self.send(self.requester, "assign", self.trainer, price_wei)

    def accept(self):
        return self.send(self.trainer, "accept", self.task.price_wei, self.bond_wei)

    def commit_window(self):
        return self.send(self.trainer, "commit_window", len(self.task.windows), keccak(b"window"))

    def commit(self, steps_done=None):
        steps_done = self.terms.steps if steps_done is None else steps_done
        commitment = Commitment(keccak(b"log"), keccak(b"adapter"), steps_done)
        return self.send(self.trainer, "commit", commitment)

    def train(self, steps_done=None):
        """Go as far as the first votes."""
        return self.assign().accept().commit(steps_done).keep()

    def commit_vote(self, share, ballot):
        holder = self.holders[share]
        commitment = ballot_commitment(self.id, share, self.check.round, holder, ballot, SALT)
        return self.send(holder, "commit_vote", share, commitment)

    def reveal_vote(self, share, ballot):
        return self.send(self.holders[share], "reveal_vote", share, ballot, SALT)

    def vote(self, *ballots):
        """Cast one round's ballots, in the order of its shares. The last one fills the rest."""
        voting = [at for at, share in enumerate(self.check.shares) if share.is_voting]
        moves = dict(zip(voting, _filled(ballots, voting), strict=True))
        cast = {share: move for share, move in moves.items() if move not in (ABSENT, ABSTAINS)}
        for share, move in moves.items():
            if move == ABSTAINS:
                self.send(self.holders[share], "abstain_from_share", share)
            elif move != ABSENT:
                self.commit_vote(share, move)
        if ABSENT in moves.values():
            self.expire()
        for share, ballot in cast.items():
            self.reveal_vote(share, ballot)
        return self.draw_seats()

    def draw_seats(self):
        return self.keep() if self.check.phase == CourtPhase.DRAWING else self

    def dispute(self, claimant, kind, shares=(), claim=FORGED_STEP):
        return self.send(claimant, "dispute", len(self.check.disputes), kind, shares, claim)

    def commit_finding(self, juror, finding, witness=WITNESS):
        holder, number = self.case.jurors[juror].holder, len(self.check.disputes)
        commitment = finding_commitment(self.id, number, holder, finding, witness, SALT)
        return self.send(holder, "commit_finding", juror, commitment)

    def reveal_finding(self, juror, finding, witness=WITNESS):
        holder = self.case.jurors[juror].holder
        return self.send(holder, "reveal_finding", juror, finding, witness, SALT)

    def batch(self):
        """The jurors whose findings are due, once they have been drawn."""
        if self.case.phase == JuryPhase.DRAWING:
            self.keep()
        return [at for at, x in enumerate(self.case.jurors) if not x.is_gone and not x.finding]

    def find(self, *findings, witnesses=(WITNESS,)):
        """Cast one batch's findings, as `vote` does."""
        batch = self.batch()
        moves = zip(batch, _filled(findings, batch), _filled(witnesses, batch), strict=True)
        cast = []
        for juror, move, witness in moves:
            if move == ABSTAINS:
                self.send(self.case.jurors[juror].holder, "abstain_from_jury", juror)
            elif move != ABSENT:
                self.commit_finding(juror, move, witness)
                cast.append((juror, move, witness))
        if ABSENT in findings:
            self.expire()
        for each in cast:
            self.reveal_finding(*each)
        self.batch()
        return self

    def judge(self, finding, by_holder=()):
        """Have the remaining jurors find alike, but for those named, and act on their decision."""
        while batch := self.batch():
            holders = (self.case.jurors[juror].holder for juror in batch)
            self.find(*(dict(by_holder).get(holder, finding) for holder in holders))
        return self.keep().draw_seats()

    def waive(self, party):
        return self.send(party, "waive", len(self.check.disputes))

    def settle(self):
        if self.check.phase == CourtPhase.FINAL:
            return self.keep()
        self.waive(self.requester)
        return self if self.task.outcome else self.waive(self.trainer)

    def keep(self):
        """Make the call that is due, as an outsider."""
        if due_call(self.task, self.net.chain.head) is None:
            self.net.chain.mine()
        return self.send(self.net.outsider, "keep", due_call(self.task, self.net.chain.head))

    def lapse(self):
        self.net.skip_past(running_timer(self.task).deadline)
        return self.keep()

    def expire(self):
        """Let a deadline pass, and then its notice."""
        return self.lapse().lapse()


def _filled(moves, places):
    return [*moves, *[moves[-1]] * len(places)][: len(places)]
