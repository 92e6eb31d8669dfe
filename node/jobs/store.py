"""Jobs, their events and their votes in the home's database."""

import time
from collections import defaultdict
from typing import Any, TypeVar

import trio
from msgspec import Struct
from msgspec.structs import asdict, replace

from node.jobs.events import EventKind, JobEvent
from node.jobs.records import (
    Evaluation,
    Job,
    JobOptions,
    JobProgress,
    JobQuote,
    JobResult,
    JobState,
    Posting,
    PostingV2,
    ReplayInputs,
    TrainerChoice,
)
from node.store.database import Database
from node.worker.messages import Prompting
from protocol.codec import TaggedRecord, Wei
from protocol.errors import UserError
from protocol.job_plan import JobPlan, Round
from protocol.pay import Reward
from protocol.scheduling import Trials
from protocol.versions import AnyTask

R = TypeVar("R", bound=Struct)


class JobRow(TaggedRecord, frozen=True):
    """A job as it is stored: the fields of its four parts, side by side."""

    TAG = "Job"

    id: str
    state: JobState
    data_file: str
    model_folder: str
    shape: str
    notes: tuple[str, ...]
    transposed: bool
    recheck: bool
    course: JobPlan  # The quote's `plan`.
    reward: Reward
    budget_wei: Wei
    created_at: int
    attempts: int
    allowed_trainers: tuple[str, ...] = ()
    denied_trainers: tuple[str, ...] = ()
    check_turns: int = 1
    postings: tuple[Posting, ...] = ()
    rounds: tuple[Round, ...] = ()
    was_cancelled: bool = False
    why_stopped: str | None = None
    gas_used: int | None = None
    prompting: Prompting | None = None
    eval_rows: int = 0
    evaluation: Evaluation | None = None
    why_not_evaluated: str | None = None
    merged_held_out: Evaluation | None = None
    replay: ReplayInputs | None = None
    why_precision: str | None = None
    base_fee_wei: Wei = 0
    postings_v2: tuple[PostingV2, ...] = ()

    @classmethod
    def of(cls, job: Job) -> "JobRow":
        fields = asdict(job.options) | asdict(job.quote) | asdict(job.progress) | asdict(job.result)
        fields["course"] = fields.pop("plan")
        if job.spec.version == 2:
            fields["postings_v2"] = fields.pop("postings")
        return cls(id=job.id, created_at=job.created_at, **fields)

    def job(self) -> Job:
        fields = asdict(self) | {"plan": self.course, "postings": self.postings or self.postings_v2}

        def part(kind: type[R]) -> R:
            return kind(**{name: fields[name] for name in kind.__struct_fields__})

        parts = part(JobOptions), part(JobQuote), part(JobProgress), part(JobResult)
        return Job(self.id, self.created_at, *parts)


class SignedVotes(TaggedRecord, frozen=True):
    """A task's signed votes. They are fetched as it ends, while its verifiers are still there."""

    TAG = "SignedVotes"

    reports: tuple[bytes, ...]


class JobStore:
    """A home's jobs. A change names only the fields that it sets, so it cannot undo another."""

    def __init__(self, database: Database) -> None:
        self._database = database
        self._event_keys: dict[str, set[str]] = {}
        self._live: dict[str, Job] = {}  # They are asked for at every block, and slow to decode.
        self._changed: defaultdict[str, trio.Event] = defaultdict(trio.Event)

    def add(self, job: Job) -> Job:
        return self._save(job)

    def update(self, job_id: str, **progress: Any) -> Job:
        """Set fields of the job's `JobProgress`."""
        return self._save(self.find(job_id).with_progress(**progress))

    def finish(self, job_id: str, result: JobResult) -> Job:
        job = self.find(job_id).with_progress(state=JobState.FINISHED)
        return self._save(replace(job, result=result))

    def all(self) -> list[Job]:
        jobs = (row.job() for row in self._database.all(JobRow))
        return sorted(jobs, key=lambda job: job.created_at)

    def find(self, prefix: str) -> Job:
        """The one job whose id begins with `prefix`. Raises `UserError`."""
        if prefix in self._live:
            return self._live[prefix]
        matches = self._database.all(JobRow, prefix)
        if len(matches) != 1:
            problem = "Several jobs begin with" if matches else "This home has no job"
            raise UserError(f"{problem} {prefix!r}. `peertune jobs` lists them.")
        job = matches[0].job()
        if job.is_live:
            self._live[job.id] = job
        return job

    async def changed(self, job_id: str) -> None:
        """Wait until the job is next updated, or has a new event."""
        await self._changed[job_id].wait()

    def add_event(self, job_id: str, event: JobEvent) -> None:
        """Append the event, unless the job has one with the same key."""
        keys = self._keys_of(job_id)
        if event.key not in keys:
            self._database.put(f"{job_id}/{len(keys):09}", replace(event, time=time.time()))
            keys.add(event.key)
            self._wake(job_id)

    def events(self, job_id: str, start: int = 0) -> list[JobEvent]:
        stored = self._database.all(JobEvent, f"{job_id}/", f"{start:09}")
        return [event.with_kind() for event in stored]

    def latest_events(self, job_id: str, count: int) -> list[JobEvent]:
        return self.events(job_id, max(len(self._keys_of(job_id)) - count, 0))

    def last_event(self, job_id: str, kind: EventKind) -> JobEvent | None:
        return next((each for each in reversed(self.events(job_id)) if each.kind == kind), None)

    def save_votes(self, task_id: bytes, reports: tuple[bytes, ...]) -> None:
        self._database.put(task_id.hex(), SignedVotes(reports))

    def votes(self, task_id: bytes) -> SignedVotes | None:
        return self._database.get(SignedVotes, task_id.hex())

    def save_choice(self, job_id: str, choice: TrainerChoice) -> None:
        self._database.put(f"{job_id}/{choice.task.hex()}/{choice.attempt:03}", choice)

    def choices(self, job_id: str, task: AnyTask) -> list[TrainerChoice]:
        """The task's saved choices that became assignments."""
        hired = [*(attempt.trainer for attempt in task.attempts), task.trainer]
        saved = self._database.all(TrainerChoice, f"{job_id}/{task.id.hex()}/")
        return [each for each in saved if hired[each.attempt : each.attempt + 1] == [each.trainer]]

    def trials(self) -> Trials:
        """What is left of the budget for trying unproven trainers, which all jobs share."""
        return self._database.get(Trials, "") or Trials()

    def save_trials(self, trials: Trials) -> None:
        self._database.put("", trials)

    def _save(self, job: Job) -> Job:
        self._database.put(job.id, JobRow.of(job))
        self._live.pop(job.id, None)
        if job.is_live:
            self._live[job.id] = job
        self._wake(job.id)
        return job

    def _keys_of(self, job_id: str) -> set[str]:
        if job_id not in self._event_keys:
            self._event_keys[job_id] = {event.key for event in self.events(job_id)}
        return self._event_keys[job_id]

    def _wake(self, job_id: str) -> None:
        self._changed.pop(job_id, trio.Event()).set()
