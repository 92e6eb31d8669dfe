"""Replays an exact job: makes its rows again, and trains each task against its commitment."""

from collections.abc import Callable
from datetime import date
from pathlib import Path

from node.data.prepare import PreparedData, prepare
from node.data.stats import group_rows
from node.store.gradient_log import GradientLog
from node.store.replay_key import unwrap_key
from node.store.row_files import read_training_rows
from node.store.step_roots import parse_step_roots
from node.worker.compute.engine import Engine
from node.worker.compute.loading import load_tokenizer
from node.worker.handlers.prepare import library_versions, rows_digest, write_rows
from node.worker.handlers.train import TrainingLoop
from node.worker.messages import Mismatch, RebuildRows, RebuiltRows, Replay, Replayed, StepDone
from protocol.adapter import Vector
from protocol.errors import UserError, excerpt
from protocol.grid import log_root
from protocol.hashing import content_hash
from protocol.receipt import REPLAY_FILE


def rebuild_rows(request: RebuildRows) -> RebuiltRows:
    """Tokenise the data as the job did, and write the rows if they are the committed ones."""
    settings, tokenizer = request.settings, load_tokenizer(request.tokenizer_folder)
    prepared = prepare(
        Path(request.data_file),
        tokenizer,
        max_length=settings.max_length,
        train_on_prompt=settings.train_on_prompt,
        skip_bad_rows=settings.skip_bad_rows,
        columns=settings.columns,
        today=date.fromordinal(settings.day),
    )
    groups = group_rows(prepared.rows)
    salt_key = unwrap_key(request.wrapped_key, rows_digest(groups))
    if salt_key is None:
        raise UserError(_why_other_rows(request, prepared))
    if write_rows(Path(request.rows_file), groups, salt_key) != request.data:
        raise UserError(
            f"{REPLAY_FILE} is for other rows than those that the job committed to, so nothing "
            "was replayed. That is no fault of the trainer's."
        )
    return RebuiltRows(salt_key)


def _why_other_rows(request: RebuildRows, prepared: PreparedData) -> str:
    """Say how the rows differ. No row can be named: that would let anyone test guesses at one."""
    settings, data = request.settings, request.data
    rows, tokens = len(prepared.rows), sum(len(row.tokens) for row in prepared.rows)
    if rows != data.rows:
        how = f"it gives {rows:,} rows, and the job had {data.rows:,}"
    elif tokens != data.tokens:
        how = f"its {rows:,} rows have {tokens:,} tokens, and the job's had {data.tokens:,}"
    else:
        how = "it has as many rows and tokens, so a word was changed or the order is another"
    if prepared.shape != settings.shape:
        how += f". It was read as {prepared.shape}, and the job's as {excerpt(settings.shape)}"
    message = (
        f"{request.data_file} is not the data that this job was trained on: {how}. Nothing was "
        "replayed, and this says nothing of the trainer. Give the file that was submitted."
    )
    if settings.libraries != library_versions():
        message += (
            " If it is that file, it is tokenised differently here: the job used "
            f"{excerpt(settings.libraries)}, and this machine has {library_versions()}."
        )
    return message


def replay_task(engine: Engine, request: Replay, report: Callable[[StepDone], None]) -> Replayed:
    """Run the trainers' own loop on a log that compares each step, and stores none."""
    assignment, committed = request.assignment, request.commitment
    rows = read_training_rows(Path(request.rows_file), assignment.spec, assignment.split_seed)
    log = _ComparingLog(request)
    try:
        found = TrainingLoop(engine, assignment, rows, log).run(report)
    except _MismatchError as error:
        return error.outcome
    steps = found.steps_done
    if steps < committed.steps_done and log.has_step_roots:
        return Replayed(steps, Mismatch.PASSED_DIVERGENCE)
    if found.log_root != committed.log_root and log.is_comparable:
        return Replayed(0, Mismatch.LOG)
    if found.adapter_hash != committed.adapter_hash:
        return Replayed(steps, Mismatch.ADAPTER) if log.is_comparable else Replayed(0, Mismatch.LOG)
    if request.moments_hash and assignment.moments_file:
        moments = Path(assignment.moments_file).read_bytes()
        if content_hash(moments) != request.moments_hash:
            return Replayed(steps, Mismatch.MOMENTS)
    return Replayed(steps, None)


class _MismatchError(Exception):
    """Ends the training loop at the first difference."""

    def __init__(self, outcome: Replayed) -> None:
        self.outcome = outcome


class _ComparingLog(GradientLog):
    """A log that keeps only its steps' roots, and raises at the first that was not committed."""

    def __init__(self, request: Replay) -> None:
        super().__init__(Path(request.assignment.adapter_file).parent, request.assignment.spec)
        self._commitment, file = request.commitment, request.step_roots_file
        self._expected = parse_step_roots(Path(file).read_bytes(), self._commitment) if file else []
        self._roots: list[bytes] = []
        self.has_step_roots = file is not None
        # A version 2 root covers more than the steps, so only their own roots can be compared.
        self.is_comparable = self.has_step_roots or self.spec.version == 1

    def __len__(self) -> int:
        return len(self._roots)

    def append(self, weights: Vector, entry: bytes, witness: int = 0) -> None:
        step, committed = len(self), self._commitment
        if step == committed.steps_done:
            if log_root(self._roots) != committed.log_root:
                raise _MismatchError(Replayed(0, Mismatch.LOG))
            raise _MismatchError(Replayed(step, Mismatch.STOPPED_EARLY))
        root = self.hash_step(weights, entry).root
        if self.has_step_roots and root != self._expected[step]:
            raise _MismatchError(Replayed(step, Mismatch.STEP))
        self._roots.append(root)

    def roots(self) -> list[bytes]:
        return self._roots

    def save(self, name: str, weights: Vector) -> None:
        """Drop the weights, which only an opening needs."""
