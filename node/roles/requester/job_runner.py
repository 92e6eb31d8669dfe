"""The requester: a job from its quote to its receipt, in the order that it happens.

A job is one or more rounds. A round has a slot for each trainer, and a slot is filled by a task on
chain, which is posted again if it fails. Every step starts from what the home and the chain say, so
a job goes on from where it was after a failure or a restart.
"""

import shutil
from collections.abc import Awaitable, Callable
from functools import partial

import trio
from msgspec.structs import replace

from bootstrap.network_file import NetworkFile
from node.chain.interface import Chain, wait_for
from node.chain.reconcile import retry_forever
from node.common.concurrency import background_tasks, in_thread
from node.common.logs import current_task
from node.jobs.attempts import needs_posting, next_posting, tasks_of
from node.jobs.events import EventKind, round_events
from node.jobs.handle import JobHandle
from node.jobs.moments import delete_spent_moments, start_moments
from node.jobs.records import AnyPosting, Job, JobState
from node.jobs.request import JobRequest
from node.jobs.rounds import close_round, has_waited_enough, history_of, slots_in
from node.jobs.store import JobStore
from node.peer.blob_store import BlobStore
from node.peer.messenger import Messenger
from node.peer.task_inputs import TaskInputs
from node.results.write import ResultWriter
from node.roles.requester.bidding import BidCollector
from node.roles.requester.final_eval import FinalEval
from node.roles.requester.quote import Quoter
from node.roles.requester.step_roots import StepRootCollector
from node.roles.requester.task_runner import TaskRunner
from node.roles.requester.votes import VoteCollector
from node.store.home import Home
from node.worker.messages import Worker
from protocol.errors import PeertuneError, UserError
from protocol.identity import Keys
from protocol.job_plan import Slot
from protocol.ledger import Phase
from protocol.reputation import Reputation
from protocol.votes import Verdict


class Requester:
    """The role that pays for jobs. Every node has one."""

    task_runner_class = TaskRunner

    def __init__(
        self,
        *,
        keys: Keys,
        network_file: NetworkFile,
        chain: Chain,
        messenger: Messenger,
        blob_store: BlobStore,
        home: Home,
        jobs: JobStore,
        worker: Worker,
        reputation: Callable[[], Reputation],
    ) -> None:
        self._address = keys.address
        self._network_file = network_file
        self._chain = chain
        self._home = home
        tariff, inputs = network_file.tariff, TaskInputs(chain, messenger, blob_store)
        bids = BidCollector(chain, messenger, jobs, tariff, reputation)
        self._quoter = Quoter(keys, chain, messenger, home, jobs, worker, tariff)
        self._tasks = self.task_runner_class(chain, messenger, blob_store, worker, tariff, bids)
        self._step_roots = StepRootCollector(chain, blob_store, inputs)
        self.jobs = jobs
        self.votes = VoteCollector(chain, messenger, blob_store, jobs)
        self.final_eval = FinalEval(chain, inputs, home, worker)
        self.results = ResultWriter(keys, network_file, chain, home, jobs)
        self._running: set[str] = set()
        self._start_in, self._started = trio.open_memory_channel[str](float("inf"))
        for job in jobs.all():
            if job.is_live:
                self._start_in.send_nowait(job.id)
            elif job.state == JobState.QUOTED:
                self._abandon(job, "The quote was never accepted.")

    async def quote(self, request: JobRequest) -> Job:
        """Prepare the rows and price the job. Nothing is spent until it is started."""
        return self.jobs.add(await self._quoter.quote(request))

    def start(self, job: Job) -> Job:
        """Accept a quote. Doing so again changes nothing, so a repeat never pays twice."""
        if job.state == JobState.QUOTED:
            job = self.jobs.update(job.id, state=JobState.RUNNING)
            self._start_in.send_nowait(job.id)
        return job

    async def run(self) -> None:
        """Run every started job. Cancelling leaves each to go on at the node's next start."""
        async with trio.open_nursery() as nursery:
            async for job_id in self._started:
                self._running.add(job_id)
                handle = JobHandle(self.jobs, self._home, job_id)
                nursery.start_soon(_retry, handle, partial(self._run_job, handle))

    async def _run_job(self, handle: JobHandle) -> None:
        """Run the rounds, wait until every task has settled, and write the result."""
        if why := handle.job.quote.why_precision:
            text = f"The precision is {handle.job.spec.recipe.precision}, because {why}."
            handle.emit(EventKind.PRECISION.event(text))
        ended: dict[Slot, trio.Event] = {}

        def start_slot(slot: Slot) -> trio.Event:
            async def run_slot() -> None:
                await _retry(handle, partial(self._run_slot, handle, slot))
                ended[slot].set()

            if slot not in ended:
                ended[slot] = trio.Event()
                nursery.start_soon(run_slot)
            return ended[slot]

        # Slots run in the job's nursery, since a straggler's task outlives its round.
        async with background_tasks() as nursery:
            plan = handle.job.plan
            for posting in handle.job.postings:
                start_slot(plan.slot_of(posting.spec))
            for round_ in range(len(handle.job.rounds), plan.rounds):
                if handle.job.is_closed(round_):
                    break
                await _retry(handle, partial(self.votes.fetch_missing, handle.job))
                await self._run_round(handle, slots_in(handle.job, round_), start_slot)
                await _retry(handle, partial(self._close_round, handle))
            for event in ended.values():
                await event.wait()

        if handle.job.postings:
            await self._finish(handle)
        else:
            why = f"Nothing was posted, and nothing was spent. {self._why_not_posted(handle.job)}"
            self._abandon(handle.job, why)
        self._running.discard(handle.id)

    async def _run_round(
        self, handle: JobHandle, slots: list[Slot], start_slot: Callable[[Slot], trio.Event]
    ) -> None:
        """Start the round's slots, and wait for all of them, or for enough of them."""
        chain, first = self._chain, start_slot(slots[0])
        if len(slots) > 1:
            # The other tasks name the job's first one, whose posting fixes the held-out rows.
            await wait_for(chain, lambda: first.is_set() or tasks_of(handle.job, chain.state))
            if not handle.job.postings:
                return
        events = {slot: start_slot(slot) for slot in slots}

        def is_enough() -> bool:
            ended = [slot for slot, event in events.items() if event.is_set()]
            return has_waited_enough(handle.job, chain.state, chain.contracts.rules, ended)

        async def leave_stragglers_behind() -> None:
            await wait_for(chain, is_enough)
            nursery.cancel_scope.cancel()

        async with background_tasks(leave_stragglers_behind) as nursery:
            for event in events.values():
                await event.wait()

    async def _run_slot(self, handle: JobHandle, slot: Slot) -> None:
        """Run the slot's task, and another in its place for as long as that is worth it."""
        postings = handle.job.postings_in(slot)
        posting = postings[-1] if postings else self._next_posting(handle, slot)
        while posting is not None and await self._run_task(handle, posting):
            posting = self._next_posting(handle, slot)

    def _next_posting(self, handle: JobHandle, slot: Slot) -> AnyPosting | None:
        """Plan and save the slot's next task, if it needs one and can have one."""
        job, state, rules = handle.job, self._chain.state, self._chain.contracts.rules
        if not needs_posting(job, state, slot):
            return None
        earlier = job.postings_in(slot)
        moments = start_moments(history_of(job, state), handle.folder, slot)
        posting = next_posting(job, state, self._network_file, rules, slot, self._address, moments)
        if isinstance(posting, str):
            refusal = "Not posting it again" if earlier else "Not posting it"
            handle.emit_for_slot(slot, EventKind.NOT_POSTED.event(f"{refusal}: {posting}."))
            return None
        if posting.spec.version == 2 and slot.round and moments is None:
            text = "No earlier task's moments are at hand, so the optimiser starts afresh."
            handle.emit_for_slot(slot, EventKind.NO_MOMENTS.event(text))
        if earlier:
            text = "Posting it again, for another trainer."
            handle.emit_for_task(earlier[-1], EventKind.REPOSTED.event(text))
        handle.update(postings=(*job.postings, posting))
        return posting

    async def _run_task(self, handle: JobHandle, posting: AnyPosting) -> bool:
        """One task, from its escrow to its adapter. False if it could not be posted."""
        current_task.set(posting.task)
        tasks = self._chain.state.tasks
        if posting.task not in tasks and not await self._tasks.post(handle, posting):
            return False
        if tasks[posting.task].outcome is None:
            await self._tasks.share_files(handle, posting)
            # Assigns a trainer, challenges one that stalls, and appeals or accepts the verdict.
            await self._tasks.run_until_settled(handle, posting)
        task = tasks[posting.task]
        handle.emit_task_state(posting, task)
        await self.votes.fetch_once(task)
        if task.outcome == Verdict.ACCEPTED:
            await self._tasks.download_adapter(handle, posting, task)
            await self._step_roots.fetch(handle, task)
        return True

    async def _close_round(self, handle: JobHandle) -> None:
        """Merge the round's adapters into a checkpoint, or stop the job if it gave none."""
        state, round_ = self._chain.state, len(handle.job.rounds)
        history = history_of(handle.job, state)
        closed = await in_thread(partial(close_round, handle.job, history, handle.folder))
        handle.forget_losses()
        job = handle.job
        if closed is None:
            why = f"round {round_ + 1} gave no adapter"
            handle.update(why_stopped="it was cancelled" if job.progress.was_cancelled else why)
            return
        history = history_of(job.with_progress(rounds=(*job.rounds, closed)), state)
        for event in round_events(history, round_):
            handle.emit(event)
        has_diverged = history.has_diverged and not history.is_complete
        why_stopped = f"step {history.steps_done + 1:,} diverged" if has_diverged else None
        handle.update(rounds=history.rounds, why_stopped=why_stopped)
        delete_spent_moments(history, handle.folder)

    async def _finish(self, handle: JobHandle) -> None:
        """Measure the adapter, write it out with its signed receipt, and delete the rows."""
        tasks = tasks_of(handle.job, self._chain.state)
        gas_used = sum([await self._chain.gas_used(task) for task in tasks])
        await self.votes.fetch_missing(handle.job)
        await self._step_roots.fetch_missing(handle)
        result = replace(await self.final_eval.measure(handle), gas_used=gas_used)
        await self.results.write(replace(handle.job, result=result))
        job = self.jobs.finish(handle.id, result)
        handle.folder.clear(keep_checkpoints=len(job.rounds) > 1)

    # The ways in which a job ends early.

    def cancel(self, job: Job) -> Job:
        """Hire no more trainers. One that has begun may finish, and is paid."""
        if job.state == JobState.QUOTED:
            return self._abandon(job, "Cancelled before anything was spent.")
        if not job.is_live:
            raise UserError(f"Job {job.id} has already ended.")
        tasks = tasks_of(job, self._chain.state)
        if any(task.phase >= Phase.TRAINING and task.outcome is None for task in tasks):
            text = "Cancelling: a trainer has begun, so it may finish, but no other will be hired."
            self.jobs.add_event(job.id, EventKind.CANCELLING.event(text))
        return self.jobs.update(job.id, state=JobState.CANCELLING, was_cancelled=True)

    def _why_not_posted(self, job: Job) -> str:
        refusal = self.jobs.last_event(job.id, EventKind.NOT_POSTED)
        return "Cancelled." if job.progress.was_cancelled or refusal is None else refusal.text

    def _abandon(self, job: Job, why: str) -> Job:
        shutil.rmtree(self._home.job_folder(job.id), ignore_errors=True)
        self.jobs.add_event(job.id, EventKind.ABANDONED.event(why))
        return self.jobs.update(job.id, state=JobState.ABANDONED)

    def shutdown_warnings(self) -> list[str]:
        running = sorted(self._running)
        return [f"Job {job_id} carries on when this node starts again." for job_id in running]


async def _retry(handle: JobHandle, step: Callable[[], Awaitable[None]]) -> None:
    """Repeat a step until it succeeds, and tell the user what holds it up."""

    async def attempt() -> None:
        try:
            await step()
        except (PeertuneError, OSError) as error:
            handle.emit(EventKind.TROUBLE.event(f"Held up, and trying again: {error}", error))
            raise

    await retry_forever(attempt)
