"""Who may still train one slot of a job."""

from collections import Counter, defaultdict
from collections.abc import Mapping

from node.chain.state import ChainState
from node.jobs.records import Job
from protocol.job_plan import Slot
from protocol.ledger import Lapse, Phase
from protocol.rules import TRAINERS
from protocol.versions import AnyTask
from protocol.votes import Verdict

# Assignments that were never taken up cost only gas and time, so they have limits of their own.
MAX_IGNORED = 2
MAX_DECLINED = 32  # A sought-after trainer declines all but one of those that queue for it.
MAX_LATE = 3  # In a row. One long hitch can make a quick trainer late twice.
MAX_WITHDRAWALS = 4  # In a job of several tasks, and two in any one.
# With no quorum, it was the verifiers who failed.
_BLAMELESS = (None, Verdict.ACCEPTED, Verdict.UNDECIDED, Verdict.CANCELLED, Verdict.EXPIRED)


class Eligibility:
    """The trainers that one slot may hire. Whoever has had one shard never gets another."""

    def __init__(self, job: Job, state: ChainState, slot: Slot) -> None:
        self._job = job
        self._state = state
        self._barred = set(job.options.denied_trainers)
        self._holders: set[str] = set()
        self._elsewhere: set[str] = set()
        self._rivals: list[AnyTask] = []
        tries: list[AnyTask] = []
        withdrawals = Counter[str]()
        lateness: defaultdict[str, list[bool]] = defaultdict(list)
        for posting in job.postings:
            if (task := state.tasks.get(posting.task)) is None:
                continue
            round_, shard = job.plan.slot_of(posting.spec)
            if (round_, shard) == slot:
                tries.append(task)
            self._barred |= {task.terms.requester, *_failed(job, task)}
            withdrawals.update(x.trainer for x in task.attempts if x.lapse == Lapse.WITHDREW)
            if job.plan.trainers == 1:
                continue
            bonded = {each.trainer for each in task.attempts if each.lapse.was_bonded}
            if task.trainer and (task.phase == Phase.TRAINING or task.commitment):
                bonded.add(task.trainer)
                lateness[task.trainer].append(_was_late(job, round_, task))
            elif shard != slot.shard and task.outcome is None:
                self._rivals.append(task)
            (self._holders if shard == slot.shard else self._elsewhere).update(bonded)
        self._barred |= _unwilling(tries)
        self._barred |= {who for who, count in withdrawals.items() if count >= MAX_WITHDRAWALS}
        # Late work is paid for and never merged.
        self._barred |= {who for who, late in lateness.items() if sum(late[-MAX_LATE:]) == MAX_LATE}

    def takes_bids_from(self, trainer: str) -> bool:
        return trainer not in self._barred and trainer in (
            self._job.options.allowed_trainers or [trainer]
        )

    def admits(self, trainer: str) -> bool:
        return self.takes_bids_from(trainer) and trainer not in self._elsewhere

    def staked(self) -> set[str]:
        return set(filter(self.admits, self._state.pool(TRAINERS)))

    def holders(self) -> set[str]:
        """The staked trainers that have this shard's rows already."""
        return self.staked() & self._holders

    def has_holder(self) -> bool:
        """Whether a trainer has this shard's rows, even one that is unstaked while it restarts."""
        return any(map(self.admits, self._holders))

    def chosen_elsewhere(self, assigning: Mapping[bytes, str]) -> set[str | None]:
        """The trainers that another shard has chosen, and that may yet decline it."""
        return {assigning.get(task.id, task.trainer) for task in self._rivals}


def _unwilling(tries: list[AnyTask]) -> set[str]:
    lapses = Counter((each.trainer, each.lapse) for task in tries for each in task.attempts)
    limits = {Lapse.NOT_ACCEPTED: MAX_IGNORED, Lapse.DECLINED: MAX_DECLINED}
    return {who for (who, how), count in lapses.items() if how in limits and count >= limits[how]}


def _failed(job: Job, task: AnyTask) -> set[str]:
    lapses = Counter((each.trainer, each.lapse) for each in task.attempts if each.lapse.was_bonded)
    # A requester's own outage makes every trainer withdraw, which must not end a long job.
    excused = {Lapse.WITHDREW: 1} if job.plan.tasks > 1 else {}
    failed = {who for (who, how), count in lapses.items() if count > excused.get(how, 0)}
    if task.trainer and task.outcome not in _BLAMELESS:
        failed.add(task.trainer)
    return failed


def _was_late(job: Job, round_: int, task: AnyTask) -> bool:
    is_left_out = round_ < len(job.rounds) and task.id not in job.rounds[round_].tasks
    return is_left_out and task.outcome in (None, Verdict.ACCEPTED) and not task.has_diverged
