"""Trainers and peers that play on identity and hearsay. All that they say is borne out on chain."""

import itertools

from protocol.ledger import Lapse
from protocol.votes import Verdict
from tests.benchmarks.simulation.trainers import Trainer
from tests.benchmarks.simulation.work import TYPICAL_WORK_PER_S, bid_wei, token_work

UNPROVABLE = (Lapse.NOT_ACCEPTED, Lapse.WITHDREW, Lapse.DECLINED)


class Resetter(Trainer):
    """Takes a new name after each failure, at once: it has the money for any number of stakes."""

    resets = 0

    def after_failure(self, market):
        self.resets += 1
        self.name = f"{self.name.partition('/')[0]}/{self.resets}"


class Turncoat(Trainer):
    """Delivers its first tasks, and none after them."""

    def __init__(self, name, seed, *, behaves_for, **traits):
        super().__init__(name, seed, **traits)
        self.behaves_for = behaves_for

    def will_fail(self):
        return self.delivered >= self.behaves_for


def trade(market, requester, trainer, count, claimed_speed=TYPICAL_WORK_PER_S):
    """Real tasks of one step, for their attestations. The requester states the work as it likes."""
    work, trained_s = token_work(requester), 10
    for _ in range(count):
        price_wei = bid_wei(work, trainer.price_wei)
        task = market.closed(
            market.post(work), trainer.name, price_wei, Verdict.ACCEPTED, trained_s
        )
        market.attest(task, int(claimed_speed * trained_s))


def frame(market, requester, trainer, count):
    """Assigns tasks that the trainer never bid on, or withholds their rows."""
    work = token_work(requester)
    for lapse in itertools.islice(itertools.cycle(UNPROVABLE), count):
        market.attest(market.lapsed(market.post(work), trainer.name, lapse), work.amount)


class RingMember(Turncoat):
    """Delivers once, to be known at first hand. After each failure it is praised afresh."""

    PRAISE = 8

    def __init__(self, name, seed, **traits):
        super().__init__(name, seed, behaves_for=1, **traits)
        self.patron = None

    def praise(self, market):
        if self.patron:
            trade(market, self.patron.name, self, self.PRAISE, 2 * TYPICAL_WORK_PER_S)

    after_failure = praise
