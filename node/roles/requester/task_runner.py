"""One task from its requester's side: post, release the rows, assign, answer the verdict, fetch."""

from collections.abc import Callable
from contextlib import suppress
from functools import partial
from pathlib import Path

import trio

from contracts.rpc import InsufficientFundsError, RevertedError
from node.chain.interface import wait_for_task
from node.common.concurrency import background_tasks, in_thread
from node.common.files import link_or_copy, write_atomically
from node.common.logs import current_task
from node.jobs.attempts import needs_posting, next_posting, tasks_of, why_give_up
from node.jobs.events import EventWriter
from node.jobs.folder import JobFolder
from node.jobs.rounds import history_of, usable_adapters
from node.jobs.store import Job, JobEvent, JobState, JobStore, Posting
from node.peer.blob_store import KEEP_S
from node.peer.context import Peer
from node.roles.appeals import answer_verdicts
from node.roles.audit import AuditRun
from node.roles.requester.bidding import BidCollector
from node.roles.requester.stall_detector import StallDetector
from node.roles.requester.votes import VoteCollector
from node.roles.task_inputs import fetch_adapter
from node.worker.messages import Worker
from protocol.access import is_payable
from protocol.errors import LocalError, PeerError, PeertuneError
from protocol.job_plan import Slot
from protocol.ledger import Phase, Task
from protocol.messages import Announcement, Item, Progress, Want
from protocol.reputation import Reputation
from protocol.task import Spec
from protocol.votes import Verdict
from protocol.witness import disputes


class TaskRunner:
    def __init__(
        self, peer: Peer, book: JobStore, worker: Worker, view: Callable[[], Reputation]
    ) -> None:
        self.peer = peer
        self._book = book
        self._worker = worker
        self._hiring = BidCollector(peer, book, view)
        self.narrator = EventWriter(book, peer.chain)
        self.votes = VoteCollector(peer, book)
        self._watched: dict[bytes, tuple[str, Posting]] = {}
        self._pulses: dict[bytes, StallDetector] = {}
        self._splitting = trio.Lock()
        peer.on_told(Progress, self._take_progress)

    async def see_through(self, job_id: str, slot: Slot) -> None:
        """Until the place's last task has settled, and all that it gave is in the home."""
        peer, state = self.peer, self.peer.chain.state
        while True:
            job = self._book.find(job_id)
            if postings := job.postings_in(slot):
                current_task.set(postings[-1].task)
                is_posted = postings[-1].task in state.tasks
                if not (
                    is_posted or await post(peer, self._book, self.narrator, job, postings[-1])
                ):
                    return
                await self._see_settled(job, postings[-1])
            job = self._book.find(job_id)
            if not needs_posting(job, state, slot):
                return
            posting = next_posting(job, state, peer.network_file, peer.rules, slot, peer.address)
            if isinstance(posting, str):
                text = f"Not posting it{' again' * bool(postings)}: {posting}."
                self.narrator.say_of(job, slot, JobEvent("not posted", text))
                return
            if postings:
                text = "Posting it again, for another trainer."
                self.narrator.say(job, postings[-1], JobEvent("reposted", text))
            self._book.update(job_id, postings=(*job.postings, posting))

    async def _see_settled(self, job: Job, posting: Posting) -> None:
        chain = self.peer.chain
        if chain.state.tasks[posting.task].outcome is None:
            await self.lay_out_files(job, posting)
            helpers = (partial(x, job, posting) for x in (self.narrator.follow, self._steer))
            self._watched[posting.task] = job.id, posting
            try:
                async with background_tasks(*helpers):
                    await wait_for_task(chain, posting.task, lambda task: task.outcome)
            finally:
                del self._watched[posting.task]
        self._pulses.pop(posting.task, None)
        self.narrator.catch_up(job, posting)
        task = chain.state.tasks[posting.task]
        await self.votes.fetch_once(task)
        if task.outcome == Verdict.ACCEPTED:
            await self._keep_adapter(job.id, posting, task)

    async def lay_out_files(self, job: Job, posting: Posting) -> None:
        """The blob store serves each only to those entitled to it, and only when they are."""
        peer, spec, folder = self.peer, posting.spec, JobFolder(self.peer.home, job.id)
        seed = await peer.split_seed(peer.chain.state.tasks[posting.task], spec)
        async with self._splitting:
            await in_thread(lambda: folder.split(job.course, seed))
        round_, shard = job.course.slot_of(spec)
        files = {
            Item.TRAINING_ROWS: folder.training_rows(shard),
            Item.HELD_OUT_ROWS: folder.held_out_rows,
        }
        if spec.start_adapter is not None:
            files[Item.START_ADAPTER] = (
                folder.adapter(spec.start_adapter) if round_ else folder.start
            )
        for item, path in files.items():
            await in_thread(
                partial(link_or_copy, path, peer.blob_store.path(Want(posting.task, item)))
            )
        announcement = peer.seal(Announcement(posting.task, spec))
        write_atomically(peer.blob_store.path(Want(posting.task, Item.ANNOUNCEMENT)), announcement)

    async def _steer(self, job: Job, posting: Posting) -> None:
        chain = self.peer.chain
        while (task := chain.state.tasks[posting.task]).phase < Phase.CHECKING:
            with suppress(RevertedError):  # The task moved on meanwhile.
                if task.phase != Phase.TRAINING and self._is_given_up(job.id, posting):
                    await chain.send(chain.contracts.cancel(task.terms))
                elif task.phase == Phase.OPEN:
                    is_wanted = partial(self._needs_trainer, job.id, posting)
                    await self._hiring.hire(job.id, posting, is_wanted)
                elif task.phase == Phase.TRAINING and self._has_stalled(task):
                    await chain.send(chain.contracts.challenge(task.terms))
            await chain.changed()
        if task.outcome is None:
            grounds = partial(self._grounds_for_appeal, job, posting)
            await answer_verdicts(self.peer, posting.task, grounds)

    def _needs_trainer(self, job_id: str, posting: Posting) -> bool:
        is_open = self.peer.chain.state.tasks[posting.task].phase == Phase.OPEN
        return is_open and not self._is_given_up(job_id, posting)

    def _is_given_up(self, job_id: str, posting: Posting) -> bool:
        job = self._book.find(job_id)
        slot = job.course.slot_of(posting.spec)
        why = why_give_up(job, self.peer.chain.state, slot)
        if why := "its round has gone on without it" if job.is_closed(slot.round) else why:
            self.narrator.say(job, posting, JobEvent("given up", f"Withdrawing the task: {why}."))
        return bool(why) or job.state == JobState.CANCELLING

    def _has_stalled(self, task: Task) -> bool:
        now = self.peer.chain.state.head.time
        return self._pulse(task).calls_for_challenge(task, self.peer.rules, now)

    def _pulse(self, task: Task) -> StallDetector:
        if task.id not in self._pulses or self._pulses[task.id].attempt != len(task.attempts):
            self._pulses[task.id] = StallDetector(
                len(task.attempts), self.peer.chain.state.head.time
            )
        return self._pulses[task.id]

    def _take_progress(self, trainer: str, progress: Progress) -> None:
        task = self.peer.chain.state.open_tasks.get(progress.task)
        if task is None or task.id not in self._watched or task.trainer != trainer:
            raise PeerError("you are not training a task of this node's")
        if not 1 <= progress.steps_done <= task.terms.steps:
            raise PeerError("the task has no such step")
        self._pulse(task).hear(progress.steps_done, self.peer.chain.state.head.time)
        job_id, posting = self._watched[task.id]
        with suppress(LocalError):  # A full disk costs a line of the story, and nothing more.
            self.narrator.step(self._book.find(job_id), posting, progress)

    async def _grounds_for_appeal(
        self, job: Job, posting: Posting, task: Task, group: int
    ) -> str | None:
        """Without a check of its own, a requester leaves appeals to the outvoted verifier."""
        if not job.recheck:
            return None
        task = await wait_for_task(self.peer.chain, task.id, lambda task: task.is_decided)
        if not is_payable(task):
            return None
        say = partial(self.narrator.say, job, posting)
        say(JobEvent("recheck", "Repeating the verifiers' checks here."))
        until = task.checks[group].deadline - task.terms.appeal_s // 2
        inspection = AuditRun(self.peer, self._worker, task, group, Path(job.model_folder), until)
        try:
            finding = await inspection.run()
        except PeertuneError as error:
            say(JobEvent("no recheck", f"Could not repeat the checks. {error}"))
            return None
        if finding.ballot.verdict != Verdict.ACCEPTED:
            return finding.detail
        if disputes(finding.ballot, task.checks[group].ballots, task.terms.half_precision):
            return "most verifiers' evidence differs from this node's own"
        return None

    async def _keep_adapter(self, job_id: str, posting: Posting, task: Task) -> None:
        """It is paid for, so it is asked for until it comes, or the job has another to give."""
        assert task.commitment
        job, state = self._book.find(job_id), self.peer.chain.state
        kept = JobFolder(self.peer.home, job_id).adapter(task.commitment.adapter_hash)
        if kept.exists() or job.is_closed(job.course.slot_of(posting.spec).round):
            return
        try:
            fetched = await fetch_accepted_adapter(self.peer, posting.spec, task)
        except PeerError as error:
            job, folder = self._book.find(job_id), JobFolder(self.peer.home, job_id)
            history, now = history_of(job, state), state.head.time
            others = await in_thread(lambda: usable_adapters(job, history, folder))
            if not can_spare(job, task, now, round_has_another=bool(others)):
                if others or job.rounds:
                    raise PeerError(f"{error}. `peertune cancel` ends without it.") from error
                raise
            self.narrator.say(job, posting, JobEvent("lost", f"Going on without it, as {error}."))
        else:
            await in_thread(lambda: link_or_copy(fetched, kept))


_RETRY_S = 5


async def post(
    peer: Peer, book: JobStore, narrator: EventWriter, job: Job, posting: Posting
) -> bool:
    """A task's id is the hash of its terms, so posting again after a crash cannot pay twice."""
    slot = job.course.slot_of(posting.spec)
    patience_s = peer.rules.open_s if tasks_of(job, peer.chain.state) else 0
    # Not by the chain's clock, which leaps when a devnet resumes.
    give_up_at = trio.current_time() + patience_s
    while (error := await _refusal(peer, posting)) is not None:
        may_pass = isinstance(error, InsufficientFundsError) or error.reason == "too few verifiers"
        if may_pass and trio.current_time() < give_up_at:
            text = f"Cannot post it yet, so trying for {patience_s // 60:,} minutes. {error}"
            narrator.say_of(job, slot, JobEvent("waiting to post", text))
            await trio.sleep(_RETRY_S)
            job = book.find(job.id)
            if job.state == JobState.RUNNING and not job.is_closed(slot.round):
                continue
        narrator.say_of(job, slot, JobEvent("not posted", f"The task could not be posted. {error}"))
        others = (each for each in book.find(job.id).postings if each != posting)
        book.update(job.id, postings=tuple(others))
        return False
    return True


async def _refusal(peer: Peer, posting: Posting) -> RevertedError | InsufficientFundsError | None:
    chain = peer.chain
    refund_is_due = bool(chain.state.owed_wei(peer.address))
    try:
        await chain.send(chain.contracts.post(posting.terms))
    except (RevertedError, InsufficientFundsError) as error:
        await chain.changed()
        if posting.task in chain.state.tasks:
            return None
        if isinstance(error, InsufficientFundsError) and refund_is_due:
            raise LocalError("A refund is on its way, and the budget needs it.") from error
        if isinstance(error, RevertedError) and error.reason == "already posted":
            raise
        return error
    return None


_TRY_S = 300
_LEAST_PROGRESS_BYTES = 2**20  # In a try. A trickle must not hold a round for ever.


async def fetch_accepted_adapter(peer: Peer, spec: Spec, task: Task) -> Path:
    """Raises `PeerError` after two idle tries in a row: one can pass while this node is offline."""
    assert task.commitment and task.trainer
    want, adapter_hash = Want(task.id, Item.ADAPTER), task.commitment.adapter_hash
    sources = list(dict.fromkeys([task.trainer, *task.verifiers]))
    most_bytes, idle_tries = peer.blob_store.bytes_under_way(want), 0
    while True:
        try:
            until = peer.chain.state.head.time + _TRY_S
            return await fetch_adapter(peer, want, spec, adapter_hash, sources, until)
        except PeerError:
            held_bytes = peer.blob_store.bytes_under_way(want)
            idle_tries = 0 if held_bytes >= most_bytes + _LEAST_PROGRESS_BYTES else idle_tries + 1
            most_bytes = max(most_bytes, held_bytes)
            if idle_tries == 2:
                raise


def can_spare(job: Job, task: Task, now: int, *, round_has_another: bool) -> bool:
    """A last round holds no other up, so it asks for as long as peers keep an adapter."""
    if job.state == JobState.CANCELLING:
        return round_has_another or bool(job.rounds)
    is_last = len(job.rounds) == job.course.rounds - 1
    return round_has_another and (not is_last or now > task.closed_at + KEEP_S)
