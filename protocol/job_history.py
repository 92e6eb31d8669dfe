"""What a job's tasks add up to: which of them made each round's adapter, and why others did not."""

from collections import defaultdict
from collections.abc import Sequence
from enum import StrEnum

from protocol.codec import Record
from protocol.job_plan import JobPlan, Round, Slot
from protocol.ledger import Task
from protocol.open_recipe import as_trained
from protocol.task import Spec
from protocol.votes import Verdict

_NOBODYS_WORK = (Verdict.CANCELLED, Verdict.EXPIRED)


class TaskReceipt(Record, frozen=True):
    spec: Spec
    state: Task  # As the chain's events give it.
    reports: tuple[bytes, ...]  # The verifiers' signed `Report`s.

    @property
    def steps_done(self) -> int:
        return self.state.commitment.steps_done if self.state.commitment else 0


class SlotStatus(StrEnum):
    """Of one trainer's place in one round."""

    USED = "used"
    UNDER_WAY = "under way"
    LATE = "late"
    DIVERGED = "diverged"
    REJECTED = "rejected"
    UNTRAINED = "untrained"


class JobHistory:
    def __init__(
        self, plan: JobPlan, parts: Sequence[TaskReceipt], rounds: Sequence[Round]
    ) -> None:
        """`parts` are in the order that they were posted."""
        self.plan = plan
        self.tasks = parts
        self.rounds = rounds
        self._by_id = {part.state.id: part for part in parts}
        self._tries: defaultdict[Slot, list[TaskReceipt]] = defaultdict(list)
        for part in parts:
            self._tries[plan.slot_of(part.spec)].append(part)

    def tasks_in(self, place: Slot) -> list[TaskReceipt]:
        return self._tries.get(place, [])

    def used(self, round_: int) -> list[TaskReceipt]:
        """A reorg can take a task off the chain for a while."""
        return [self._by_id[task] for task in self.rounds[round_].tasks if task in self._by_id]

    @property
    def last(self) -> TaskReceipt | None:
        """The task that gave the adapter, or one of those. With no adapter, the latest."""
        used = self.used(-1) if self.rounds else []
        return next(iter(used or self.tasks[-1:]), None)

    @property
    def audited(self) -> list[tuple[Spec, int]]:
        """Each task that went into the adapter, as it was trained, with the steps that it did."""
        parts = (part for round_ in range(len(self.rounds)) for part in self.used(round_))
        return [
            (as_trained(part.spec, part.state.commitment), part.steps_done)
            for part in parts
            if part.state.commitment
        ]

    def steps_after(self, round_: int) -> int:
        return max((x.spec.first_step + x.steps_done for x in self.used(round_)), default=0)

    @property
    def steps_done(self) -> int:
        return self.steps_after(-1) if self.rounds else 0

    @property
    def has_diverged(self) -> bool:
        return bool(self.rounds) and any(part.state.has_diverged for part in self.used(-1))

    @property
    def is_complete(self) -> bool:
        """A job of one task has done all that it can, even if that diverged."""
        is_cut_short = self.has_diverged and self.plan.tasks > 1
        return len(self.rounds) == self.plan.rounds and not is_cut_short

    def status(self, place: Slot, *, is_live: bool = False) -> SlotStatus:
        is_closed = place.round < len(self.rounds) or not is_live
        tries = self.tasks_in(place)
        if place.round < len(self.rounds) and tries and tries[-1] in self.used(place.round):
            return SlotStatus.USED
        if not is_closed:
            return SlotStatus.UNDER_WAY
        worked = [part for part in tries if part.state.outcome not in _NOBODYS_WORK]
        if not worked:
            return SlotStatus.UNTRAINED
        if worked[-1].state.outcome not in (None, Verdict.ACCEPTED):
            return SlotStatus.REJECTED
        return SlotStatus.DIVERGED if worked[-1].state.has_diverged else SlotStatus.LATE

    def failed_trainers(self, place: Slot) -> list[tuple[str, str]]:
        """The trainers that took the place on and failed, each with its lapse or its verdict."""
        failures = []
        for task in (part.state for part in self.tasks_in(place)):
            lapses = (each for each in task.attempts if each.lapse.was_bonded)
            failures += [(each.trainer, each.lapse.name.lower()) for each in lapses]
            if (
                task.trainer
                and task.outcome
                and task.outcome not in (Verdict.ACCEPTED, *_NOBODYS_WORK)
            ):
                failures.append((task.trainer, task.outcome.name.lower()))
        return failures
