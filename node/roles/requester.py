"""The requester: post, announce, assign, release the rows, answer the verdict, collect."""

import logging
import secrets
import shutil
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
from node.jobs.quote import ROWS_FILE, quote_job
from node.jobs.request import JobRequest
from node.jobs.result import collect_result
from node.jobs.story import tell
from node.peer import Peer
from node.worker.orders import Answers, Try, Worker
from protocol import pay
from protocol.access import is_bought
from protocol.errors import PeerError, PeertuneError, UserError
from protocol.ledger import Lapse, Phase, Task
from protocol.messages import Announcement, Bid, Item, Progress, Want
from protocol.receipt import ADAPTER_FILE
from protocol.votes import Verdict
from protocol.witness import disputes

BIDDING_S = 1.5  # After the first bid.
ANNOUNCE_S = 2.0
MAX_ANNOUNCE_S = 20.0
MAX_FAILED_TRAINERS = 3
MAX_ATTEMPTS = 10
MAX_BIDS = 256
_SILENT_CHAIN_S = 60
_LIVE = (JobState.RUNNING, JobState.CANCELLING)
logger = logging.getLogger(__name__)


class Requester:
    def __init__(self, peer: Peer, worker: Worker) -> None:
        self.peer = peer
        self.book = JobBook(peer.database)
        self._worker = worker
        self._live: dict[bytes, str] = {}  # Job ids, by task.
        self._bids: dict[bytes, dict[str, int]] = {}
        self._start_in, self._started = trio.open_memory_channel[Job](float("inf"))
        peer.on_told(Bid, self._take_bid)
        peer.on_told(Progress, self._take_progress)
        for job in self.book.all():
            if job.state in _LIVE:
                self._start_in.send_nowait(job)
            elif job.state == JobState.QUOTED:
                self._abandon(job, "The quote was never accepted.")

    async def run(self) -> None:
        async with trio.open_nursery() as nursery:
            async for job in self._started:
                self._live[job.task] = job.id
                nursery.start_soon(persist, partial(self._see_through_or_say_why, job))

    def unfinished(self) -> list[str]:
        return [f"Job {job} carries on when this node starts again." for job in self._live.values()]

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
        if task is not None and task.phase >= Phase.TRAINING:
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
            await self._see_through(job)
        except (PeertuneError, OSError) as error:
            self.book.write(job.id, Line(f"trouble {error}", f"Held up, and trying again: {error}"))
            raise

    async def _see_through(self, job: Job) -> None:
        peer, chain = self.peer, self.peer.chain
        if job.task not in chain.state.tasks and not await self._post(job):
            return
        if chain.state.tasks[job.task].outcome is None:
            await self.lay_out_rows(job)
            async with alongside(partial(self._narrate, job), partial(self._steer, job)):
                await task_when(chain, job.task, lambda task: task.outcome)
        task = chain.state.tasks[job.task]
        self._write_story(job)
        await collect_result(peer, job, task, self.result_folder(job))
        self.book.save(replace(job, state=JobState.FINISHED, gas_used=await chain.gas_used(task)))
        (peer.home.job_folder(job.id) / ROWS_FILE).unlink(missing_ok=True)
        del self._live[job.task]

    async def _post(self, job: Job) -> bool:
        """A task's id is the hash of its terms, so posting again after a crash cannot pay twice."""
        chain = self.peer.chain
        try:
            await chain.send(chain.contracts.post(job.terms))
        except (RevertedError, InsufficientFundsError) as error:
            await chain.changed()
            if job.task in chain.state.tasks:
                return True
            if isinstance(error, RevertedError) and error.reason == "already posted":
                raise
            self._abandon(job, f"The task was not posted, and nothing was spent. {error}")
            return False
        return True

    def _abandon(self, job: Job, why: str) -> Job:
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
                if task.phase != Phase.TRAINING and self._is_given_up(job, task):
                    await chain.send(chain.contracts.cancel(task.terms))
                elif task.phase == Phase.OPEN and (bid := await self._best_bid(job)):
                    await chain.send(chain.contracts.assign(task.terms, *bid))
            await chain.changed()
        if task.outcome is None:
            await answer_verdicts(self.peer, job.task, partial(self._grounds_for_appeal, job))

    def _is_given_up(self, job: Job, task: Task) -> bool:
        failed = [attempt for attempt in task.attempts if attempt.lapse != Lapse.NOT_ACCEPTED]
        if len(failed) >= MAX_FAILED_TRAINERS or len(task.attempts) >= MAX_ATTEMPTS:
            self.book.write(job.id, Line("given up", "Too many trainers have failed. Giving up."))
            return True
        return self.book.find(job.id).state == JobState.CANCELLING

    async def _best_bid(self, job: Job) -> tuple[str, int] | None:
        """The cheapest bid, or None if the job was cancelled or closed while waiting for one."""
        tasks = self.peer.chain.state.tasks
        bids = self._bids[job.task] = {}
        try:
            async with alongside(partial(self._announce, job)):
                while not bids:
                    if tasks[job.task].phase != Phase.OPEN or self._is_given_up(
                        job, tasks[job.task]
                    ):
                        return None
                    await self.peer.chain.changed()
                await trio.sleep(BIDDING_S)
        finally:
            del self._bids[job.task]
        if self._is_given_up(job, tasks[job.task]):
            return None
        # One that let an assignment lapse may only have been busy: it goes last, but can still win.
        lapsed = [attempt.trainer for attempt in tasks[job.task].attempts]
        best = min(bids, key=lambda who: (lapsed.count(who), bids[who], secrets.token_bytes(8)))
        return best, bids[best]

    async def _announce(self, job: Job) -> None:
        delay_s = ANNOUNCE_S
        while True:
            await self.peer.gossip(Announcement(job.task, job.spec))
            await trio.sleep(delay_s)
            delay_s = min(1.3 * delay_s, MAX_ANNOUNCE_S)
            if delay_s == MAX_ANNOUNCE_S:
                text = "No bid yet: trainers are busy, dearer than the budget, or lack the model."
                self.book.write(job.id, Line("no bids", text))

    def _take_bid(self, trainer: str, bid: Bid) -> None:
        bids, rules = self._bids.get(bid.task), self.peer.rules
        if bids is None:
            return
        task = self.peer.chain.state.tasks[bid.task]
        if any(a.trainer == trainer and a.lapse != Lapse.NOT_ACCEPTED for a in task.attempts):
            raise PeerError("you have already failed this task")
        if bid.price_wei == 0 or pay.most_wei(task.terms, rules, bid.price_wei) > task.escrow_wei:
            raise PeerError("the bid does not fit the budget")
        verifiers = self.peer.chain.state.pool(task.terms.pool) - {trainer, self.peer.address}
        if len(verifiers) < rules.group_size:
            raise PeerError("too few verifiers would be left to check you")
        if len(bids) < MAX_BIDS:
            bids[trainer] = bid.price_wei

    def _take_progress(self, trainer: str, progress: Progress) -> None:
        task = self.peer.chain.state.tasks.get(progress.task)
        if task is None or task.id not in self._live or task.trainer != trainer:
            raise PeerError("you are not training a task of this node's")
        done, steps = progress.steps_done, task.terms.steps
        if not 1 <= done <= steps:
            raise PeerError("the task has no such step")
        text = f"Step {done}/{steps}: loss {progress.loss:.4f}"
        line = Line(f"step {len(task.attempts)} {done}", text, done, progress.loss)
        self.book.write(self._live[task.id], line)

    async def _grounds_for_appeal(self, job: Job, task: Task, group: int) -> str | None:
        """Without a check of its own, a requester leaves appeals to the outvoted verifier."""
        if not job.recheck:
            return None
        task = await task_when(self.peer.chain, task.id, lambda task: task.is_decided)
        if not is_bought(task):
            return None
        self.book.write(job.id, Line("recheck", "Repeating the verifiers' checks here."))
        until = task.checks[group].deadline - task.terms.appeal_s // 2
        inspection = Inspection(self.peer, self._worker, task, group, Path(job.model_folder), until)
        try:
            finding = await inspection.run()
        except PeertuneError as error:
            self.book.write(job.id, Line("no recheck", f"Could not repeat the checks. {error}"))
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
        for line in tell(self.peer.chain.state.tasks[job.task]):
            self.book.write(job.id, line)
