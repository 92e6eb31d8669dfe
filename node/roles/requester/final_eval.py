"""What the requester measures itself once the adapter is here: losses, and a sample answer."""

import math
from collections.abc import Callable, Sequence
from pathlib import Path

from msgspec.structs import replace

from node.chain.interface import Chain
from node.common.concurrency import in_thread
from node.common.files import write_atomically
from node.common.memory import find_memory
from node.jobs.events import EventKind
from node.jobs.folder import JobFolder
from node.jobs.handle import JobHandle
from node.jobs.records import Evaluation, Job, JobResult, JobState
from node.models.resolve import resolve_model
from node.peer.task_inputs import TaskInputs
from node.store.home import Home
from node.store.row_files import read_held_out_rows
from node.worker.messages import (
    Assignment,
    EvalRows,
    Evaluate,
    GenerateSample,
    SampleAnswers,
    SummedLosses,
    Worker,
)
from protocol.codec import encode
from protocol.errors import LocalError, PeertuneError, UserError
from protocol.receipt import ADAPTER_FILE
from protocol.task import Precision

_BYTES_A_PARAMETER = 6  # The weights in float32, and room to work.


class FinalEval:
    """Runs a job's last adapter on this machine."""

    def __init__(self, chain: Chain, inputs: TaskInputs, home: Home, worker: Worker) -> None:
        self._chain = chain
        self._inputs = inputs
        self._home = home
        self._worker = worker

    async def measure(self, handle: JobHandle) -> JobResult:
        """Measure the losses that no verifier has. A failure is noted, and holds up no result."""
        job, result = handle.job, JobResult()
        if not job.rounds:
            return result
        assignment = await self._assignment(job, handle.folder.adapter(job.rounds[-1].adapter))
        if len(job.rounds[-1].tasks) > 1:
            try:
                merged = await self._on_held_out_rows(assignment, handle.folder)
                result = replace(result, merged_held_out=merged)
            except (PeertuneError, OSError) as error:
                text = f"The merged adapter's held-out loss was not measured. {error}"
                handle.emit(EventKind.NOT_MEASURED.event(text))
        if not job.quote.eval_rows:
            return result
        try:
            found = await self._on_eval_file(handle, assignment)
        except (PeertuneError, OSError) as error:
            text = f"The eval file was not measured, and the adapter is delivered anyway. {error}"
            handle.emit(EventKind.NOT_EVALUATED.event(text))
            return replace(result, why_not_evaluated=str(error))
        text = f"Eval file loss: {found.loss_before:.4f} before, {found.loss_after:.4f} after."
        handle.emit(EventKind.EVALUATED.event(text))
        return replace(result, evaluation=found)

    async def sample(self, job: Job) -> SampleAnswers:
        """Answer one held-out prompt without the finished job's adapter, and with it."""
        folder = JobFolder(self._home, job.id)
        adapter = folder.result / ADAPTER_FILE
        if job.state != JobState.FINISHED or not adapter.exists():
            raise UserError(f"Job {job.id} has no adapter.")
        request = GenerateSample(await self._assignment(job, adapter), str(folder.held_out_rows))
        return await self._worker.run(request, SampleAnswers)

    async def _assignment(self, job: Job, adapter: Path) -> Assignment:
        """The whole job as if it were one task: from its very start, to `adapter`."""
        first = job.postings[0]
        seed = await self._inputs.split_seed(self._chain.state.tasks[first.task], first.spec)
        start = str(JobFolder(self._home, job.id).start) if job.spec.start_adapter else None
        return Assignment(job.options.model_folder, job.spec, seed, start, str(adapter))

    async def _on_held_out_rows(self, assignment: Assignment, folder: JobFolder) -> Evaluation:
        spec, part = assignment.spec, folder.eval_rows / "held-out"
        if _BYTES_A_PARAMETER * spec.model_parameters > find_memory().free_bytes:
            raise LocalError("The model does not fit in this machine's free memory.")
        rows = read_held_out_rows(folder.held_out_rows, spec, assignment.split_seed)
        write_atomically(part, encode(EvalRows(tuple(rows))))
        return await self._evaluate(assignment, [part], lambda _: None)

    async def _on_eval_file(self, handle: JobHandle, assignment: Assignment) -> Evaluation:
        rows, folder = handle.job.quote.eval_rows, handle.folder.eval_rows

        def before_part(rows_done: int) -> None:
            if handle.job.state == JobState.CANCELLING:
                raise UserError("The job was cancelled.")
            text = f"Measuring the eval file here: {rows_done:,} of {rows:,} rows done."
            handle.emit(EventKind.EVALUATING.event(text, 10 * rows_done // rows))

        parts = await in_thread(lambda: sorted(folder.glob("*.rows")))
        found = await self._evaluate(assignment, parts, before_part)
        if found.rows != rows:
            raise LocalError(f"Some of its rows are missing from {folder}.")
        return found

    async def _evaluate(
        self, assignment: Assignment, files: Sequence[Path], before: Callable[[int], None]
    ) -> Evaluation:
        """Evaluate one file to a request, so that other jobs get their turns at the worker.

        `before` is told how many rows are done, and may raise to stop.
        """
        model_folder = assignment.model_folder
        base = await in_thread(lambda: resolve_model(model_folder))
        if base.pin.id != assignment.spec.model.id:
            raise LocalError(f"The model in {model_folder} has changed since the job began.")
        spec = assignment.spec
        if spec.recipe.precision == Precision.EXACT:
            # The adapter is for the unrounded base, and this machine need not have proved anything.
            recipe = replace(spec.recipe, precision=Precision.FLOAT32, arithmetic=None)
            assignment = replace(assignment, spec=replace(spec, recipe=recipe))
        parts: list[SummedLosses] = []
        for path in files:
            before(sum(part.rows for part in parts))
            parts.append(await self._worker.run(Evaluate(assignment, str(path)), SummedLosses))
        labels = max(sum(part.labels for part in parts), 1)
        first, last = sum(part.before for part in parts), sum(part.after for part in parts)
        if not math.isfinite(first + last):
            raise LocalError("The loss on its rows is not a finite number.")
        return Evaluation(sum(part.rows for part in parts), first / labels, last / labels)
