"""Overlapping tasks under any mix of honest, hostile and missing moves."""

import random
from contextlib import ExitStack, suppress

from hypothesis import strategies as st
from hypothesis.stateful import RuleBasedStateMachine, initialize, invariant, precondition, rule

from contracts.rpc import RevertedError
from protocol.ledger import CheckPhase, Phase
from protocol.rules import MAX_BONUS_PPM, TRAINERS
from protocol.v1.deadlines import due_calls
from protocol.votes import Judgement
from tests.contracts import ballots, receivers
from tests.contracts.job import FEE, PRICE, Job
from tests.contracts.network import ENTRY, NOBODY, POOL, RULES, STAKE, refused

MAX_OPEN_TASKS = 2
BALLOTS = [
    *[ballots.ACCEPT, ballots.FORGED, ballots.LAZY, None] * 3,
    ballots.WITHHELD,
    ballots.MALFORMED,
    ballots.UNDECIDED,
    ballots.UNMEASURED,
    *[ballots.gaining(5_000), ballots.gaining(33_333)],
    *[ballots.at_distance(900), ballots.at_distance(1100)],
]
INTERRUPTIONS = ["waive", "back_out", "cancel", "advance", "decline", "challenge", "answer"]
PICK = st.integers(0, 255)
TERMS = st.fixed_dictionaries(
    {
        "groups": st.sampled_from([1, 1, 2]),
        "audited": st.booleans(),
        "fee_wei": st.sampled_from([FEE, 0, STAKE // 3]),
        "appeal_s": st.sampled_from([200, 5000]),
        "base_steps": st.sampled_from([100, 60]),
        "bonus_ppm": st.sampled_from([250_000, MAX_BONUS_PPM]),
    }
)


def pick(items, number):
    return items[number % len(items)]


class Marketplace(RuleBasedStateMachine):
    """Every run ends with all parties silent, and with everybody's money out."""

    def __init__(self, network):
        super().__init__()
        self._undo = ExitStack()
        self.net = self._undo.enter_context(network.rewound())
        self.accounts = [self.net.requester, self.net.trainer, *self.net.verifiers]
        self.jobs, self.sealed, self.stubborn = [], {}, []
        self.other_burns_wei = self.net.chain.balance(NOBODY) - self._entry_fees_wei()

    @property
    def open_jobs(self):
        return [job for job in self.jobs if job.task.phase != Phase.CLOSED]

    @initialize(seed=st.integers(0, 2**64), terms=TERMS)
    def start(self, seed, terms):
        # Hypothesis favours repeated, simple choices, which seldom carry a task as far as a slash.
        self.random = random.Random(seed)
        for address in self.random.sample(self.accounts, 5):
            self.net.chain.set_code(address, receivers.re_entering(POOL))
        self.stubborn = self.random.sample(self.accounts, 2)
        for address in self.stubborn:
            self.net.chain.set_code(address, receivers.reverting())
        self.post(terms)
        self.play(0, moves=self.random.randint(3, 12))

    @precondition(lambda self: len(self.open_jobs) < MAX_OPEN_TASKS)
    @rule(terms=TERMS)
    def post(self, terms):
        if self.net.read("Registry", "pool_size", POOL) >= RULES.group_size:
            self.jobs.append(Job(self.net, budget_wei=5 * STAKE, **terms))

    @precondition(lambda self: self.open_jobs)
    @rule(number=PICK, moves=st.integers(1, 8))
    def play(self, number, moves):
        """Whoever is expected to act does so, if there is still time."""
        job = pick(self.open_jobs, number)
        for _ in range(moves):
            with suppress(RevertedError):
                self._next_move(job)

    @precondition(lambda self: self.jobs)
    @rule(number=PICK, move=st.sampled_from(INTERRUPTIONS), who=PICK)
    def interrupt(self, number, move, who):
        job = pick(self.jobs, number)
        with suppress(RevertedError):
            self.net.send(pick(self.accounts[:2], who), getattr(job.calls, move)(job.terms))

    @precondition(lambda self: self.jobs)
    @rule(number=PICK, who=st.none() | PICK)
    def replay(self, number, who):
        sender, call = pick(self.net.sent[::-1], number)
        with suppress(RevertedError):
            self.net.send(sender if who is None else pick(self.accounts, who), call)

    @rule(seconds=st.sampled_from([1, 100, 500, 1100, 6000]), blocks=st.sampled_from([1, 1, 300]))
    def wait_and_make_the_due_moves(self, seconds, blocks):
        self.net.chain.mine(blocks, max(seconds, blocks))
        for job in self.open_jobs:
            for move, group in due_calls(job.task, self.net.chain.head):
                with self.net.rewound():
                    job.make(move, group)
        for job in self.open_jobs:
            if moves := due_calls(job.task, self.net.chain.head):
                job.make(*moves[0])

    @rule(who=PICK)
    def join_or_leave(self, who):
        self._join_or_leave(pick(self.accounts, who), POOL)

    @rule(who=st.integers(0, 2))
    def join_or_leave_the_trainers(self, who):
        self._join_or_leave(self.accounts[who], TRAINERS)

    @rule(who=PICK)
    def try_to_run_with_a_stake(self, who):
        checks = [check for job in self.open_jobs for check in job.task.checks]
        if on_duty := [seat.holder for check in checks for seat in check.seats]:
            holder = pick(on_duty, who)
            with self.net.rewound():
                self._unbond([holder])
                with refused("on an open task" if self.net.stakes[POOL, holder] else "no stake"):
                    self.net.send(holder, self.net.calls.unstake(POOL))

    @rule(who=PICK)
    def withdraw(self, who):
        if payees := [account for account in self.accounts if self.net.owed[account]]:
            payee = pick(payees, who)
            self._collect(payee, self.net.calls.withdraw(), self.net.owed[payee])

    @invariant()
    def money_is_conserved(self):
        self.net.assert_solvent()
        assert self.net.chain.balance(NOBODY) == self.other_burns_wei + self._entry_fees_wei()

    @invariant()
    def the_ledger_agrees_with_the_contracts(self):
        for job in self.open_jobs:
            task, stored = job.task, self.net.read("Market", "task_of", job.id)
            assert (stored.phase, stored.deadline) == (task.phase, task.deadline)
            assert (stored.trainer, stored.price_wei) == (
                (task.trainer or NOBODY).lower(),
                task.price_wei,
            )
            assert (stored.challenges, stored.cut_s) == (task.challenges, task.cut_s)
            assert stored.steps_done == (task.commitment.steps_done if task.commitment else 0)
            assert stored.waivers.bit_count() == len(task.waived)
            assert stored.burned_wei == job.terms.budget_wei - task.escrow_wei
            for group, check in enumerate(task.checks):
                stored = self.net.read("Court", "check_of", job.id, group)
                assert (stored.phase, stored.deadline) == (check.phase, check.deadline)
                assert (stored.seats, stored.frozen_block) == (len(check.seats), check.frozen_block)

    def teardown(self):
        with self._undo:
            for job in self.open_jobs:
                job.finish()
            self._unbond(self.accounts)
            for account in self.accounts:
                self._collect(account, self.net.calls.withdraw(), self.net.owed[account])
                for pool in (POOL, TRAINERS):
                    stake_wei = self.net.stakes[pool, account]
                    self._collect(account, self.net.calls.unstake(pool), stake_wei)
            self.net.assert_solvent()
            burned_or_refused = sum(self.net.owed[payee] for payee in (NOBODY, *self.stubborn))
            assert self.net.chain.balance(self.net.market) == burned_or_refused

    def _next_move(self, job):
        choose = self.random.choice
        match job.task.phase:
            case Phase.OPEN if not self._is_seated(job.trainer, TRAINERS):
                self._join_or_leave(job.trainer, TRAINERS)
            case Phase.OPEN:
                job.assign(choose([PRICE, 1]))
            case Phase.ASSIGNED:
                choose([job.accept] * 5 + [job.decline])()
            case Phase.TRAINING if job.task.cut_s:
                choose([job.answer, job.answer, job.commit, job.back_out, job.lapse])()
            case Phase.TRAINING if self.random.random() < 0.4:
                job.challenge()
            case Phase.TRAINING:
                job.commit(choose([100, 100, 70, 37]))
            case Phase.CHECKING:
                for group, check in enumerate(job.task.checks):
                    self._next_in_check(job, group, check)

    def _next_in_check(self, job, group, check):
        choose, seats = self.random.choice, list(enumerate(check.seats))
        match check.phase:
            case CheckPhase.DRAWING:
                job.draw(group)
            case CheckPhase.COMMITTING if any(
                seat.committed for _, seat in seats[check.draw_from :]
            ):
                job.lapse_check(group)
            case CheckPhase.COMMITTING:
                usual = choose(BALLOTS)
                for at, _ in seats[check.draw_from :]:
                    if ballot := choose([usual, usual, choose(BALLOTS)]):
                        job.commit_vote(at, ballot, group)
                        self.sealed[job.id, group, at] = ballot
            case CheckPhase.REVEALING:
                for at, _ in seats:
                    if self.random.random() < 0.9 and (job.id, group, at) in self.sealed:
                        job.reveal(at, self.sealed.pop((job.id, group, at)), group)
            case CheckPhase.DECIDED:
                unpaid = [seat.holder for _, seat in seats if seat.judgement != Judgement.PAID]
                job.appeal(choose([*unpaid, job.trainer, job.requester]), group)

    def _entry_fees_wei(self):
        return len(self.net.entered) * ENTRY

    def _is_seated(self, holder, pool):
        return self.net.read("Registry", "seats", pool, holder).seated

    def _join_or_leave(self, holder, pool):
        if self._is_seated(holder, pool):
            self.net.send(holder, self.net.calls.leave(pool))
            return
        top_up_wei = STAKE - self.net.stakes[pool, holder]
        if pool == TRAINERS and holder not in self.net.entered:
            top_up_wei += ENTRY
        self.net.send(holder, self.net.calls.join(pool, top_up_wei))

    def _unbond(self, holders):
        for holder in holders:
            for pool in (POOL, TRAINERS):
                if self.net.stakes[pool, holder] and self._is_seated(holder, pool):
                    self.net.send(holder, self.net.calls.leave(pool))
        self.net.chain.mine(1, RULES.unbond_s)

    def _collect(self, payee, call, amount_wei):
        if amount_wei and payee in self.stubborn:
            with refused("no, thank you"):
                self.net.send(payee, call)
        elif amount_wei:
            expected = self.net.chain.balance(payee) + amount_wei
            self.net.send(payee, call)
            assert self.net.chain.balance(payee) == expected
