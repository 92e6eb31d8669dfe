"""Train a verified exact result's job again, task by task, and compare it with the receipt."""

from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

from msgspec.structs import replace

from node.common.files import write_atomically
from node.common.summaries import Json, trained_spec
from node.results.adapter_folder import find_base
from node.results.read import read_receipt
from node.results.replay_files import parse_replay_file
from node.store.replay_key import decrypt
from node.store.row_files import split_rows
from node.store.step_roots import parse_step_roots
from node.worker.blocking_client import BlockingWorker
from node.worker.messages import (
    Assignment,
    Mismatch,
    RebuildRows,
    RebuiltRows,
    Replay,
    Replayed,
    StepDone,
)
from protocol.errors import PeerError
from protocol.grid import log_root
from protocol.hashing import content_hash
from protocol.job_history import AnyTaskReceipt, TaskReceiptV2
from protocol.jsonform import to_json
from protocol.merge import merge_files
from protocol.receipt import REPLAY_FILE, REPLAY_START_FILE, ReceiptError, handed_on
from protocol.v2.log import parse_summary

_EXPLANATIONS = {
    Mismatch.STEP: (
        "Step {step} is the first that differs: the trainer logged other weights or another "
        "gradient than the recipe gives."
    ),
    Mismatch.LOG: (
        "The trainer's log of steps {first} to {last} differs from the replay's. The step cannot "
        "be named: the chain has only the hash of the whole log, and no peer handed over the "
        "steps' own hashes when the task ended."
    ),
    Mismatch.STOPPED_EARLY: (
        "The trainer stopped before step {step}, as if it diverged, and that step does not."
    ),
    Mismatch.PASSED_DIVERGENCE: (
        "Step {step} diverges, so training should have stopped there, and the trainer went on."
    ),
    Mismatch.MOMENTS: (
        "Steps {first} to {last} and their adapter are the same, but the optimiser's moments that "
        "the trainer handed on are not those that they give."
    ),
    Mismatch.ADAPTER: (
        "Steps {first} to {last} are all the same, but the adapter file that the trainer delivered "
        "is not the one that they give."
    ),
}


@dataclass(frozen=True)
class _TaskFiles:
    rows: Path
    start: Path | None
    step_roots: Path | None
    adapter: Path


class JobReplay:
    """One replay of a result that has verified and is replayable.

    Only the tasks that went into the adapter are trained. `scratch` is a private folder, which
    gets the token rows and one round's adapters.
    """

    def __init__(self, folder: Path, worker: BlockingWorker, scratch: Path) -> None:
        self._folder = folder
        self._worker = worker
        self._scratch = scratch
        self._history = read_receipt(folder).history
        self._file = parse_replay_file((folder / REPLAY_FILE).read_bytes())
        self._steps_matched = self._tasks_matched = 0
        self._log_roots: dict[bytes, bytes] = {}  # Of version 2's tasks, over their steps alone.
        self.steps = sum(steps_done for _, steps_done in self._history.audited)

    def rebuild_rows(self, data_file: Path) -> bytes:
        """Make the job's rows from `data_file`, and return the key that they unwrap.

        Raises `UserError` if they are other rows, which is no fault of a trainer's.
        """
        plan, file, rows = self._history.plan, self._file, self._scratch / "rows"
        request = RebuildRows(
            data_file=str(data_file.absolute()),
            tokenizer_folder=str(self._folder.absolute()),
            settings=file.rows,
            wrapped_key=file.wrapped_key,
            data=plan.whole.data,
            rows_file=str(rows),
        )
        key = self._worker.run(request, RebuiltRows).salt_key
        shards = {plan.task_spec(0, at): self._shard_file(at) for at in range(plan.trainers)}
        split_rows(rows, file.split_seed, shards, self._scratch / "held-out")
        rows.unlink()
        return key

    def find_model(self, model: str | None) -> Path:
        return find_base(self._folder, self._history.plan.whole.model, model).folder.absolute()

    def train(self, key: bytes, model_folder: Path, on_step: Callable[[int], None]) -> Json:
        """Train each round up to the first difference, and return the report of `--replay`.

        `on_step` is told how many of the job's steps have been replayed.
        """
        history, start = self._history, self._start_adapter(key)
        step_roots = self._step_roots(key)
        for round_ in range(len(history.rounds)):
            ends = []
            for part in history.used(round_):
                shard = history.plan.slot_of(part.spec).shard
                ends.append(self._scratch / f"adapter-{shard}")
                roots = step_roots.get(part.state.id)
                files = _TaskFiles(self._shard_file(shard), start, roots, ends[-1])
                found = self._train_task(part, model_folder, files, on_step)
                if found.mismatch is not None:
                    return self._report(
                        None, self._difference(part, found.mismatch, found.steps_matched)
                    )
            start = self._end_round(round_, ends)
        return self._report(history.rounds[-1].adapter, None)

    def _shard_file(self, shard: int) -> Path:
        return self._scratch / f"shard-{shard}"

    def _start_adapter(self, key: bytes) -> Path | None:
        expected, path = self._history.plan.whole.start_adapter, self._scratch / "start"
        if expected is None:
            return None
        adapter = decrypt(key, (self._folder / REPLAY_START_FILE).read_bytes())
        if adapter is None or content_hash(adapter) != expected:
            raise ReceiptError(f"{REPLAY_START_FILE} is not the adapter that the job began with")
        write_atomically(path, adapter)
        return path

    def _step_roots(self, key: bytes) -> dict[bytes, Path]:
        """Decrypt each task's step roots into a file, and check them against its commitment."""
        parts = {part.state.id: part for part in self._history.tasks}
        files = {}
        for each in self._file.step_roots:
            roots, part = decrypt(key, each.box), parts.get(each.task)
            try:
                if roots is None or part is None or part.state.commitment is None:
                    raise PeerError("the step roots are not those of a task of this job")
                if isinstance(part, TaskReceiptV2):
                    step_roots = parse_summary(roots, part.spec, part.state).step_roots
                    roots, self._log_roots[each.task] = b"".join(step_roots), log_root(step_roots)
                else:
                    parse_step_roots(roots, part.state.commitment)
            except PeerError as error:
                raise ReceiptError(f"in {REPLAY_FILE}, {error}") from error
            files[each.task] = self._scratch / f"roots-{each.task.hex()}"
            write_atomically(files[each.task], roots)
        return files

    def _train_task(
        self,
        part: AnyTaskReceipt,
        model_folder: Path,
        files: _TaskFiles,
        on_step: Callable[[int], None],
    ) -> Replayed:
        assert part.state.commitment
        before = self._steps_matched

        def count_step(step: StepDone) -> None:
            on_step(before + step.steps_done)

        spec = part.spec
        # A shard's next task starts from them, and they are read before they are replaced.
        moments = str(self._scratch / f"moments-{spec.shard.index if spec.shard else 0}")
        assignment = Assignment(
            model_folder=str(model_folder),
            spec=trained_spec(part.spec, part.state),
            split_seed=self._file.split_seed,
            start_file=str(files.start) if files.start else None,
            adapter_file=str(files.adapter),
            start_moments_file=moments if spec.start_moments else None,
            moments_file=moments if spec.gives_moments else None,
        )
        roots_file = str(files.step_roots) if files.step_roots else None
        commitment, handed = part.state.commitment, handed_on(part)
        commitment = replace(
            commitment, log_root=self._log_roots.get(part.state.id, commitment.log_root)
        )
        request = Replay(
            assignment, str(files.rows), commitment, roots_file, handed.hash if handed else None
        )
        found = self._worker.run(request, Replayed, count_step)
        self._steps_matched += found.steps_matched
        self._tasks_matched += found.mismatch is None
        return found

    def _end_round(self, round_: int, ends: list[Path]) -> Path:
        """Merge the replayed adapters, if there are several, into the next round's start."""
        history, start = self._history, self._scratch / "start"
        adapters = (path.read_bytes() for path in ends)
        layout_hash = history.plan.whole.layout_hash
        adapter = merge_files(layout_hash, adapters) if len(ends) > 1 else next(adapters)
        if content_hash(adapter) != history.rounds[round_].adapter:
            raise ReceiptError(f"round {round_ + 1}'s adapter is not the one that its tasks give")
        write_atomically(start, adapter)
        return start

    def _difference(self, part: AnyTaskReceipt, mismatch: Mismatch, steps_matched: int) -> Json:
        """Describe a task's mismatch. Steps are counted from 1, over the whole job."""
        slot, first_step = self._history.plan.slot_of(part.spec), part.spec.first_step
        number = first_step + steps_matched + 1
        explanation = _EXPLANATIONS[mismatch].format(
            step=f"{number:,}",
            first=f"{first_step + 1:,}",
            last=f"{first_step + part.steps_done:,}",
        )
        return {
            "kind": mismatch,
            "step": None
            if mismatch in (Mismatch.LOG, Mismatch.ADAPTER, Mismatch.MOMENTS)
            else number,
            "round": slot.round + 1,
            "shard": slot.shard + 1,
            "task": to_json(part.state.id),
            "trainer": part.state.trainer,
            "explanation": explanation,
        }

    def _report(self, adapter: bytes | None, difference: Json | None) -> Json:
        history = self._history
        diverged = history.has_diverged and difference is None
        return {
            "same": difference is None,
            "adapter": to_json(adapter),
            "difference": difference,
            "steps": self.steps,
            "steps_matched": self._steps_matched,
            "tasks": len(history.audited),
            "tasks_matched": self._tasks_matched,
            "diverged_at": history.steps_done + 1 if diverged else None,
        }
