"""An order's life: accepted at once, then priced, held to the caps, started and followed."""

import logging
import time
from functools import partial
from pathlib import Path

import trio
from msgspec.structs import replace

from node.api.errors import RefusalError
from node.api.openai.idempotency import Try, repeated_order
from node.api.openai.orders import ORDER_PREFIX, Ending, Order, Status
from node.api.openai.paging import new_stamp
from node.api.openai.params import JobParams, job_request
from node.api.openai.spending import DAY_S, committed_wei, require_within
from node.api.openai.uploads import Upload, Uploads
from node.chain.interface import Chain
from node.chain.reconcile import retry_forever
from node.common.config import SpendingCaps
from node.common.data_errors import DataFileError
from node.jobs.attempts import tasks_of, why_give_up
from node.jobs.events import EventKind
from node.jobs.outcome import summarise_outcome
from node.jobs.records import Job, JobState
from node.jobs.rounds import history_of
from node.roles.requester.job_runner import Requester
from node.store.database import Database
from node.store.home import Home
from protocol.errors import PeertuneError, UserError
from protocol.ledger import Phase
from protocol.votes import Verdict

MAX_UNPRICED = 100
CANCEL_PATIENCE_S = 10
_QUOTES_AT_ONCE = 4
_NOT_STARTED = (JobState.QUOTED, JobState.ABANDONED)
_ENDED = (JobState.FINISHED, JobState.ABANDONED)
logger = logging.getLogger(__name__)


class JobManager:
    def __init__(
        self, requester: Requester, chain: Chain, home: Home, database: Database, caps: SpendingCaps
    ) -> None:
        self.requester = requester
        self.chain = chain
        self.home = home
        self._database = database
        self._jobs = requester.jobs
        self._caps = caps
        self.uploads = Uploads(home.uploads, database)
        self.orders = {order.id: order for order in database.all(Order)}
        self._quoting: dict[str, trio.CancelScope] = {}
        self._turns = trio.CapacityLimiter(_QUOTES_AT_ONCE)
        self._take_up, self._taken_up = trio.open_memory_channel[str](float("inf"))
        for order in self.orders.values():
            if order.ending is None:
                self._take_up.send_nowait(order.id)

    async def run(self) -> None:
        """Whatever a cancellation interrupts is taken up again by the next run."""
        async with trio.open_nursery() as nursery:
            async for order_id in self._taken_up:
                nursery.start_soon(retry_forever, partial(self._see_through, order_id))

    def accept(self, params: JobParams, this: Try) -> Order:
        """It never yields, so of two tries that arrive together, the second finds the first."""
        count, now = this.count or 0, time.time()
        if order := repeated_order(self.orders.values(), params, this):
            tries = tuple(sorted({*order.tries, count}))
            return self._save(replace(order, tries=tries, tried_at=now))
        training, validation = self._path(params.training_file, "training_file"), None
        if params.validation_file is not None:
            validation = self._path(params.validation_file, "validation_file")
        request = job_request(params, training, validation)
        if len(self._unpriced()) >= MAX_UNPRICED:
            message = f"{MAX_UNPRICED} jobs are waiting to be priced. Try again later."
            raise RefusalError(message, status=429, code="rate_limit_exceeded")
        order_id = ORDER_PREFIX + new_stamp()
        order = self._save(Order(order_id, now, params, request, this.key, (count,), now))
        self._take_up.send_nowait(order_id)
        return order

    async def cancel(self, order: Order) -> Order:
        """Waits a little for the refund, so that the reply can already say "cancelled"."""
        job = self.job_of(order)
        if job is not None:
            order = self._end_if_over(order, job)
        if order.ending is not None:
            if order.ending.status != Status.CANCELLED:
                raise RefusalError(f"{order.id} has already {order.ending.status}.")
            return order
        if job is None:
            order = self._end(order, Status.CANCELLED, "Cancelled before anything was spent.")
            if order.id in self._quoting:
                self._quoting[order.id].cancel()
            return order
        self.requester.cancel(job)
        self._save(replace(order, is_cancelled=True))
        with trio.move_on_after(0 if self._has_trainer(job) else CANCEL_PATIENCE_S):
            await self._follow(order.id, job.id)
        return self.orders[order.id]

    def delete(self, upload: Upload) -> None:
        for order in self._unpriced():
            if upload.id in (order.params.training_file, order.params.validation_file):
                message = f"{order.id} has yet to read {upload.id}. Wait, or cancel that job."
                raise RefusalError(message, status=409, code="file_in_use")
        self.uploads.delete(upload)

    def job_of(self, order: Order) -> Job | None:
        """None until it starts. If the node stopped just before that, the quote is void."""
        job = self._jobs.find(order.job) if order.job else None
        return job if job and (order.started_at or job.state not in _NOT_STARTED) else None

    def status(self, order: Order) -> Status:
        if order.ending is not None:
            return order.ending.status
        if (job := self.job_of(order)) is None:
            return Status.VALIDATING_FILES
        return Status.RUNNING if self._has_trainer(job) else Status.QUEUED

    async def _see_through(self, order_id: str) -> None:
        order = self.orders[order_id]
        if order.ending is None and self.job_of(order) is None:
            try:
                with self._quoting.setdefault(order_id, trio.CancelScope()):
                    await self._quote_and_start(order_id)
            finally:
                del self._quoting[order_id]
        order = self.orders[order_id]
        if order.ending is None and order.job is not None:
            self._save(replace(order, started_at=order.started_at or time.time()))
            await self._follow(order_id, order.job)

    async def _quote_and_start(self, order_id: str) -> None:
        try:
            async with self._turns:
                job = await self.requester.quote(self.orders[order_id].request)
        except Exception as error:
            self._fail(self.orders[order_id], error)
            return
        # Nothing from here on yields, so two orders cannot both take the last of the day's cap.
        order = self.orders[order_id]
        if order.ending is not None:
            self.requester.cancel(job)
            return
        try:
            require_within(
                self._caps, self.chain.contracts.rules, job.quote.budget_wei, self._today()
            )
        except RefusalError as error:
            self._jobs.add_event(job.id, EventKind.OVER_THE_CAP.event(str(error)))
            self.requester.cancel(job)
            self._fail(order, error)
        else:
            self._save(replace(order, job=job.id))
            self.requester.start(job)

    def _today(self) -> list[int]:
        since, state = time.time() - DAY_S, self.chain.state
        return [
            committed_wei(self._jobs.find(order.job), state)
            for order in self.orders.values()
            if order.job and (order.ending is None or order.ending.at > since)
        ]

    async def _follow(self, order_id: str, job_id: str) -> None:
        while not self._end_if_over(self.orders[order_id], self._jobs.find(job_id)).ending:
            await self._jobs.changed(job_id)

    def _end_if_over(self, order: Order, job: Job) -> Order:
        if order.ending is not None or job.state not in _ENDED:
            return order
        state = self.chain.state
        if job.state == JobState.ABANDONED:
            abandoned = self._jobs.last_event(job.id, EventKind.ABANDONED)
            assert abandoned
            why, code, is_cancelled = abandoned.text, "not_posted", job.progress.was_cancelled
        elif job.rounds:
            history = history_of(job, state)
            if history.is_complete:
                return self._end(order, Status.SUCCEEDED, "The job has succeeded.")
            why = f"The job stopped at step {history.steps_done:,}: {job.progress.why_stopped}."
            code, is_cancelled = "stopped_early", job.progress.was_cancelled
        else:
            history = history_of(job, state)
            summary = summarise_outcome(history, last := history.last, self.requester.votes.of)
            is_withdrawn = last is not None and last.state.outcome == Verdict.CANCELLED
            place = job.plan.slot_of(job.postings[-1].spec)
            gave_up = why_give_up(job, state, place) if is_withdrawn else None
            why = f"The job ended with no adapter: {gave_up or summary['reason']}."
            # `peertune cancel` and the dashboard can cancel it too.
            code, is_cancelled = f"task_{summary['verdict']}", is_withdrawn and not gave_up
            if job.plan.tasks > 1:  # A round that has failed withdraws its other tasks.
                is_cancelled = job.progress.was_cancelled
        if order.is_cancelled or is_cancelled:
            return self._end(order, Status.CANCELLED, "The job was cancelled.")
        return self._end(order, Status.FAILED, why, code)

    def _fail(self, order: Order, error: Exception) -> None:
        message, param = str(error), None
        code = "invalid_job" if isinstance(error, UserError) else "server_error"
        if isinstance(error, RefusalError):
            code = error.code or code
        elif isinstance(error, DataFileError) and (upload := self.uploads.at(error.path)):
            message = message.replace(str(error.path), upload.filename)
            is_training = upload.id == order.params.training_file
            param = "training_file" if is_training else "validation_file"
            code = f"invalid_{param}"
        elif not isinstance(error, PeertuneError):
            logger.error("Could not price %s.", order.id, exc_info=error)
            message = "The node failed unexpectedly, and nothing was spent. See its log."
        if order.ending is None:
            self._end(order, Status.FAILED, message, code, param)

    def _end(
        self,
        order: Order,
        status: Status,
        message: str,
        code: str | None = None,
        param: str | None = None,
    ) -> Order:
        message = message.encode(errors="replace").decode()  # It may quote a damaged row.
        ending = Ending(status, message, time.time(), new_stamp(), code, param)
        return self._save(replace(order, ending=ending))

    def _has_trainer(self, job: Job) -> bool:
        """Whether one is bonded or has delivered. If the first fails, a job is queued again."""
        tasks = tasks_of(job, self.chain.state)
        latest = {job.plan.slot_of(each.spec): each.task for each in job.postings}.values()
        return any(x.phase == Phase.TRAINING or x.commitment for x in tasks if x.id in latest)

    def _unpriced(self) -> list[Order]:
        return [each for each in self.orders.values() if not (each.ending or each.started_at)]

    def _path(self, file_id: str, param: str) -> Path:
        if (upload := self.uploads.get(file_id)) is None:
            message = f"{param} should be the id of an uploaded file, and {file_id!r} is not."
            raise RefusalError(message, param=param, code="file_not_found")
        return self.uploads.path(upload)

    def _save(self, order: Order) -> Order:
        self._database.put(order.id, order)
        self.orders[order.id] = order
        return order
