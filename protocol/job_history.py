"""A job's history: which tasks made each round's adapter, and why others did not."""

from collections import defaultdict
from collections.abc import Sequence
from enum import StrEnum
from typing import Annotated

from msgspec import Meta

from protocol.codec import Hash, Record
from protocol.job_plan import JobPlan, Round, Slot
from protocol.ledger import Task
from protocol.open_recipe import as_trained
from protocol.task import Spec
from protocol.v2.state import TaskV2
from protocol.versions import AnyTask
from protocol.votes import Verdict

_NEVER_TRAINED = (Verdict.CANCELLED, Verdict.EXPIRED)


class TaskReceipt(Record, frozen=True):
    """One task of a job: its spec, its state on chain, and its verifiers' signed reports."""

    spec: Spec
    state: Task  # As the chain's events give it.
    reports: tuple[bytes, ...]  # The verifiers' signed `Report`s.

    @property
    def steps_done(self) -> int:
        return self.state.commitment.steps_done if self.state.commitment else 0


class TaskReceiptV2(Record, frozen=True):
    """The same for a task of version 2."""

    spec: Spec
    state: TaskV2
    reports: tuple[bytes, ...]  # The seats' signed `ShareReport`s.
    pool_seats: Annotated[int, Meta(ge=0, lt=2**32)] = 0  # That could be drawn for it.
    # Together they give the commitment's root, and so show which moments the task handed on.
    last_window_root: Hash | None = None
    moments_hash: Hash | None = None

    @property
    def steps_done(self) -> int:
        return self.state.commitment.steps_done if self.state.commitment else 0


AnyTaskReceipt = TaskReceipt | TaskReceiptV2


def task_receipt(spec: Spec, state: AnyTask) -> AnyTaskReceipt:
    if isinstance(state, TaskV2):
        return TaskReceiptV2(spec, state, ())
    return TaskReceipt(spec, state, ())


class SlotStatus(StrEnum):
    """What became of one trainer's slot in one round."""

    USED = "used"
    UNDER_WAY = "under way"
    LATE = "late"
    DIVERGED = "diverged"
    REJECTED = "rejected"
    UNTRAINED = "untrained"


class JobHistory:
    """A job's plan, with its tasks in the order that they were posted, and its finished rounds."""

    def __init__(
        self, plan: JobPlan, tasks: Sequence[AnyTaskReceipt], rounds: Sequence[Round]
    ) -> None:
        self.plan = plan
        self.tasks = tasks
        self.rounds = rounds
        self._by_id = {task.state.id: task for task in tasks}
        self._by_slot: defaultdict[Slot, list[AnyTaskReceipt]] = defaultdict(list)
        for task in tasks:
            self._by_slot[plan.slot_of(task.spec)].append(task)

    def tasks_in(self, slot: Slot) -> list[AnyTaskReceipt]:
        """Return the slot's first task and any that replaced it, oldest first."""
        return self._by_slot.get(slot, [])

    def used(self, round_: int) -> list[AnyTaskReceipt]:
        """Return the tasks that made the round's adapter.

        One may be missing, since a reorg can take a task off the chain for a while.
        """
        return [self._by_id[each] for each in self.rounds[round_].tasks if each in self._by_id]

    def last_used(self, slot: Slot) -> AnyTaskReceipt | None:
        """Return the shard's latest task that went into the adapter before this slot's round."""
        rounds = reversed(range(min(slot.round, len(self.rounds))))
        used = (task for round_ in rounds for task in self.used(round_))
        return next((x for x in used if self.plan.slot_of(x.spec).shard == slot.shard), None)

    @property
    def last(self) -> AnyTaskReceipt | None:
        """The task that gave the adapter, or one of those. With no adapter, the latest."""
        used = self.used(-1) if self.rounds else []
        return next(iter(used or self.tasks[-1:]), None)

    @property
    def audited(self) -> list[tuple[Spec, int]]:
        """Each task that went into the adapter, as it was sampled, with the steps that it did."""
        tasks = (task for round_ in range(len(self.rounds)) for task in self.used(round_))
        return [
            (
                task.spec
                if task.spec.version == 2
                else as_trained(task.spec, task.state.commitment),
                task.steps_done,
            )
            for task in tasks
            if task.state.commitment
        ]

    def steps_after(self, round_: int) -> int:
        return max((x.spec.first_step + x.steps_done for x in self.used(round_)), default=0)

    @property
    def steps_done(self) -> int:
        return self.steps_after(-1) if self.rounds else 0

    @property
    def has_diverged(self) -> bool:
        return bool(self.rounds) and any(task.state.has_diverged for task in self.used(-1))

    @property
    def is_complete(self) -> bool:
        """Whether every round has ended.

        A job of one task has done all that it can, even if that task diverged.
        """
        is_cut_short = self.has_diverged and self.plan.tasks > 1
        return len(self.rounds) == self.plan.rounds and not is_cut_short

    def status(self, slot: Slot, *, is_live: bool = False) -> SlotStatus:
        """Return what became of the slot. `is_live` says that the job is still running."""
        is_closed = slot.round < len(self.rounds) or not is_live
        posted = self.tasks_in(slot)
        if slot.round < len(self.rounds) and posted and posted[-1] in self.used(slot.round):
            return SlotStatus.USED
        if not is_closed:
            return SlotStatus.UNDER_WAY
        worked = [task for task in posted if task.state.outcome not in _NEVER_TRAINED]
        if not worked:
            return SlotStatus.UNTRAINED
        if worked[-1].state.outcome not in (None, Verdict.ACCEPTED):
            return SlotStatus.REJECTED
        return SlotStatus.DIVERGED if worked[-1].state.has_diverged else SlotStatus.LATE

    def failed_trainers(self, slot: Slot) -> list[tuple[str, str]]:
        """List the trainers that took the slot and failed, each with its lapse or its verdict."""
        failures = []
        for task in (each.state for each in self.tasks_in(slot)):
            lapses = (each for each in task.attempts if each.lapse.was_bonded)
            failures += [(each.trainer, each.lapse.name.lower()) for each in lapses]
            if (
                task.trainer
                and task.outcome
                and task.outcome not in (Verdict.ACCEPTED, *_NEVER_TRAINED)
            ):
                failures.append((task.trainer, task.outcome.name.lower()))
        return failures
