"""The loss on a user's own rows, measured on this node once the adapter is here."""

import math
from collections.abc import Callable
from pathlib import Path

from node.concurrency import in_thread
from node.jobs.book import Evaluation, Job
from node.models import resolve_model
from node.worker.orders import Assignment, Evaluate, SummedLosses, Worker
from protocol.errors import LocalError


async def evaluate(
    worker: Worker,
    job: Job,
    assignment: Assignment,
    folder: Path,
    before_part: Callable[[int], None],
) -> Evaluation:
    """One order for each part in `folder`, so that other jobs get their turns at the worker.

    `before_part` is told how many rows are done, and may raise to stop.
    """
    base = await in_thread(lambda: resolve_model(job.model_folder))
    if base.pin.id != job.spec.model.id:
        raise LocalError(f"The model in {job.model_folder} has changed since the job began.")
    parts: list[SummedLosses] = []
    for path in await in_thread(lambda: sorted(folder.glob("*.rows"))):
        before_part(sum(part.rows for part in parts))
        parts.append(await worker.run(Evaluate(assignment, str(path)), SummedLosses))
    if sum(part.rows for part in parts) != job.eval_rows:
        raise LocalError(f"Some of its rows are missing from {folder}.")
    labels = sum(part.labels for part in parts)
    before, after = sum(part.before for part in parts), sum(part.after for part in parts)
    if not math.isfinite(before + after):
        raise LocalError("The loss on its rows is not a finite number.")
    return Evaluation(job.eval_rows, before / labels, after / labels)
