"""A fine-tuning job's events. The list only ever grows, so an event's position is its id."""

import math
from collections.abc import Iterator
from typing import NamedTuple

from node.api.openai.job_manager import JobManager
from node.api.openai.job_records import JOB_PREFIX, FineTuningJob, FineTuningStatus
from node.common.summaries import Json
from node.jobs.events import JobEvent
from node.jobs.records import Job
from protocol.money import format_coins

_CACHED_JOBS = 8


class FineTuningEvent(NamedTuple):
    """One message or set of metrics in a fine-tuning job's list of events."""

    at: float
    message: str
    level: str = "info"
    metrics: Json | None = None


def event_prefix(record: FineTuningJob) -> str:
    return f"ftevent-{record.id.removeprefix(JOB_PREFIX)}-"


def event_object(named: tuple[str, FineTuningEvent]) -> Json:
    event_id, event = named
    return {
        "object": "fine_tuning.job.event",
        "id": event_id,
        "created_at": int(event.at),
        "level": event.level,
        "message": event.message,
        "type": "metrics" if event.metrics else "message",
        "data": event.metrics or {},
    }


class EventFeed:
    """The source of jobs' events, with a cache, as a long job's are slow to read for each page."""

    def __init__(self, manager: JobManager) -> None:
        self._manager = manager
        self._cache: dict[str, list[FineTuningEvent]] = {}

    def of(self, record: FineTuningJob) -> dict[str, tuple[str, FineTuningEvent]]:
        prefix = event_prefix(record)
        named = ((f"{prefix}{at:09}", event) for at, event in enumerate(self._all_events(record)))
        return {each[0]: each for each in named}

    def _all_events(self, record: FineTuningJob) -> Iterator[FineTuningEvent]:
        yield FineTuningEvent(
            record.created_at, f"Validating the training file {record.params.training_file}."
        )
        job, ending = self._manager.job_of(record), record.ending
        if job is not None:
            started_at = record.started_at or record.created_at
            yield from (FineTuningEvent(started_at, note, "warn") for note in job.quote.notes)
            yield FineTuningEvent(started_at, _quote_message(job))
            yield from self._job_events(job)
        if ending is None:
            return
        if job is not None and (found := job.result.evaluation):
            before, after = found.loss_before, found.loss_after
            text = f"Loss on the validation file: {before:.4f} before, {after:.4f} after."
            losses = {"full_valid_loss": _finite(after), "base_valid_loss": _finite(before)}
            yield FineTuningEvent(ending.at, text, metrics=_step(job, job.spec.steps) | losses)
        yield FineTuningEvent(
            ending.at,
            ending.message,
            "error" if ending.status == FineTuningStatus.FAILED else "info",
        )

    def _job_events(self, job: Job) -> list[FineTuningEvent]:
        events = self._cache[job.id] = self._cache.pop(job.id, [])
        events += [
            _event(job, line) for line in self._manager.requester.jobs.events(job.id, len(events))
        ]
        if len(self._cache) > _CACHED_JOBS:
            del self._cache[next(iter(self._cache))]
        return events


def _quote_message(job: Job) -> str:
    budget = format_coins(job.quote.budget_wei, 6)
    return (
        f"Read {job.spec.data.rows:,} rows ({job.quote.shape}). Starting job {job.id}: "
        f"{job.spec.steps:,} steps, with a budget of {budget} coins."
    )


def _event(job: Job, line: JobEvent) -> FineTuningEvent:
    if line.steps_done is None or line.loss is None:
        return FineTuningEvent(line.time, line.text)
    metrics = _step(job, line.steps_done) | {"train_loss": _finite(line.loss)}
    return FineTuningEvent(line.time, line.text, metrics=metrics)


def _step(job: Job, step: int) -> Json:
    return {"step": step, "total_steps": job.spec.steps}


def _finite(loss: float) -> float | None:
    """JSON has no NaN."""
    return loss if math.isfinite(loss) else None
