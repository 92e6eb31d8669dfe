"""The requester: post, announce, assign, release the rows, answer the verdict, collect."""

import logging
import shutil
from collections.abc import Callable
from contextlib import suppress
from functools import partial
from pathlib import Path

import trio
from msgspec.structs import replace

from contracts.rpc import InsufficientFundsError, RevertedError
from node.appeals import answer_verdicts
from node.assignments import gather_assignment
from node.bundles import split_rows
from node.chain.interface import task_when
from node.concurrency import alongside, in_thread
from node.duties import persist
from node.files import write_whole
from node.inspection import Inspection
from node.jobs.book import Job, JobBook, JobState, Line
from node.jobs.evaluating import evaluate
from node.jobs.hiring import Hiring
from node.jobs.pulse import Pulse
from node.jobs.quote import EVAL_FOLDER, ROWS_FILE, TOKENIZER_FOLDER, quote_job
from node.jobs.request import JobRequest
from node.jobs.result import adapter_files, fetch_accepted_adapter, signed_parts, write_result
from node.jobs.retrying import is_worth_repeating, reposted, tasks_of, why_give_up, without_repost
from node.jobs.story import tell
from node.logs import current_task
from node.peer import Peer
from node.worker.orders import Answers, Try, Worker
from protocol.access import is_bought
from protocol.errors import LocalError, PeerError, PeertuneError, UserError
from protocol.ledger import Phase, Task
from protocol.messages import Announcement, Item, Progress, Want
from protocol.receipt import ADAPTER_FILE
from protocol.reputation import Reputation
from protocol.votes import Verdict
from protocol.witness import disputes

_SILENT_CHAIN_S = 60
_LIVE = (JobState.RUNNING, JobState.CANCELLING)
logger = logging.getLogger(__name__)


class Requester:
    def __init__(self, peer: Peer, worker: Worker, view: Callable[[], Reputation]) -> None:
        self.peer = peer
        self.book = JobBook(peer.database)
        self._worker = worker
        self._hiring = Hiring(peer, self.book, view)
        self._live: dict[str, Job] = {}  # The book has each one's latest state.
        self._pulses: dict[bytes, Pulse] = {}
        self._start_in, self._started = trio.open_memory_channel[Job](float("inf"))
        peer.on_told(Progress, self._take_progress)
        for job in self.book.all():
            if job.state in _LIVE:
                self._start_in.send_nowait(job)
            elif job.state == JobState.QUOTED:
                self._abandon(job, "The quote was never accepted.")

    async def run(self) -> None:
        async with trio.open_nursery() as nursery:
            async for job in self._started:
                self._live[job.id] = job
                nursery.start_soon(persist, partial(self._see_through_or_say_why, job))

    def unfinished(self) -> list[str]:
        return [f"Job {job} carries on when this node starts again." for job in self._live]

    async def quote(self, request: JobRequest) -> Job:
        return self.book.save(await quote_job(self.peer, self._worker, request))

    def start(self, job: Job) -> Job:
        """Starting a job again changes nothing, so a repeated request never pays twice."""
        if job.state == JobState.QUOTED:
            job = self.book.save(replace(job, state=JobState.RUNNING))
            self._start_in.send_nowait(job)
        return job

    def cancel(self, job: Job) -> Job:
        task = self.peer.chain.state.tasks.get(job.task)
        if job.state == JobState.QUOTED:
            return self._abandon(job, "Cancelled before anything was spent.")
        if job.state not in _LIVE:
            raise UserError(f"Job {job.id} has already ended.")
        if task is not None and task.phase >= Phase.TRAINING and task.outcome is None:
            text = "Cancelling: a trainer has begun, so it may finish, but no other will be hired."
            self.book.write(job.id, Line("cancelling", text))
        return self.book.save(replace(job, state=JobState.CANCELLING))

    def result_folder(self, job: Job) -> Path:
        return self.peer.home.job_folder(job.id) / "result"

    async def try_out(self, job: Job) -> Answers:
        adapter = self.result_folder(job) / ADAPTER_FILE
        if job.state != JobState.FINISHED or not adapter.exists():
            raise UserError(f"Job {job.id} has no adapter.")
        task = self.peer.chain.state.tasks[job.task]
        assignment = await gather_assignment(
            self.peer, task, job.spec, Path(job.model_folder), [], 0
        )
        order = Try(replace(assignment, adapter_file=str(adapter)), str(self._held_out_file(job)))
        return await self._worker.run(order, Answers)

    async def _see_through_or_say_why(self, job: Job) -> None:
        try:
            await self._see_through(job.id)
        except (PeertuneError, OSError) as error:
            self.book.write(job.id, Line(f"trouble {error}", f"Held up, and trying again: {error}"))
            raise

    async def _see_through(self, job_id: str) -> None:
        peer, chain = self.peer, self.peer.chain
        while True:
            job = self.book.find(job_id)
            current_task.set(job.task)
            if job.task not in chain.state.tasks and not await self._post(job):
                if not job.earlier:
                    return
                continue
            if chain.state.tasks[job.task].outcome is None:
                await self.lay_out_rows(job)
                async with alongside(partial(self._narrate, job), partial(self._steer, job)):
                    await task_when(chain, job.task, lambda task: task.outcome)
            self._write_story(job)
            self._pulses.pop(job.task, None)
            job = self.book.find(job_id)
            if not is_worth_repeating(job, chain.state):
                break
            successor = reposted(job, chain.state, peer.network_file, peer.rules)
            if isinstance(successor, str):
                self._write(job, Line("not reposted", f"Not posting it again: {successor}."))
                break
            self._write(job, Line("reposted", "Posting the job again, for another trainer."))
            self._live[job_id] = self.book.save(successor)

        await self._collect(job)
        del self._live[job.id]

    async def _collect(self, job: Job) -> None:
        """All that peers hold is fetched first: they may leave during a long evaluation."""
        peer, chain = self.peer, self.peer.chain
        is_accepted = chain.state.tasks[job.task].outcome == Verdict.ACCEPTED
        adapter = await fetch_accepted_adapter(peer, job) if is_accepted else None
        parts = await signed_parts(peer, job)
        gas_used = sum([await chain.gas_used(task) for task in tasks_of(job, chain.state)])
        files = {}
        if adapter is not None:
            job = await self._evaluated(job) if job.eval_rows else job
            files = adapter_files(peer, job, adapter, self.book.lines(job.id))
        write_result(peer, parts, files, self.result_folder(job))
        self.book.save(replace(job, state=JobState.FINISHED, gas_used=gas_used))
        folder = peer.home.job_folder(job.id)
        (folder / ROWS_FILE).unlink(missing_ok=True)
        for name in (EVAL_FOLDER, TOKENIZER_FOLDER):
            shutil.rmtree(folder / name, ignore_errors=True)

    async def _evaluated(self, job: Job) -> Job:
        """The adapter is paid for, so no failure here may hold it up."""

        def before_part(rows_done: int) -> None:
            if self.book.find(job.id).state == JobState.CANCELLING:
                raise UserError("The job was cancelled.")
            text = f"Measuring the eval file here: {rows_done:,} of {job.eval_rows:,} rows done."
            self._write(job, Line(f"evaluating {10 * rows_done // job.eval_rows}", text))

        peer, task = self.peer, self.peer.chain.state.tasks[job.task]
        folder, spec = peer.home.job_folder(job.id) / EVAL_FOLDER, job.spec
        try:
            assignment = await gather_assignment(peer, task, spec, Path(job.model_folder), [], 0)
            found = await evaluate(self._worker, job, assignment, folder, before_part)
        except (PeertuneError, OSError) as error:
            text = f"The eval file was not measured, and the adapter is delivered anyway. {error}"
            self._write(job, Line("not evaluated", text))
            return replace(job, why_not_evaluated=str(error))
        text = f"Eval file loss: {found.loss_before:.4f} before, {found.loss_after:.4f} after."
        self._write(job, Line("evaluated", text))
        return replace(job, evaluation=found)

    async def _post(self, job: Job) -> bool:
        """A task's id is the hash of its terms, so posting again after a crash cannot pay twice."""
        chain = self.peer.chain
        refund_is_due = bool(chain.state.owed_wei(self.peer.address))
        try:
            await chain.send(chain.contracts.post(job.terms))
        except (RevertedError, InsufficientFundsError) as error:
            await chain.changed()
            if job.task in chain.state.tasks:
                return True
            if isinstance(error, InsufficientFundsError) and refund_is_due:
                raise LocalError("A refund is on its way, and the budget needs it.") from error
            if isinstance(error, RevertedError) and error.reason == "already posted":
                raise
            if job.earlier:
                self._write(job, Line("not posted", f"It could not be posted again. {error}"))
                self._live[job.id] = self.book.save(without_repost(job))
            else:
                self._abandon(job, f"The task was not posted, and nothing was spent. {error}")
            return False
        return True

    def _abandon(self, job: Job, why: str) -> Job:
        self._live.pop(job.id, None)
        shutil.rmtree(self.peer.home.job_folder(job.id), ignore_errors=True)
        self.book.write(job.id, Line("abandoned", why))
        return self.book.save(replace(job, state=JobState.ABANDONED))

    async def lay_out_rows(self, job: Job) -> None:
        """Custody serves each part only to those entitled to it, and only when they are."""
        peer, custody = self.peer, self.peer.custody
        seed = await peer.split_seed(peer.chain.state.tasks[job.task])
        rows, held_out = peer.home.job_folder(job.id) / ROWS_FILE, self._held_out_file(job)
        training = custody.path(Want(job.task, Item.TRAINING_ROWS))
        await in_thread(lambda: split_rows(rows, job.spec, seed, training, held_out))
        write_whole(custody.path(Want(job.task, Item.HELD_OUT_ROWS)), held_out.read_bytes())
        announcement = peer.seal(Announcement(job.task, job.spec))
        write_whole(custody.path(Want(job.task, Item.ANNOUNCEMENT)), announcement)

    def _held_out_file(self, job: Job) -> Path:
        return self.peer.home.job_folder(job.id) / "held_out_rows"

    async def _steer(self, job: Job) -> None:
        chain = self.peer.chain
        while (task := chain.state.tasks[job.task]).phase < Phase.CHECKING:
            with suppress(RevertedError):  # The task moved on meanwhile.
                if task.phase != Phase.TRAINING and self._is_given_up(job):
                    await chain.send(chain.contracts.cancel(task.terms))
                elif task.phase == Phase.OPEN:
                    await self._hiring.hire(job, partial(self._needs_trainer, job))
                elif task.phase == Phase.TRAINING and self._has_stalled(task):
                    await chain.send(chain.contracts.challenge(task.terms))
            await chain.changed()
        if task.outcome is None:
            await answer_verdicts(self.peer, job.task, partial(self._grounds_for_appeal, job))

    def _needs_trainer(self, job: Job) -> bool:
        is_open = self.peer.chain.state.tasks[job.task].phase == Phase.OPEN
        return is_open and not self._is_given_up(job)

    def _is_given_up(self, job: Job) -> bool:
        if why := why_give_up(job, self.peer.chain.state):
            self.book.write(job.id, Line("given up", f"Withdrawing the task: {why}."))
            return True
        return self.book.find(job.id).state == JobState.CANCELLING

    def _has_stalled(self, task: Task) -> bool:
        now = self.peer.chain.state.head.time
        return self._pulse(task).calls_for_challenge(task, self.peer.rules, now)

    def _pulse(self, task: Task) -> Pulse:
        if task.id not in self._pulses or self._pulses[task.id].attempt != len(task.attempts):
            self._pulses[task.id] = Pulse(len(task.attempts), self.peer.chain.state.head.time)
        return self._pulses[task.id]

    def _take_progress(self, trainer: str, progress: Progress) -> None:
        task = self.peer.chain.state.open_tasks.get(progress.task)
        job = next((job for job in self._live.values() if job.task == progress.task), None)
        if task is None or job is None or task.trainer != trainer:
            raise PeerError("you are not training a task of this node's")
        done, steps = progress.steps_done, task.terms.steps
        if not 1 <= done <= steps:
            raise PeerError("the task has no such step")
        text = f"Step {done}/{steps}: loss {progress.loss:.4f}"
        self._pulse(task).hear(done, self.peer.chain.state.head.time)
        with suppress(LocalError):  # A full disk costs a line of the story, and nothing more.
            self._write(job, Line(f"step {len(task.attempts)} {done}", text, done, progress.loss))

    async def _grounds_for_appeal(self, job: Job, task: Task, group: int) -> str | None:
        """Without a check of its own, a requester leaves appeals to the outvoted verifier."""
        if not job.recheck:
            return None
        task = await task_when(self.peer.chain, task.id, lambda task: task.is_decided)
        if not is_bought(task):
            return None
        self._write(job, Line("recheck", "Repeating the verifiers' checks here."))
        until = task.checks[group].deadline - task.terms.appeal_s // 2
        inspection = Inspection(self.peer, self._worker, task, group, Path(job.model_folder), until)
        try:
            finding = await inspection.run()
        except PeertuneError as error:
            self._write(job, Line("no recheck", f"Could not repeat the checks. {error}"))
            return None
        if finding.ballot.verdict != Verdict.ACCEPTED:
            return finding.detail
        if disputes(finding.ballot, task.checks[group].ballots, task.terms.half_precision):
            return "most verifiers' evidence differs from this node's own"
        return None

    async def _narrate(self, job: Job) -> None:
        while True:
            self._write_story(job)
            with trio.move_on_after(_SILENT_CHAIN_S) as silence:
                await self.peer.chain.changed()
            if silence.cancelled_caught:
                key = f"silent chain {self.peer.chain.state.head.block}"
                self.book.write(job.id, Line(key, "The chain gives no new blocks. Waiting for it."))

    def _write_story(self, job: Job) -> None:
        task = self.peer.chain.state.tasks[job.task]
        for line in tell(task, self.book.choices(job.id, task)):
            self._write(job, line)

    def _write(self, job: Job, line: Line) -> None:
        """Once for each of the job's tasks."""
        self.book.write(job.id, replace(line, key=f"{job.spec.reposts} {line.key}"))
