"""The stored record of each job, and the lines that tell its story."""

import time
from collections import defaultdict
from enum import StrEnum

import trio
from msgspec.structs import replace

from node.store.database import Database
from node.worker.orders import Prompting
from protocol.codec import Hash, Record
from protocol.errors import UserError
from protocol.ledger import Task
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


class Evaluation(Record, frozen=True):
    """The loss per labelled token on the user's own `--eval-file`."""

    rows: int
    loss_before: float
    loss_after: float


class Job(Record, frozen=True):
    id: str
    state: JobState
    data_file: str
    model_folder: str
    shape: str
    notes: tuple[str, ...]
    transposed: bool
    recheck: bool
    spec: Spec
    terms: Terms
    task: Hash
    created_at: int
    attempts: int
    allowed_trainers: tuple[str, ...] = ()
    denied_trainers: tuple[str, ...] = ()
    earlier: tuple[Posting, ...] = ()  # Tasks that failed, and that this one replaces.
    gas_used: int | None = None
    prompting: Prompting | None = None
    eval_rows: int = 0  # Of the user's own --eval-file.
    evaluation: Evaluation | None = None
    why_not_evaluated: str | None = None


class Choice(Record, frozen=True):
    """What was known when a trainer was chosen."""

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

    @property
    def score(self) -> Score:
        return Score(self.successes, self.failures, self.work_per_s, self.is_hearsay)


class Line(Record, frozen=True):
    key: str  # A line is written once for each key, also across restarts.
    text: str
    steps_done: int | None = None
    loss: float | None = None
    time: float = 0.0  # When it was written, in seconds since 1970.


class JobBook:
    def __init__(self, database: Database) -> None:
        self._database = database
        self._keys: dict[str, set[str]] = {}
        self._changed: defaultdict[str, trio.Event] = defaultdict(trio.Event)

    def save(self, job: Job) -> Job:
        self._database.put(job.id, job)
        self._wake(job.id)
        return job

    def all(self) -> list[Job]:
        return sorted(self._database.all(Job), key=lambda job: job.created_at)

    def find(self, prefix: str) -> Job:
        matches = self._database.all(Job, prefix)
        if len(matches) != 1:
            problem = "Several jobs begin with" if matches else "This home has no job"
            raise UserError(f"{problem} {prefix!r}. `peertune jobs` lists them.")
        return matches[0]

    def write(self, job_id: str, line: Line) -> None:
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

    def lines(self, job_id: str, start: int = 0) -> list[Line]:
        return self._database.all(Line, f"{job_id}/", f"{start:09}")

    def latest_lines(self, job_id: str, count: int) -> list[Line]:
        return self.lines(job_id, max(len(self._written(job_id)) - count, 0))

    def _written(self, job_id: str) -> set[str]:
        if job_id not in self._keys:
            self._keys[job_id] = {earlier.key for earlier in self.lines(job_id)}
        return self._keys[job_id]

    async def changed(self, job_id: str) -> None:
        await self._changed[job_id].wait()

    def _wake(self, job_id: str) -> None:
        self._changed.pop(job_id, trio.Event()).set()
