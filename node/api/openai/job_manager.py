"""A fine-tuning job's life: accepted at once, then priced, capped, started and followed."""

import logging
import time
from functools import partial
from pathlib import Path

import trio
from msgspec.structs import replace

from node.api.errors import ApiError
from node.api.openai.idempotency import HttpAttempt, find_original
from node.api.openai.job_records import JOB_PREFIX, FinalStatus, FineTuningJob, FineTuningStatus
from node.api.openai.paging import new_sortable_id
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
CANCEL_WAIT_S = 10
_QUOTES_AT_ONCE = 4
_NOT_STARTED = (JobState.QUOTED, JobState.ABANDONED)
_ENDED = (JobState.FINISHED, JobState.ABANDONED)
logger = logging.getLogger(__name__)


class JobManager:
    """The owner of OpenAI's fine-tuning jobs, which runs each as a job of the requester's."""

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
        self.records = {record.id: record for record in database.all(FineTuningJob)}
        self._quoting: dict[str, trio.CancelScope] = {}
        self._quote_limiter = trio.CapacityLimiter(_QUOTES_AT_ONCE)
        self._enqueue, self._queue = trio.open_memory_channel[str](float("inf"))
        for record in self.records.values():
            if record.ending is None:
                self._enqueue.send_nowait(record.id)

    async def run(self) -> None:
        """Run each job until it ends. What a cancellation interrupts, the next run resumes."""
        async with trio.open_nursery() as nursery:
            async for record_id in self._queue:
                nursery.start_soon(retry_forever, partial(self._run_job, record_id))

    def accept(self, params: JobParams, attempt: HttpAttempt) -> FineTuningJob:
        """Record a new job, or find the one that this call has made already.

        It never yields, so of two attempts that arrive together, the second finds the first.
        """
        count, now = attempt.count or 0, time.time()
        if record := find_original(self.records.values(), params, attempt):
            tries = tuple(sorted({*record.tries, count}))
            return self._save(replace(record, tries=tries, tried_at=now))
        training, validation = self._path(params.training_file, "training_file"), None
        if params.validation_file is not None:
            validation = self._path(params.validation_file, "validation_file")
        request = job_request(params, training, validation)
        if len(self._unpriced()) >= MAX_UNPRICED:
            message = f"{MAX_UNPRICED} jobs are waiting to be priced. Try again later."
            raise ApiError(message, status=429, code="rate_limit_exceeded")
        record_id = JOB_PREFIX + new_sortable_id()
        record = self._save(
            FineTuningJob(record_id, now, params, request, attempt.key, (count,), now)
        )
        self._enqueue.send_nowait(record_id)
        return record

    async def cancel(self, record: FineTuningJob) -> FineTuningJob:
        """Cancel a job, and wait a little for the refund, so the reply can say that it ended."""
        job = self.job_of(record)
        if job is not None:
            record = self._end_if_over(record, job)
        if record.ending is not None:
            if record.ending.status != FineTuningStatus.CANCELLED:
                raise ApiError(f"{record.id} has already {record.ending.status}.")
            return record
        if job is None:
            record = self._end(
                record, FineTuningStatus.CANCELLED, "Cancelled before anything was spent."
            )
            if record.id in self._quoting:
                self._quoting[record.id].cancel()
            return record
        self.requester.cancel(job)
        self._save(replace(record, is_cancelled=True))
        with trio.move_on_after(0 if self._has_trainer(job) else CANCEL_WAIT_S):
            await self._follow(record.id, job.id)
        return self.records[record.id]

    def delete(self, upload: Upload) -> None:
        for record in self._unpriced():
            if upload.id in (record.params.training_file, record.params.validation_file):
                message = f"{record.id} has yet to read {upload.id}. Wait, or cancel that job."
                raise ApiError(message, status=409, code="file_in_use")
        self.uploads.delete(upload)

    def job_of(self, record: FineTuningJob) -> Job | None:
        """Find the requester's job, once it has started. A restart before that voids the quote."""
        job = self._jobs.find(record.job) if record.job else None
        return job if job and (record.started_at or job.state not in _NOT_STARTED) else None

    def status(self, record: FineTuningJob) -> FineTuningStatus:
        if record.ending is not None:
            return record.ending.status
        if (job := self.job_of(record)) is None:
            return FineTuningStatus.VALIDATING_FILES
        return FineTuningStatus.RUNNING if self._has_trainer(job) else FineTuningStatus.QUEUED

    async def _run_job(self, record_id: str) -> None:
        record = self.records[record_id]
        if record.ending is None and self.job_of(record) is None:
            try:
                with self._quoting.setdefault(record_id, trio.CancelScope()):
                    await self._quote_and_start(record_id)
            finally:
                del self._quoting[record_id]
        record = self.records[record_id]
        if record.ending is None and record.job is not None:
            self._save(replace(record, started_at=record.started_at or time.time()))
            await self._follow(record_id, record.job)

    async def _quote_and_start(self, record_id: str) -> None:
        try:
            async with self._quote_limiter:
                job = await self.requester.quote(self.records[record_id].request)
        except Exception as error:
            self._fail(self.records[record_id], error)
            return
        # Nothing from here on yields, so two jobs cannot both take the last of the day's cap.
        record = self.records[record_id]
        if record.ending is not None:
            self.requester.cancel(job)
            return
        try:
            require_within(
                self._caps,
                self.chain.contracts.rules,
                job.quote.budget_wei,
                self._committed_today(),
            )
        except ApiError as error:
            self._jobs.add_event(job.id, EventKind.OVER_THE_CAP.event(str(error)))
            self.requester.cancel(job)
            self._fail(record, error)
        else:
            self._save(replace(record, job=job.id))
            self.requester.start(job)

    def _committed_today(self) -> list[int]:
        since, state = time.time() - DAY_S, self.chain.state
        return [
            committed_wei(self._jobs.find(record.job), state)
            for record in self.records.values()
            if record.job and (record.ending is None or record.ending.at > since)
        ]

    async def _follow(self, record_id: str, job_id: str) -> None:
        while not self._end_if_over(self.records[record_id], self._jobs.find(job_id)).ending:
            await self._jobs.changed(job_id)

    def _end_if_over(self, record: FineTuningJob, job: Job) -> FineTuningJob:
        if record.ending is not None or job.state not in _ENDED:
            return record
        state = self.chain.state
        if job.state == JobState.ABANDONED:
            abandoned = self._jobs.last_event(job.id, EventKind.ABANDONED)
            assert abandoned
            why, code, is_cancelled = abandoned.text, "not_posted", job.progress.was_cancelled
        elif job.rounds:
            history = history_of(job, state)
            if history.is_complete:
                return self._end(record, FineTuningStatus.SUCCEEDED, "The job has succeeded.")
            why = f"The job stopped at step {history.steps_done:,}: {job.progress.why_stopped}."
            code, is_cancelled = "stopped_early", job.progress.was_cancelled
        else:
            history = history_of(job, state)
            summary = summarise_outcome(history, last := history.last, self.requester.votes.of)
            is_withdrawn = last is not None and last.state.outcome == Verdict.CANCELLED
            place = job.plan.slot_of(job.postings[-1].spec)
            gave_up = why_give_up(job, state, place) if is_withdrawn else None
            why = f"The job ended with no adapter: {gave_up or summary['reason']}."
            # `peertune cancel` can cancel it too.
            code, is_cancelled = f"task_{summary['verdict']}", is_withdrawn and not gave_up
            if job.plan.tasks > 1:  # A round that has failed withdraws its other tasks.
                is_cancelled = job.progress.was_cancelled
        if record.is_cancelled or is_cancelled:
            return self._end(record, FineTuningStatus.CANCELLED, "The job was cancelled.")
        return self._end(record, FineTuningStatus.FAILED, why, code)

    def _fail(self, record: FineTuningJob, error: Exception) -> None:
        message, param = str(error), None
        code = "invalid_job" if isinstance(error, UserError) else "server_error"
        if isinstance(error, ApiError):
            code = error.code or code
        elif isinstance(error, DataFileError) and (upload := self.uploads.at(error.path)):
            message = message.replace(str(error.path), upload.filename)
            is_validation = upload.id == record.params.validation_file
            param = "validation_file" if is_validation else "training_file"
            code = f"invalid_{param}"
        elif not isinstance(error, PeertuneError):
            logger.error("Could not price %s.", record.id, exc_info=error)
            message = "The node failed unexpectedly, and nothing was spent. See its log."
        if record.ending is None:
            self._end(record, FineTuningStatus.FAILED, message, code, param)

    def _end(
        self,
        record: FineTuningJob,
        status: FineTuningStatus,
        message: str,
        code: str | None = None,
        param: str | None = None,
    ) -> FineTuningJob:
        message = message.encode(errors="replace").decode()  # It may quote a damaged row.
        ending = FinalStatus(status, message, time.time(), new_sortable_id(), code, param)
        return self._save(replace(record, ending=ending))

    def _has_trainer(self, job: Job) -> bool:
        """Tell whether a trainer is at work or has delivered. A job can return to the queue."""
        tasks = tasks_of(job, self.chain.state)
        latest = {job.plan.slot_of(each.spec): each.task for each in job.postings}.values()
        return any(x.phase == Phase.TRAINING or x.commitment for x in tasks if x.id in latest)

    def _unpriced(self) -> list[FineTuningJob]:
        return [each for each in self.records.values() if not (each.ending or each.started_at)]

    def _path(self, file_id: str, param: str) -> Path:
        if (upload := self.uploads.get(file_id)) is None:
            message = f"{param} should be the id of an uploaded file, and {file_id!r} is not."
            raise ApiError(message, param=param, code="file_not_found")
        return self.uploads.path(upload)

    def _save(self, record: FineTuningJob) -> FineTuningJob:
        self._database.put(record.id, record)
        self.records[record.id] = record
        return record
