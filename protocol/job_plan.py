"""How a job is cut into ordinary tasks: rounds one after another, and in each a task a trainer.

A long job has one trainer a round, a collaborative one has several, and a plain one is one task.
"""

from typing import Annotated, NamedTuple

from msgspec import Meta
from msgspec.structs import replace

from protocol.codec import Hash, Record
from protocol.sampling import MIN_AUDIT_STEPS
from protocol.task import (
    MAX_SHARDS,
    MAX_STEPS,
    AuditMode,
    Origin,
    Shard,
    Spec,
    StartMoments,
    max_shards,
)

MAX_TASKS = 1024  # Not counting those that replace a failure.


def even_window(steps: int, longest: int) -> int:
    """Return the length of the fewest windows of one size that hold so many steps."""
    return -(-steps // -(-steps // longest))


class Slot(NamedTuple):
    """One trainer's position in a job. A task that fails is replaced by another in its slot."""

    round: int
    shard: int


class JobPlan(Record, frozen=True):
    """A job's training, and its division into rounds and trainers."""

    whole: Spec  # One trainer's part, as if it were a single task.
    rounds: Annotated[int, Meta(ge=1, le=MAX_TASKS)] = 1
    trainers: Annotated[int, Meta(ge=1, le=MAX_SHARDS)] = 1

    def __post_init__(self) -> None:
        whole = self.whole
        if whole.steps != whole.recipe.total_steps or whole.shard or whole.reposts:
            raise ValueError("the whole is itself a part")
        if self.rounds > whole.steps:
            raise ValueError("more rounds than steps")
        if self.trainers > max_shards(whole.data):
            raise ValueError("too few rows for so many trainers")
        if self.tasks > MAX_TASKS or self.trainers * whole.steps > MAX_STEPS:
            raise ValueError(f"more than {MAX_TASKS:,} tasks, or {MAX_STEPS:,} steps in all")
        if whole.bounds and self.tasks > 1:
            raise ValueError("an open recipe cannot be cut into tasks")

    @property
    def tasks(self) -> int:
        return self.rounds * self.trainers

    def steps_of(self, round_: int) -> range:
        return range(*(self.whole.steps * at // self.rounds for at in (round_, round_ + 1)))

    def task_spec(
        self,
        round_: int,
        shard: int = 0,
        start: bytes | None = None,
        origin: Origin | None = None,
        moments: StartMoments | None = None,
    ) -> Spec:
        """Return the spec for one trainer in one round. `start` is the last round's adapter."""
        whole, steps = self.whole, self.steps_of(round_)
        checked = whole.audit.steps * (round_ + 1) // self.rounds
        checked -= whole.audit.steps * round_ // self.rounds
        if whole.audit.mode == AuditMode.SAMPLE and self.rounds > 1:
            checked = min(len(steps), max(MIN_AUDIT_STEPS, checked))
        audit = replace(whole.audit, steps=checked, groups=min(whole.audit.groups, len(steps)))
        if whole.version == 2:
            audit = replace(audit, window_steps=even_window(len(steps), whole.window_steps))
        return replace(
            whole,
            steps=len(steps),
            first_step=steps.start,
            audit=audit,
            start_moments=moments,
            gives_moments=(whole.version == 2 and round_ + 1 < self.rounds) or None,
            start_adapter=start or whole.start_adapter,
            origin=whole.origin or origin,
            shard=Shard(shard, self.trainers) if self.trainers > 1 else None,
        )

    def round_specs(self) -> list[Spec]:
        """Return one trainer's spec for each round, to work out sizes and prices.

        They do not name their start adapters.
        """
        return [self.task_spec(round_) for round_ in range(self.rounds)]

    def slot_of(self, spec: Spec) -> Slot:
        round_ = ((spec.first_step + 1) * self.rounds - 1) // self.whole.steps
        return Slot(round_, spec.shard.index if spec.shard else 0)


class Round(Record, frozen=True):
    """A round that has ended with an adapter, which is a checkpoint of the job."""

    tasks: Annotated[tuple[Hash, ...], Meta(min_length=1, max_length=MAX_SHARDS)]  # By shard.
    adapter: Hash  # The one task's, or the merge of them all.
