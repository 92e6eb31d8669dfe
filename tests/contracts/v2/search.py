"""A seeded search for moves by which a coalition gains at the cost of an honest party.

The coalition holds one seat fewer than the margin, so it can never win a jury by luck. Honest
parties are slow, but act before a notice runs out. Now and then everyone is away for a day.
"""

import random
from collections import Counter
from contextlib import suppress

from contracts.rpc import RevertedError
from protocol.ledger import Phase, Purpose
from protocol.v2.deadlines import running_timer
from protocol.v2.terms import most_fees_wei
from protocol.v2.votes import ClaimKind, JuryOutcome
from protocol.votes import Verdict
from tests.adversaries.coalition import Coalition
from tests.contracts.network import POOL, STAKE
from tests.contracts.v2.honest import MEASURED, Facts, HonestParties
from tests.contracts.v2.job import FLAT_FEE, FULL_BONUS, PRICE, Job

TURNS = 150
_HONEST_ARE_SLOW_FOR = 12  # Turns. Each takes at most a second, which is well within a notice.
_TERMS = [
    {},
    {"seats": 5, "windows": 2},
    {"audited": False, "witness_tolerance": 50},
    {"check_s": 300, "jury_s": 300, "dispute_s": 145, "train_s": 400},
    {"claim_fee_wei": STAKE // 64 - FLAT_FEE},
]


def search(net, seeds):
    """Run one episode for each seed, and count what happened in them."""
    seen = Counter()
    with net.rewound():
        parties = net.peer("coalition's requester"), net.seated_trainer("coalition's trainer")
        for seed in seeds:
            with net.rewound():
                episode = Episode(net, random.Random(seed), *parties)
                try:
                    episode.run()
                except (AssertionError, RevertedError) as error:
                    error.add_note(f"In the episode of seed {seed}.")
                    raise
                seen += episode.summary()
    return seen


class Episode:
    def __init__(self, net, chance, requester, trainer):
        self.net, self.chance = net, chance
        seats = chance.sample(net.verifiers, net.rules.margin - 1)
        self.coalition = Coalition(net, chance, requester, trainer, seats)
        self.honest = HonestParties(self.coalition.accounts)
        self.tasks = []
        for _ in range(chance.choice([1, 1, 2])):
            parties = {
                "requester": chance.choice([requester, net.requester]),
                "trainer": chance.choice([trainer, net.trainer]),
            }
            job = Job(net, **parties, **chance.choice(_TERMS))
            is_forged = job.trainer == trainer and chance.random() < 0.5
            self.tasks.append(Facts(job, chance.randrange(job.terms.seats) if is_forged else None))

    def run(self):
        for turn in range(1, TURNS):
            if not self._open():
                break
            self._take_a_turn()
            if turn % _HONEST_ARE_SLOW_FOR == 0:
                self._catch_up()
        for _ in range(200):  # The coalition falls silent.
            if not self._open():
                break
            self._catch_up()
            self._pass_a_deadline()
        assert not self._open(), "a task never closes"
        self._check()

    def summary(self):
        seen = Counter(judgement.name for _, judgement in self.net.penalties)
        for facts in self.tasks:
            task = facts.job.task
            seen[task.outcome.name] += 1
            for case in task.check.disputes if task.check else ():
                seen[f"{case.kind.name} {case.outcome.name}"] += 1
        return seen

    def _open(self):
        return [facts for facts in self.tasks if facts.job.task.phase != Phase.CLOSED]

    def _take_a_turn(self):
        facts, roll = self.chance.choice(self._open()), self.chance.random()
        if roll < 0.6:
            with suppress(RevertedError):
                self.coalition.move(facts)
        elif roll < 0.95:
            self.net.chain.mine()
            if moves := self.honest.moves(facts):
                self.chance.choice(moves)()
        elif facts.job.check is None and facts.job.task.phase != Phase.TRAINING:
            return  # An offer that lapses only ends the episode early.
        elif roll < 0.99:
            self._pass_a_deadline()
        else:
            self.net.chain.mine(300, 86400)

    def _catch_up(self):
        for _ in range(2000):
            moves = [move for facts in self._open() for move in self.honest.moves(facts)]
            if not moves:
                return
            moves[0]()
        raise AssertionError("the honest parties never rest")

    def _pass_a_deadline(self):
        if any(timer.is_extended for timer in self._timers()):
            self._catch_up()
        if timers := self._timers():
            self.net.skip_past(min(timer.deadline for timer in timers))
        else:
            self.net.chain.mine()

    def _timers(self):
        return [timer for facts in self._open() if (timer := running_timer(facts.job.task))]

    def _check(self):
        net = self.net
        net.assert_solvent()
        for facts in self.tasks:
            job = facts.job
            if job.trainer not in self.coalition.accounts:
                _check_trainer(job)
            if job.requester not in self.coalition.accounts:
                self._check_requester(facts)
        for seat in net.verifiers:
            if seat not in self.coalition.accounts:
                assert (net.stakes[POOL, seat], net.is_seated(seat)) == (STAKE, True)
                assert all(facts.job.profit(seat) >= 0 for facts in self.tasks)
            if net.is_seated(seat):
                net.send(seat, net.calls.leave(POOL))
        net.chain.mine(1, net.rules.unbond_s)
        for seat in net.verifiers:
            if net.stakes[POOL, seat]:
                net.send(seat, net.calls.unstake(POOL))

    def _check_requester(self, facts):
        job, accounts = facts.job, self.coalition.accounts
        loss_wei = -job.profit(job.requester) - _jurors_gas_wei(job, ClaimKind.MISSING_ROWS)
        if job.task.outcome not in (Verdict.ACCEPTED, Verdict.UNHELPFUL):
            assert loss_wei <= 0
            return
        # A share that only colluders saw is the stated chance that a sample misses.
        if facts.forged_share is not None:
            assert job.holders[facts.forged_share] in accounts
        assert facts.has_adapter()
        unchecked = any(
            share.ballot != MEASURED and job.holders[(at + 1) % job.terms.seats] in accounts
            for at, share in enumerate(job.check.shares)
        )
        bonus_wei = FULL_BONUS if unchecked else PRICE // 8
        assert loss_wei <= PRICE + bonus_wei + most_fees_wei(job.terms)


def _jurors_gas_wei(job, kind):
    """A party repays the gas of the juries that find its files: 1 wei each, with no base fee."""
    cases = [case for case in job.check.disputes if case.kind == kind] if job.check else []
    return sum(len(case.jurors) for case in cases if case.outcome != JuryOutcome.HUNG)


def _check_trainer(job):
    assert job.profit(job.trainer) + _jurors_gas_wei(job, ClaimKind.MISSING_EVIDENCE) >= 0
    if job.task.commitment:
        earned = (each for each in job.task.payments if each.purpose <= Purpose.BONUS)
        assert sum(each.amount_wei for each in earned) >= PRICE + PRICE // 8
        assert "burn" not in job.payments
