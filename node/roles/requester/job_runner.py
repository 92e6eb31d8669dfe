"""The requester: a job from its quote, through its rounds, to its result.

Each task of a round is seen through by the `TaskRunner`.
"""

import shutil
from collections.abc import Awaitable, Callable
from functools import partial
from pathlib import Path

import trio
from msgspec.structs import replace

from node.chain.interface import wait_for
from node.chain.reconcile import retry_forever
from node.common.concurrency import background_tasks, in_thread
from node.jobs.attempts import tasks_of
from node.jobs.events import tell_round
from node.jobs.folder import JobFolder
from node.jobs.request import JobRequest
from node.jobs.rounds import close_round, has_waited_enough, history_of, slots_in
from node.jobs.store import Job, JobEvent, JobState, JobStore
from node.peer.context import Peer
from node.results.write import write_result
from node.roles.requester.final_eval import final_assignment, measure
from node.roles.requester.quote import quote_job
from node.roles.requester.task_runner import TaskRunner
from node.worker.messages import GenerateSample, SampleAnswers, Worker
from protocol.errors import PeertuneError, UserError
from protocol.job_plan import Slot
from protocol.ledger import Phase
from protocol.receipt import ADAPTER_FILE, RECEIPT_FILE
from protocol.reputation import Reputation


class Requester:
    commissioner = TaskRunner

    def __init__(self, peer: Peer, worker: Worker, view: Callable[[], Reputation]) -> None:
        self.peer = peer
        self.book = JobStore(peer.database)
        self._worker = worker
        self._tasks = self.commissioner(peer, self.book, worker, view)
        self.votes = self._tasks.votes
        self._live: set[str] = set()
        self._start_in, self._started = trio.open_memory_channel[str](float("inf"))
        for job in self.book.all():
            if job.is_live:
                self._start_in.send_nowait(job.id)
            elif job.state == JobState.QUOTED:
                self._abandon(job, "The quote was never accepted.")

    async def run(self) -> None:
        async with trio.open_nursery() as nursery:
            async for job_id in self._started:
                self._live.add(job_id)
                nursery.start_soon(self._insist, job_id, partial(self._see_through, job_id))

    def shutdown_warnings(self) -> list[str]:
        return [f"Job {job} carries on when this node starts again." for job in sorted(self._live)]

    async def quote(self, request: JobRequest) -> Job:
        return self.book.save(await quote_job(self.peer, self._worker, self.book, request))

    def start(self, job: Job) -> Job:
        """Starting a job again changes nothing, so a repeated request never pays twice."""
        if job.state == JobState.QUOTED:
            job = self.book.update(job.id, state=JobState.RUNNING)
            self._start_in.send_nowait(job.id)
        return job

    def cancel(self, job: Job) -> Job:
        if job.state == JobState.QUOTED:
            return self._abandon(job, "Cancelled before anything was spent.")
        if not job.is_live:
            raise UserError(f"Job {job.id} has already ended.")
        tasks = tasks_of(job, self.peer.chain.state)
        if any(task.phase >= Phase.TRAINING and task.outcome is None for task in tasks):
            text = "Cancelling: a trainer has begun, so it may finish, but no other will be hired."
            self.book.write(job.id, JobEvent("cancelling", text))
        return self.book.update(job.id, state=JobState.CANCELLING, was_cancelled=True)

    def result_folder(self, job: Job) -> Path:
        return JobFolder(self.peer.home, job.id).result

    async def checkpoint(self, job: Job, number: int) -> Path:
        """A result folder for the job as it stood after round `number`, written on demand."""
        if not job.rounds:
            raise UserError(f"Job {job.id} has no checkpoint: no round has given an adapter.")
        if not 1 <= number <= len(job.rounds):
            raise UserError(f"Job {job.id} has checkpoints 1 to {len(job.rounds)}, not {number}.")
        if job.state == JobState.FINISHED and number == len(job.rounds):
            return self.result_folder(job)
        folder = JobFolder(self.peer.home, job.id).checkpoint(number)
        if not (folder / RECEIPT_FILE).exists():
            await write_result(self.peer, self.book, job, folder, number)
        return folder

    async def try_out(self, job: Job) -> SampleAnswers:
        adapter = self.result_folder(job) / ADAPTER_FILE
        if job.state != JobState.FINISHED or not adapter.exists():
            raise UserError(f"Job {job.id} has no adapter.")
        assignment = await final_assignment(self.peer, job, adapter)
        held_out = JobFolder(self.peer.home, job.id).held_out_rows
        return await self._worker.run(GenerateSample(assignment, str(held_out)), SampleAnswers)

    async def _insist(self, job_id: str, action: Callable[[], Awaitable[None]]) -> None:
        async def act_or_say_why() -> None:
            try:
                await action()
            except (PeertuneError, OSError) as error:
                text = f"Held up, and trying again: {error}"
                self.book.write(job_id, JobEvent(f"trouble {error}", text))
                raise

        await retry_forever(act_or_say_why)

    async def _see_through(self, job_id: str) -> None:
        """A straggler's task outlives its round, and the job ends only when all have settled."""
        ended: dict[Slot, trio.Event] = {}

        def begin(slot: Slot) -> trio.Event:
            async def see_through() -> None:
                await self._insist(job_id, partial(self._tasks.see_through, job_id, slot))
                ended[slot].set()

            if slot not in ended:
                ended[slot] = trio.Event()
                nursery.start_soon(see_through)
            return ended[slot]

        async with background_tasks() as nursery:
            job = self.book.find(job_id)
            for posting in job.postings:
                begin(job.course.slot_of(posting.spec))
            while len(job.rounds) < job.course.rounds and job.why_stopped is None:
                await self._insist(job_id, partial(self.votes.fetch_missing, job))
                await self._run_round(job, begin)
                await self._insist(job_id, partial(self._close_round, job_id))
                job = self.book.find(job_id)
            for event in ended.values():
                await event.wait()

        if job.postings:
            await self._collect(self.book.find(job_id))
        else:
            lines = self.book.lines(job_id)
            cause = "Cancelled." if job.was_cancelled or not lines else lines[-1].text
            self._abandon(job, f"Nothing was posted, and nothing was spent. {cause}")
        self._live.discard(job_id)

    async def _run_round(self, job: Job, begin: Callable[[Slot], trio.Event]) -> None:
        chain, slots = self.peer.chain, slots_in(job, len(job.rounds))
        first = begin(slots[0])
        # The other tasks name the job's first one, whose posting fixes the held-out rows.
        if len(slots) > 1:
            await wait_for(
                chain, lambda: first.is_set() or tasks_of(self.book.find(job.id), chain.state)
            )
        if len(slots) > 1 and not self.book.find(job.id).postings:
            return
        events = {slot: begin(slot) for slot in slots}

        async def leave_stragglers_behind() -> None:
            def is_enough() -> bool:
                ended = [slot for slot, event in events.items() if event.is_set()]
                return has_waited_enough(
                    self.book.find(job.id), chain.state, self.peer.rules, ended
                )

            await wait_for(chain, is_enough)
            nursery.cancel_scope.cancel()

        async with background_tasks(leave_stragglers_behind) as nursery:
            for event in events.values():
                await event.wait()

    async def _close_round(self, job_id: str) -> None:
        job, state = self.book.find(job_id), self.peer.chain.state
        history, folder = history_of(job, state), JobFolder(self.peer.home, job_id)
        closed = await in_thread(lambda: close_round(job, history, folder))
        job, number = self.book.find(job_id), len(job.rounds)
        self._tasks.narrator.end_round(job_id)
        if closed is None:
            why = "it was cancelled" if job.was_cancelled else f"round {number + 1} gave no adapter"
            self.book.update(job_id, why_stopped=why)
            return
        history = history_of(replace(job, rounds=(*job.rounds, closed)), state)
        diverged = history.has_diverged and not history.is_complete
        for line in tell_round(history, number):
            self.book.write(job_id, line)
        why_stopped = f"step {history.steps_done + 1:,} diverged" if diverged else None
        self.book.update(job_id, rounds=history.rounds, why_stopped=why_stopped)

    async def _collect(self, job: Job) -> None:
        peer, folder = self.peer, JobFolder(self.peer.home, job.id)
        gas_used = sum([await peer.chain.gas_used(x) for x in tasks_of(job, peer.chain.state)])
        await self.votes.fetch_missing(job)
        if job.rounds:
            job = await measure(peer, self._worker, self.book, job)
        await write_result(peer, self.book, job, folder.result)
        was_cancelled = self.book.find(job.id).was_cancelled
        ending = {"state": JobState.FINISHED, "gas_used": gas_used, "was_cancelled": was_cancelled}
        self.book.save(replace(job, **ending))
        folder.clear(keep_checkpoints=len(job.rounds) > 1)

    def _abandon(self, job: Job, why: str) -> Job:
        shutil.rmtree(self.peer.home.job_folder(job.id), ignore_errors=True)
        self.book.write(job.id, JobEvent("abandoned", why))
        return self.book.update(job.id, state=JobState.ABANDONED)
