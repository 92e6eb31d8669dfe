"""An order's story as OpenAI's events. It only ever grows, so an event's place is its id."""

import math
from collections.abc import Iterator
from typing import NamedTuple

from node.api.openai.job_manager import JobManager
from node.api.openai.orders import ORDER_PREFIX, Order, Status
from node.common.summaries import Json
from node.jobs.events import JobEvent
from node.jobs.records import Job
from protocol.money import format_coins

_STORIES_KEPT = 8


class Event(NamedTuple):
    at: float
    message: str
    level: str = "info"
    metrics: Json | None = None


def event_prefix(order: Order) -> str:
    return f"ftevent-{order.id.removeprefix(ORDER_PREFIX)}-"


def event_object(named: tuple[str, Event]) -> Json:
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


class Events:
    def __init__(self, desk: JobManager) -> None:
        self._desk = desk
        self._stories: dict[str, list[Event]] = {}  # A long one is slow to read for each page.

    def of(self, order: Order) -> dict[str, tuple[str, Event]]:
        prefix = event_prefix(order)
        named = ((f"{prefix}{at:09}", event) for at, event in enumerate(self._tell(order)))
        return {each[0]: each for each in named}

    def _tell(self, order: Order) -> Iterator[Event]:
        yield Event(order.created_at, f"Validating the training file {order.params.training_file}.")
        job, ending = self._desk.job_of(order), order.ending
        if job is not None:
            started_at = order.started_at or order.created_at
            yield from (Event(started_at, note, "warn") for note in job.quote.notes)
            yield Event(started_at, _priced(job))
            yield from self._story(job)
        if ending is None:
            return
        if job is not None and (found := job.result.evaluation):
            before, after = found.loss_before, found.loss_after
            text = f"Loss on the validation file: {before:.4f} before, {after:.4f} after."
            losses = {"full_valid_loss": _finite(after), "base_valid_loss": _finite(before)}
            yield Event(ending.at, text, metrics=_step(job, job.spec.steps) | losses)
        yield Event(
            ending.at, ending.message, "error" if ending.status == Status.FAILED else "info"
        )

    def _story(self, job: Job) -> list[Event]:
        story = self._stories[job.id] = self._stories.pop(job.id, [])
        story += [
            _event(job, line) for line in self._desk.requester.jobs.events(job.id, len(story))
        ]
        if len(self._stories) > _STORIES_KEPT:
            del self._stories[next(iter(self._stories))]
        return story


def _priced(job: Job) -> str:
    budget = format_coins(job.quote.budget_wei, 6)
    return (
        f"Read {job.spec.data.rows:,} rows ({job.quote.shape}). Starting job {job.id}: "
        f"{job.spec.steps:,} steps, with a budget of {budget}."
    )


def _event(job: Job, line: JobEvent) -> Event:
    if line.steps_done is None or line.loss is None:
        return Event(line.time, line.text)
    metrics = _step(job, line.steps_done) | {"train_loss": _finite(line.loss)}
    return Event(line.time, line.text, metrics=metrics)


def _step(job: Job, step: int) -> Json:
    return {"step": step, "total_steps": job.spec.steps}


def _finite(loss: float) -> float | None:
    """JSON has no NaN."""
    return loss if math.isfinite(loss) else None
