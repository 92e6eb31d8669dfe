"""A handle on one stored job, for the code that runs it."""

import statistics
from collections import defaultdict
from typing import Any

from msgspec.structs import replace

from node.jobs.events import EventKind, JobEvent, labelled, task_events
from node.jobs.folder import JobFolder
from node.jobs.records import AnyPosting, Job, TrainerChoice
from node.jobs.store import JobStore
from node.store.home import Home
from protocol.job_plan import Slot
from protocol.messages import Progress
from protocol.versions import AnyTask


class JobHandle:
    """One job's record, folder and events. `job` is always current, even after an await."""

    def __init__(self, store: JobStore, home: Home, job_id: str) -> None:
        self.id = job_id
        self.folder = JobFolder(home, job_id)
        self._store = store
        # By step, then by shard: the losses of the round under way.
        self._losses: defaultdict[int, dict[int, float]] = defaultdict(dict)

    @property
    def job(self) -> Job:
        return self._store.find(self.id)

    def update(self, **progress: Any) -> Job:
        return self._store.update(self.id, **progress)

    def save_choice(self, choice: TrainerChoice) -> None:
        self._store.save_choice(self.id, choice)

    def emit(self, event: JobEvent) -> None:
        """Add an event, once for the whole job."""
        self._store.add_event(self.id, event)

    def emit_for_slot(self, slot: Slot, event: JobEvent) -> None:
        """Add an event, once for each round and shard."""
        key = f"{event.key} {slot.round} {slot.shard}"
        self.emit(replace(event, key=key, text=labelled(self.job.plan, slot, event.text)))

    def emit_for_task(self, posting: AnyPosting, event: JobEvent) -> None:
        """Add an event, once for each task."""
        plan, key = self.job.plan, f"{posting.number} {event.key}"
        text = labelled(plan, plan.slot_of(posting.spec), event.text)
        self.emit(replace(event, key=key, text=text))

    def emit_task_state(self, posting: AnyPosting, task: AnyTask) -> None:
        """Add whichever events the task's state on chain calls for, and the job still lacks."""
        resumes_from = posting.spec.first_step if self.job.plan.trainers == 1 else None
        for event in task_events(task, self._store.choices(self.id, task), resumes_from):
            self.emit_for_task(posting, event)

    def emit_step(self, posting: AnyPosting, task: AnyTask, progress: Progress) -> None:
        """Add a step's loss. With several trainers it is their mean, once half have done it."""
        job, done, loss = self.job, posting.spec.first_step + progress.steps_done, progress.loss
        key = f"{posting.number} step {len(task.attempts)} {done}"
        if job.plan.trainers > 1:
            slot = job.plan.slot_of(posting.spec)
            if job.is_closed(slot.round):
                return
            losses = self._losses[done]
            losses[slot.shard] = loss
            posted = {job.plan.slot_of(each.spec) for each in job.postings}
            if 2 * len(losses) < sum(each.round == slot.round for each in posted):
                return
            key, loss = f"step {done}", statistics.fmean(losses.values())
        text = f"Step {done}/{job.spec.steps}: loss {loss:.4f}"
        self.emit(JobEvent(key, text, done, loss, kind=EventKind.STEP))

    def forget_losses(self) -> None:
        self._losses.clear()
