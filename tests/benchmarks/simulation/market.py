"""Jobs from bid to verdict. Timeouts, exclusion and pay are the same under every policy."""

import heapq
import random
from dataclasses import dataclass, field

from msgspec.structs import replace

from protocol import pay
from protocol.attestations import attestations_due, evidence_of
from protocol.ledger import Attempt, Lapse, Phase, Task
from protocol.money import PPM
from protocol.scheduling import stall_timeout_s
from protocol.v1 import pay as pay_v1
from protocol.votes import Verdict
from tests.benchmarks.simulation.trainers import Fault, Trainer
from tests.benchmarks.simulation.work import RULES, STEPS, bid_wei, work_of

AT_A_TIME = 4
MAX_BONDED_ATTEMPTS = 10
_BIDDING_S = 2
_ANNOUNCE_S = 20
_FIRST_GAP_S = RULES.accept_s / 4  # What a requester assumes until it has heard a step.


@dataclass(frozen=True, slots=True)
class Hire:
    job: int
    trainer: Trainer
    price_wei: int
    seconds: float  # From the assignment until the requester knows how it ended.
    delivered: bool


@dataclass
class Report:
    """What became of one requester's jobs."""

    jobs: int = 0
    job_seconds: float = 0.0
    hires: list[Hire] = field(default_factory=list)

    @property
    def deliveries(self):
        return [hire for hire in self.hires if hire.delivered]

    @property
    def failures(self):
        return [hire for hire in self.hires if not hire.delivered]

    @property
    def failed_s(self):
        return sum(hire.seconds for hire in self.failures)


class Market:
    def __init__(self, trainers, seed):
        self.trainers = list(trainers)
        self.now = 0.0
        self.listeners = []  # The policies that gossip reaches.
        self.history = []  # All the evidence so far, for a node that joins late to pull.
        self._seed = seed
        self._posted = 0

    def resume_after(self, earlier):
        """Takes up an earlier market's clock and task ids, and leaves that one as it was."""
        self.now, self._posted = earlier.now, earlier._posted

    def run(self, policy, jobs, *, before_job=None, until=None):
        """One requester's jobs, a few at a time. Their sizes depend on the seed alone."""
        report, sizes = Report(), random.Random(f"{self._seed} {policy.me}")
        if policy not in self.listeners:
            self.listeners.append(policy)

        def slot():
            while report.jobs < jobs and not (until and until()):
                number, began = report.jobs, self.now
                report.jobs += 1
                if before_job:
                    before_job(number)
                yield from self._job(
                    policy, number, work_of(policy.me, sizes.choice(STEPS)), report
                )
                report.job_seconds += self.now - began

        waiting = [(self.now, at, slot()) for at in range(AT_A_TIME)]
        while waiting:
            self.now, at, process = heapq.heappop(waiting)
            if (delay_s := next(process, None)) is not None:
                heapq.heappush(waiting, (self.now + delay_s, at, process))
        return report

    def post(self, work):
        self._posted += 1
        return Task(self._posted.to_bytes(32), work.terms, 0, Phase.OPEN)

    def closed(self, task, trainer, price_wei, outcome, trained_s):
        return replace(
            task,
            phase=Phase.CLOSED,
            trainer=trainer,
            price_wei=price_wei,
            outcome=outcome,
            trained_s=int(trained_s),
            closed_at=int(self.now),
        )

    def lapsed(self, task, trainer, lapse):
        return replace(task, attempts=(*task.attempts, Attempt(trainer, lapse, int(self.now))))

    def attest(self, task, work):
        """Both parties gossip what they have to say of the task's latest attempt."""
        for author in filter(None, (task.terms.requester, task.trainer)):
            for attestation in list(attestations_due(task, author, work))[-1:]:
                evidence = evidence_of(attestation, author, task)
                self.history.append(evidence)
                for listener in self.listeners:
                    listener.hear(evidence)

    def _job(self, policy, number, work, report):
        task, excluded = self.post(work), set()
        while len(excluded) < MAX_BONDED_ATTEMPTS:
            trainer = yield from self._hire(policy, work, excluded)
            if trainer is None:
                return
            name, price_wei, began = trainer.name, bid_wei(work, trainer.price_wei), self.now
            fault = trainer.fault if trainer.will_fail() else None
            task = yield from self._attempt(task, work, trainer, price_wei, fault)
            report.hires.append(Hire(number, trainer, price_wei, self.now - began, not fault))
            self.attest(task, work.amount)
            if not fault:
                trainer.delivered += 1
                trainer.earned_wei += sum(
                    pay.earned_wei(work.terms, price_wei, work.spec.steps, PPM)
                )
                return
            trainer.failed += 1
            trainer.earned_wei -= pay_v1.bond_wei(work.terms, RULES, price_wei)
            trainer.after_failure(self)
            excluded.add(name)
            if task.phase == Phase.CLOSED:
                task = self.post(work)

    def _hire(self, policy, work, excluded):
        """Idle trainers bid. A policy may hold out for a busy one for half of the open phase."""
        opened = self.now
        yield _BIDDING_S
        while (waited_s := self.now - opened) <= RULES.open_s:
            eligible = [trainer for trainer in self.trainers if trainer.name not in excluded]
            idle = {trainer.name: trainer for trainer in eligible if not trainer.is_busy}
            bids = {name: bid_wei(work, trainer.price_wei) for name, trainer in idle.items()}
            may_wait = waited_s < RULES.open_s / 2
            busy = [trainer.name for trainer in eligible if trainer.is_busy and may_wait]
            if bids and (name := policy.pick(bids, busy, work, int(self.now))):
                return idle[name]
            yield _ANNOUNCE_S
        return None

    def _attempt(self, task, work, trainer, price_wei, fault):
        name, training_s = trainer.name, work.amount / trainer.work_per_s
        trainer.is_busy = True
        if fault == Fault.HOLD:
            yield work.terms.train_s
        elif fault == Fault.SILENCE:
            yield stall_timeout_s(RULES, _FIRST_GAP_S, 0) + RULES.accept_s
        elif fault == Fault.CRASH:
            silence_s = stall_timeout_s(RULES, training_s / work.spec.steps, 0)
            yield trainer.chance.random() * training_s + silence_s + RULES.accept_s
        else:
            yield training_s
        trainer.is_busy = False
        if fault not in (None, Fault.JUNK):
            return self.lapsed(
                task, name, Lapse.TIMED_OUT if fault == Fault.HOLD else Lapse.STALLED
            )
        # A rejected trainer does not waive its appeal.
        yield work.checking_s + (work.terms.appeal_s if fault else 0)
        outcome = Verdict.FORGED if fault else Verdict.ACCEPTED
        return self.closed(task, name, price_wei, outcome, training_s)
