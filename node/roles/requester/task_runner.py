"""The steps of one task on its requester's side. `job_runner` takes them in this order."""

from contextlib import suppress
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import cast

import trio

from contracts.rpc import InsufficientFundsError, RevertCode, RevertedError
from node.chain.interface import Chain, ChainV1, ChainV2, wait_for_task
from node.common.concurrency import background_tasks, in_thread
from node.common.files import link_or_copy, write_atomically
from node.jobs.attempts import tasks_of, why_give_up
from node.jobs.events import EventKind
from node.jobs.handle import JobHandle
from node.jobs.records import AnyPosting, Job, JobState
from node.jobs.rounds import history_of, usable_adapters
from node.peer.blob_store import KEEP_S, BlobStore
from node.peer.messenger import Messenger
from node.peer.task_inputs import TaskInputs
from node.roles.requester.bidding import BidCollector
from node.roles.requester.stall_detector import StallDetector
from node.roles.v1 import appeals
from node.roles.v1.review import VerdictReview
from node.roles.v2 import disputes
from node.roles.v2.evidence import AuditTools
from node.roles.v2.review import RequesterReview
from node.worker.messages import Worker
from protocol.errors import LocalError, PeerError
from protocol.ledger import Phase
from protocol.messages import Item, Progress, Want, announcement_of
from protocol.rules import Tariff
from protocol.task import Spec
from protocol.versions import AnyTask

_POST_RETRY_S = 5
_STALE_FEE = (RevertCode.FEE_TOO_LOW, RevertCode.FEE_TOO_HIGH)
_SILENT_CHAIN_S = 60
_DOWNLOAD_TRY_S = 300
_MIN_PROGRESS_BYTES = 2**20  # In one try at a download. A trickle must not hold a round for ever.


@dataclass(frozen=True)
class _OpenTask:
    handle: JobHandle
    posting: AnyPosting


class TaskRunner:
    """Posts a job's tasks, shares their files, sees them settled and downloads their adapters."""

    def __init__(
        self,
        chain: Chain,
        messenger: Messenger,
        blob_store: BlobStore,
        worker: Worker,
        tariff: Tariff,
        bids: BidCollector,
    ) -> None:
        self._chain = chain
        self._messenger = messenger
        self._blob_store = blob_store
        self._inputs = TaskInputs(chain, messenger, blob_store)
        self._worker = worker
        self._tariff = tariff
        self._bids = bids
        self._open: dict[bytes, _OpenTask] = {}
        self._stall_detectors: dict[bytes, StallDetector] = {}
        self._splitting = trio.Lock()
        messenger.on_message(Progress, self._on_progress)

    async def post(self, handle: JobHandle, posting: AnyPosting) -> bool:
        """Put the task on chain, with its budget in escrow. If that fails, drop the posting.

        A job that is under way waits out a shortage of verifiers or of funds. A task's id is the
        hash of its terms, so posting again after a crash cannot pay twice.
        """
        slot = handle.job.plan.slot_of(posting.spec)
        is_under_way = bool(tasks_of(handle.job, self._chain.state))
        timeout_s = self._chain.contracts.rules.open_s if is_under_way else 0
        # Not by the chain's clock, which leaps when a devnet resumes.
        give_up_at = trio.current_time() + timeout_s
        while (error := await self._send_posting(posting)) is not None:
            if isinstance(error, RevertedError) and error.code in _STALE_FEE:
                handle.update(postings=tuple(x for x in handle.job.postings if x != posting))
                raise LocalError(f"The price of gas has moved, so the fees are set again. {error}")
            may_pass = (
                isinstance(error, InsufficientFundsError)
                or error.code == RevertCode.TOO_FEW_VERIFIERS
            )
            if may_pass and trio.current_time() < give_up_at:
                text = f"Cannot post it yet, so trying for {timeout_s // 60:,} minutes. {error}"
                handle.emit_for_slot(slot, EventKind.WAITING.event(text, "to post"))
                await trio.sleep(_POST_RETRY_S)
                if handle.job.state == JobState.RUNNING and not handle.job.is_closed(slot.round):
                    continue
            text = f"The task could not be posted. {error}"
            handle.emit_for_slot(slot, EventKind.NOT_POSTED.event(text))
            handle.update(postings=tuple(each for each in handle.job.postings if each != posting))
            return False
        return True

    async def _send_posting(
        self, posting: AnyPosting
    ) -> RevertedError | InsufficientFundsError | None:
        """Send the transaction, and return the refusal if it is turned down."""
        chain = self._chain
        refund_is_due = bool(chain.state.owed_wei(self._messenger.address))
        try:
            await chain.send(chain.contracts.post(posting.terms))
        except (RevertedError, InsufficientFundsError) as error:
            await chain.changed()
            if posting.task in chain.state.tasks:
                return None
            if isinstance(error, InsufficientFundsError) and refund_is_due:
                raise LocalError("A refund is on its way, and the budget needs it.") from error
            if isinstance(error, RevertedError) and error.code == RevertCode.ALREADY_POSTED:
                raise
            return error
        return None

    async def share_files(self, handle: JobHandle, posting: AnyPosting) -> None:
        """Put the rows and the spec in the blob store, which serves only those entitled to them."""
        plan, spec, folder = handle.job.plan, posting.spec, handle.folder
        seed = await self._inputs.split_seed(self._chain.state.tasks[posting.task], spec)
        async with self._splitting:
            await in_thread(lambda: folder.split(plan, seed))
        slot = plan.slot_of(spec)
        files = {
            Item.TRAINING_ROWS: folder.training_rows(slot.shard),
            Item.HELD_OUT_ROWS: folder.held_out_rows,
        }
        if spec.start_adapter is not None:
            start = folder.adapter(spec.start_adapter) if slot.round else folder.start
            files[Item.START_ADAPTER] = start
        if spec.start_moments and folder.moments(spec.start_moments.hash).exists():
            files[Item.START_MOMENTS] = folder.moments(spec.start_moments.hash)
        for item, path in files.items():
            shared = self._blob_store.path(Want(posting.task, item))
            await in_thread(partial(link_or_copy, path, shared))
        announcement = self._messenger.seal(announcement_of(posting.task, spec))
        write_atomically(self._blob_store.path(Want(posting.task, Item.ANNOUNCEMENT)), announcement)

    async def run_until_settled(self, handle: JobHandle, posting: AnyPosting) -> None:
        """Act on each phase of the task, and tell the user of it, until it is settled."""
        self._open[posting.task] = _OpenTask(handle, posting)
        try:
            async with background_tasks(
                partial(self._emit_changes, handle, posting),
                partial(self._act_on_phases, handle, posting),
            ):
                await wait_for_task(self._chain, posting.task, lambda task: task.outcome)
        finally:
            del self._open[posting.task]
        self._stall_detectors.pop(posting.task, None)

    async def _emit_changes(self, handle: JobHandle, posting: AnyPosting) -> None:
        chain, emitted = self._chain, None
        while True:
            if (task := chain.state.tasks[posting.task]) is not emitted:
                handle.emit_task_state(posting, task)
                emitted = task
            with trio.move_on_after(_SILENT_CHAIN_S) as silence:
                await chain.changed()
            if silence.cancelled_caught:
                text = "The chain gives no new blocks. Waiting for it."
                handle.emit(EventKind.SILENT_CHAIN.event(text, chain.state.head.block))

    async def _act_on_phases(self, handle: JobHandle, posting: AnyPosting) -> None:
        chain = self._chain

        def needs_trainer() -> bool:
            is_open = chain.state.tasks[posting.task].phase == Phase.OPEN
            return is_open and not self._should_withdraw(handle, posting)

        while (task := chain.state.tasks[posting.task]).phase < Phase.CHECKING:
            with suppress(RevertedError):  # The task moved on meanwhile.
                if task.phase != Phase.TRAINING and self._should_withdraw(handle, posting):
                    await chain.send(chain.contracts.cancel(task.terms))
                elif task.phase == Phase.OPEN:
                    await self._bids.assign_trainer(handle, posting, needs_trainer)
                elif task.phase == Phase.TRAINING and self._has_stalled(task):
                    await chain.send(chain.contracts.challenge(task.terms))
            await chain.changed()
        if task.outcome is None:
            await self._answer_verdicts(handle, posting)

    async def _answer_verdicts(self, handle: JobHandle, posting: AnyPosting) -> None:
        address, task_id = self._messenger.address, posting.task
        if posting.spec.version == 2:
            tools = AuditTools(
                cast(ChainV2, self._chain),
                self._messenger,
                self._blob_store,
                self._worker,
                self._tariff,
            )
            objection = RequesterReview(tools, handle, posting).objection
            await disputes.answer_verdicts(tools.chain, address, task_id, objection)
            return
        chain = cast(ChainV1, self._chain)
        review = VerdictReview(
            chain=chain,
            messenger=self._messenger,
            blob_store=self._blob_store,
            worker=self._worker,
            tariff=self._tariff,
            handle=handle,
            posting=posting,
        )
        await appeals.answer_verdicts(chain, address, task_id, review.grounds_for_appeal)

    def _should_withdraw(self, handle: JobHandle, posting: AnyPosting) -> bool:
        job = handle.job
        slot = job.plan.slot_of(posting.spec)
        if job.is_closed(slot.round):
            why: str | None = "its round has gone on without it"
        else:
            why = why_give_up(job, self._chain.state, slot)
        if why:
            handle.emit_for_task(posting, EventKind.GIVEN_UP.event(f"Withdrawing the task: {why}."))
        return bool(why) or job.state == JobState.CANCELLING

    def _on_progress(self, trainer: str, progress: Progress) -> None:
        task = self._chain.state.open_tasks.get(progress.task)
        if task is None or task.id not in self._open or task.trainer != trainer:
            raise PeerError("you are not training a task of this node's")
        if not 1 <= progress.steps_done <= task.terms.steps:
            raise PeerError("the task has no such step")
        self._stall_detector(task).record_step(progress.steps_done, self._chain.state.head.time)
        own = self._open[task.id]
        with suppress(LocalError):  # A full disk costs one event, and nothing more.
            own.handle.emit_step(own.posting, task, progress)

    def _has_stalled(self, task: AnyTask) -> bool:
        rules, now = self._chain.contracts.rules, self._chain.state.head.time
        return self._stall_detector(task).calls_for_challenge(task, rules, now)

    def _stall_detector(self, task: AnyTask) -> StallDetector:
        detector, attempt = self._stall_detectors.get(task.id), len(task.attempts)
        if detector is None or detector.attempt != attempt:
            detector = StallDetector(attempt, self._chain.state.head.time)
            self._stall_detectors[task.id] = detector
        return detector

    async def download_adapter(self, handle: JobHandle, posting: AnyPosting, task: AnyTask) -> None:
        """Download the accepted adapter. Raises `PeerError` to be tried again, as it is paid for.

        It is given up only if the job has another adapter to give.
        """
        assert task.commitment
        folder, state = handle.folder, self._chain.state
        kept = folder.adapter(task.commitment.adapter_hash)
        if kept.exists() or handle.job.is_closed(handle.job.plan.slot_of(posting.spec).round):
            return
        try:
            fetched = await self._download_while_it_advances(posting.spec, task)
        except PeerError as error:
            job, now = handle.job, state.head.time
            others = await in_thread(partial(usable_adapters, job, history_of(job, state), folder))
            if not can_spare(job, task, now, round_has_another=bool(others)):
                if others or job.rounds:
                    raise PeerError(f"{error}. `peertune cancel` ends without it.") from error
                raise
            handle.emit_for_task(posting, EventKind.LOST.event(f"Going on without it, as {error}."))
        else:
            await in_thread(lambda: link_or_copy(fetched, kept))

    async def _download_while_it_advances(self, spec: Spec, task: AnyTask) -> Path:
        """Download the adapter, for as long as it makes progress.

        Raises `PeerError` after two idle tries in a row: one can pass while this node is offline.
        """
        assert task.commitment and task.trainer
        want, adapter_hash = Want(task.id, Item.ADAPTER), task.commitment.adapter_hash
        sources = list(dict.fromkeys([task.trainer, *task.verifiers]))
        most_bytes, idle_tries = self._blob_store.bytes_under_way(want), 0
        while True:
            try:
                until = self._chain.state.head.time + _DOWNLOAD_TRY_S
                return await self._inputs.adapter(want, spec, adapter_hash, sources, until)
            except PeerError:
                held_bytes = self._blob_store.bytes_under_way(want)
                idle_tries = 0 if held_bytes >= most_bytes + _MIN_PROGRESS_BYTES else idle_tries + 1
                most_bytes = max(most_bytes, held_bytes)
                if idle_tries == 2:
                    raise


def can_spare(job: Job, task: AnyTask, now: int, *, round_has_another: bool) -> bool:
    """Whether the job may go on without a paid adapter that has not come.

    A last round holds no other up, so it asks for as long as peers keep an adapter.
    """
    if job.state == JobState.CANCELLING:
        return round_has_another or bool(job.rounds)
    is_last = len(job.rounds) == job.plan.rounds - 1
    return round_has_another and (not is_last or now > task.closed_at + KEEP_S)
