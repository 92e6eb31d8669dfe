"""Writes a job's story as its tasks go, each line under the name of its round and shard."""

import statistics
from collections import defaultdict

import trio
from msgspec.structs import replace

from node.chain.interface import Chain
from node.jobs.book import Job, JobBook, Line, Posting
from node.jobs.story import name_of, tell
from protocol.job_plan import Place
from protocol.messages import Progress

_SILENT_CHAIN_S = 60


class Narrator:
    def __init__(self, book: JobBook, chain: Chain) -> None:
        self._book = book
        self._chain = chain
        # By job, then by step, then by shard: the losses of the round under way.
        self._losses: dict[str, defaultdict[int, dict[int, float]]] = {}

    def say(self, job: Job, posting: Posting, line: Line) -> None:
        """Once for each of the job's tasks."""
        place = job.course.place_of(posting.spec)
        self._write(job, place, replace(line, key=f"{posting.number} {line.key}"))

    def say_of(self, job: Job, place: Place, line: Line) -> None:
        self._write(job, place, replace(line, key=f"{line.key} {place[0]} {place[1]}"))

    async def follow(self, job: Job, posting: Posting) -> None:
        told = None
        while True:
            if (task := self._chain.state.tasks[posting.task]) is not told:
                self.catch_up(job, posting)
                told = task
            with trio.move_on_after(_SILENT_CHAIN_S) as silence:
                await self._chain.changed()
            if silence.cancelled_caught:
                key = f"silent chain {self._chain.state.head.block}"
                self._book.write(
                    job.id, Line(key, "The chain gives no new blocks. Waiting for it.")
                )

    def catch_up(self, job: Job, posting: Posting) -> None:
        task = self._chain.state.tasks[posting.task]
        resumes_from = posting.spec.first_step if job.course.trainers == 1 else None
        for line in tell(task, self._book.choices(job.id, task), resumes_from):
            self.say(job, posting, line)

    def step(self, job: Job, posting: Posting, progress: Progress) -> None:
        """Several trainers make one curve: a step's mean loss, once half of them have done it."""
        done, loss = posting.spec.first_step + progress.steps_done, progress.loss
        attempt = len(self._chain.state.tasks[posting.task].attempts)
        key = f"{posting.number} step {attempt} {done}"
        if job.course.trainers > 1:
            round_, shard = job.course.place_of(posting.spec)
            if job.is_closed(round_):
                return
            losses = self._losses.setdefault(job.id, defaultdict(dict))[done]
            losses[shard] = loss
            places = {job.course.place_of(each.spec) for each in job.postings}
            if 2 * len(losses) < sum(at == round_ for at, _ in places):
                return
            key, loss = f"step {done}", statistics.fmean(losses.values())
        text = f"Step {done}/{job.spec.steps}: loss {loss:.4f}"
        self._book.write(job.id, Line(key, text, done, loss))

    def end_round(self, job_id: str) -> None:
        self._losses.pop(job_id, None)

    def _write(self, job: Job, place: Place, line: Line) -> None:
        name = name_of(job.course, place)
        self._book.write(job.id, replace(line, text=f"{name}: {line.text}") if name else line)
