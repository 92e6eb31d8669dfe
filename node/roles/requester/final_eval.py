"""Losses that this node measures itself, once the adapter is here. None may hold up a result."""

import math
from collections.abc import Callable, Sequence
from pathlib import Path

from msgspec.structs import replace

from node.common.concurrency import in_thread
from node.common.files import write_atomically
from node.common.memory import find_memory
from node.jobs.folder import JobFolder
from node.jobs.store import Evaluation, Job, JobEvent, JobState, JobStore
from node.models.resolve import resolve_model
from node.peer.context import Peer
from node.store.row_files import read_held_out_rows
from node.worker.messages import Assignment, EvalRows, Evaluate, SummedLosses, Worker
from protocol.codec import encode
from protocol.errors import LocalError, PeertuneError, UserError

_BYTES_A_PARAMETER = 6  # The weights in float32, and room to work.


async def final_assignment(peer: Peer, job: Job, adapter: Path) -> Assignment:
    """The whole job as if it were one task: from its very start, to `adapter`."""
    first, folder = job.postings[0], JobFolder(peer.home, job.id)
    seed = await peer.split_seed(peer.chain.state.tasks[first.task], first.spec)
    start = str(folder.start) if job.spec.start_adapter else None
    return Assignment(job.model_folder, job.spec, seed, start, str(adapter))


async def measure(peer: Peer, worker: Worker, book: JobStore, job: Job) -> Job:
    """The job, with what was found."""
    folder = JobFolder(peer.home, job.id)
    assignment = await final_assignment(peer, job, folder.adapter(job.rounds[-1].adapter))
    if len(job.rounds[-1].tasks) > 1:
        try:
            job = replace(job, merged_held_out=await _on_held_out_rows(worker, assignment, folder))
        except (PeertuneError, OSError) as error:
            text = f"The merged adapter's held-out loss was not measured. {error}"
            book.write(job.id, JobEvent("not measured", text))
    return await _with_eval_file(worker, book, job, assignment, folder) if job.eval_rows else job


async def _on_held_out_rows(
    worker: Worker, assignment: Assignment, folder: JobFolder
) -> Evaluation:
    spec, part = assignment.spec, folder.eval_rows / "held-out"
    if _BYTES_A_PARAMETER * spec.model_parameters > find_memory().free_bytes:
        raise LocalError("The model does not fit in this machine's free memory.")
    rows = read_held_out_rows(folder.held_out_rows, spec, assignment.split_seed)
    write_atomically(part, encode(EvalRows(tuple(rows))))
    return await _evaluate(worker, assignment, [part], lambda _: None)


async def _with_eval_file(
    worker: Worker, book: JobStore, job: Job, assignment: Assignment, folder: JobFolder
) -> Job:
    def before_part(rows_done: int) -> None:
        if book.find(job.id).state == JobState.CANCELLING:
            raise UserError("The job was cancelled.")
        text = f"Measuring the eval file here: {rows_done:,} of {job.eval_rows:,} rows done."
        book.write(job.id, JobEvent(f"evaluating {10 * rows_done // job.eval_rows}", text))

    try:
        parts = await in_thread(lambda: sorted(folder.eval_rows.glob("*.rows")))
        found = await _evaluate(worker, assignment, parts, before_part)
        if found.rows != job.eval_rows:
            raise LocalError(f"Some of its rows are missing from {folder.eval_rows}.")
    except (PeertuneError, OSError) as error:
        text = f"The eval file was not measured, and the adapter is delivered anyway. {error}"
        book.write(job.id, JobEvent("not evaluated", text))
        return replace(job, why_not_evaluated=str(error))
    text = f"Eval file loss: {found.loss_before:.4f} before, {found.loss_after:.4f} after."
    book.write(job.id, JobEvent("evaluated", text))
    return replace(job, evaluation=found)


async def _evaluate(
    worker: Worker, assignment: Assignment, files: Sequence[Path], before: Callable[[int], None]
) -> Evaluation:
    """One order for each file, so that other jobs get their turns at the worker.

    `before` is told how many rows are done, and may raise to stop.
    """
    base = await in_thread(lambda: resolve_model(assignment.model_folder))
    if base.pin.id != assignment.spec.model.id:
        raise LocalError(f"The model in {assignment.model_folder} has changed since the job began.")
    parts: list[SummedLosses] = []
    for path in files:
        before(sum(part.rows for part in parts))
        parts.append(await worker.run(Evaluate(assignment, str(path)), SummedLosses))
    labels = max(sum(part.labels for part in parts), 1)
    first, last = sum(part.before for part in parts), sum(part.after for part in parts)
    if not math.isfinite(first + last):
        raise LocalError("The loss on its rows is not a finite number.")
    return Evaluation(sum(part.rows for part in parts), first / labels, last / labels)
