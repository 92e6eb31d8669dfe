"""The stored record of each job, and the lines that tell its story."""

import time
from collections import defaultdict
from enum import StrEnum
from typing import Any

import trio
from msgspec.structs import replace

from node.store.database import Database
from node.worker.messages import Prompting
from protocol.codec import Hash, Record, TaggedRecord, Wei
from protocol.errors import UserError
from protocol.job_plan import JobPlan, Round, Slot
from protocol.ledger import Task
from protocol.pay import Reward
from protocol.reputation import Score
from protocol.task import Spec, Terms


class JobState(StrEnum):
    QUOTED = "quoted"  # Priced, and nothing spent.
    RUNNING = "running"
    CANCELLING = "cancelling"
    FINISHED = "finished"  # Settled on chain, with the receipt and any adapter in the home.
    ABANDONED = "abandoned"  # Ended before anything was posted.


class Posting(Record, frozen=True):
    spec: Spec
    terms: Terms
    task: Hash
    number: int  # Among the job's postings.
    made_at: int  # In chain time.


class SignedVotes(TaggedRecord, frozen=True):
    """Fetched as each task ends, since its verifiers may be gone when the job does."""

    TAG = "SignedVotes"

    reports: tuple[bytes, ...]


class Evaluation(Record, frozen=True):
    """The loss per labelled token, as this node measured it."""

    rows: int
    loss_before: float
    loss_after: float


class Job(TaggedRecord, frozen=True):
    TAG = "Job"

    id: str
    state: JobState
    data_file: str
    model_folder: str
    shape: str
    notes: tuple[str, ...]
    transposed: bool
    recheck: bool
    course: JobPlan
    reward: Reward
    budget_wei: Wei
    created_at: int
    attempts: int
    allowed_trainers: tuple[str, ...] = ()
    denied_trainers: tuple[str, ...] = ()
    check_turns: int = 1  # How many of a round's checks each verifier is given time for.
    postings: tuple[Posting, ...] = ()  # Saved before they are sent.
    rounds: tuple[Round, ...] = ()
    was_cancelled: bool = False
    why_stopped: str | None = None  # Set once no more rounds will begin, though some are left.
    gas_used: int | None = None
    prompting: Prompting | None = None
    eval_rows: int = 0  # Of the user's own --eval-file.
    evaluation: Evaluation | None = None
    why_not_evaluated: str | None = None
    merged_held_out: Evaluation | None = None  # No verifier sees a last round's merged adapter.

    @property
    def spec(self) -> Spec:
        return self.course.whole

    @property
    def is_live(self) -> bool:
        return self.state in (JobState.RUNNING, JobState.CANCELLING)

    def postings_in(self, slot: Slot) -> list[Posting]:
        return [each for each in self.postings if self.course.slot_of(each.spec) == slot]

    def is_closed(self, round_: int) -> bool:
        return round_ < len(self.rounds) or self.why_stopped is not None


class Choice(TaggedRecord, frozen=True):
    """What was known when a trainer was chosen."""

    TAG = "Choice"

    task: Hash
    attempt: int
    trainer: str
    price_wei: int
    successes: float
    failures: float
    work_per_s: float | None
    is_hearsay: bool
    load: int
    is_trial: bool
    bids: int
    proven_bids: int
    cheapest_wei: int
    holds_shard: bool = False

    @property
    def score(self) -> Score:
        return Score(self.successes, self.failures, self.work_per_s, self.is_hearsay)


class JobEvent(TaggedRecord, frozen=True):
    TAG = "Line"

    key: str  # A line is written once for each key, also across restarts.
    text: str
    steps_done: int | None = None
    loss: float | None = None
    time: float = 0.0  # When it was written, in seconds since 1970.
    resumes_from: int | None = None  # Steps after this one are void, and will be trained again.


class JobStore:
    def __init__(self, database: Database) -> None:
        self._database = database
        self._keys: dict[str, set[str]] = {}
        self._live: dict[str, Job] = {}  # They are asked for at every block, and slow to decode.
        self._changed: defaultdict[str, trio.Event] = defaultdict(trio.Event)

    def save(self, job: Job) -> Job:
        self._database.put(job.id, job)
        self._live.pop(job.id, None)
        if job.is_live:
            self._live[job.id] = job
        self._wake(job.id)
        return job

    def update(self, job_id: str, **changes: Any) -> Job:
        """Whoever has waited since reading a job must not save what it read."""
        return self.save(replace(self.find(job_id), **changes))

    def all(self) -> list[Job]:
        return sorted(self._database.all(Job), key=lambda job: job.created_at)

    def find(self, prefix: str) -> Job:
        if prefix in self._live:
            return self._live[prefix]
        matches = self._database.all(Job, prefix)
        if len(matches) != 1:
            problem = "Several jobs begin with" if matches else "This home has no job"
            raise UserError(f"{problem} {prefix!r}. `peertune jobs` lists them.")
        if matches[0].is_live:
            self._live[matches[0].id] = matches[0]
        return matches[0]

    def keep_votes(self, task_id: bytes, reports: tuple[bytes, ...]) -> None:
        self._database.put(task_id.hex(), SignedVotes(reports))

    def votes(self, task_id: bytes) -> SignedVotes | None:
        return self._database.get(SignedVotes, task_id.hex())

    def write(self, job_id: str, line: JobEvent) -> None:
        keys = self._written(job_id)
        if line.key not in keys:
            self._database.put(f"{job_id}/{len(keys):09}", replace(line, time=time.time()))
            keys.add(line.key)
            self._wake(job_id)

    def note_choice(self, job_id: str, choice: Choice) -> None:
        self._database.put(f"{job_id}/{choice.task.hex()}/{choice.attempt:03}", choice)

    def choices(self, job_id: str, task: Task) -> list[Choice]:
        """Those that became assignments."""
        hired = [*(attempt.trainer for attempt in task.attempts), task.trainer]
        noted = self._database.all(Choice, f"{job_id}/{task.id.hex()}/")
        return [each for each in noted if hired[each.attempt : each.attempt + 1] == [each.trainer]]

    def lines(self, job_id: str, start: int = 0) -> list[JobEvent]:
        return self._database.all(JobEvent, f"{job_id}/", f"{start:09}")

    def latest_lines(self, job_id: str, count: int) -> list[JobEvent]:
        return self.lines(job_id, max(len(self._written(job_id)) - count, 0))

    def _written(self, job_id: str) -> set[str]:
        if job_id not in self._keys:
            self._keys[job_id] = {earlier.key for earlier in self.lines(job_id)}
        return self._keys[job_id]

    async def changed(self, job_id: str) -> None:
        await self._changed[job_id].wait()

    def _wake(self, job_id: str) -> None:
        self._changed.pop(job_id, trio.Event()).set()
