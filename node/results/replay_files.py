"""The files of an exact result that a replay needs: `replay.json`, and any start adapter."""

from collections.abc import Collection
from contextlib import suppress
from typing import Annotated, Literal

from msgspec import Meta

from node.jobs.folder import JobFolder
from node.jobs.records import ReplayInputs
from node.results.metrics import json_file
from node.store.replay_key import WrappedKey, encrypt
from node.worker.messages import RowSettings
from protocol.bounded_json import parse_json
from protocol.codec import Hash, Record, printable
from protocol.exact import ARITHMETIC
from protocol.job_history import JobHistory
from protocol.job_plan import MAX_TASKS
from protocol.jsonform import from_json, to_json
from protocol.receipt import REPLAY_FILE, REPLAY_START_FILE, AnyReceipt, ReceiptError
from protocol.task import Precision


class EncryptedRoots(Record, frozen=True):
    """One task's step roots, encrypted under the key of the job's salts."""

    task: Hash
    box: bytes


class ReplayFile(Record, frozen=True):
    """The content of `replay.json`: what a replay needs beyond the receipt, data and model."""

    version: Literal[1]
    rows: RowSettings
    split_seed: Hash
    wrapped_key: WrappedKey
    # Of the adapter's tasks, but for any whose roots nobody handed over.
    step_roots: Annotated[tuple[EncryptedRoots, ...], Meta(max_length=MAX_TASKS)]

    def to_bytes(self) -> bytes:
        return json_file(to_json(self))


def replay_files(
    inputs: ReplayInputs, history: JobHistory, split_seed: bytes, folder: JobFolder
) -> dict[str, bytes]:
    """Build the files, by name, from what the job kept in the home. Blocks on the disk."""
    step_roots = []
    for task in (part.state for at in range(len(history.rounds)) for part in history.used(at)):
        assert task.commitment
        with suppress(FileNotFoundError):
            roots = folder.step_roots(task.commitment.log_root).read_bytes()
            step_roots.append(EncryptedRoots(task.id, encrypt(inputs.salt_key, roots)))
    record = ReplayFile(1, inputs.settings, split_seed, inputs.wrapped_key, tuple(step_roots))
    files = {REPLAY_FILE: record.to_bytes()}
    if history.plan.whole.start_adapter is not None:
        files[REPLAY_START_FILE] = encrypt(inputs.salt_key, folder.start.read_bytes())
    return files


def parse_replay_file(data: bytes) -> ReplayFile:
    try:
        return from_json(parse_json(data), ReplayFile)
    except ValueError as error:
        fault = printable(error)
        raise ReceiptError(f"{REPLAY_FILE} is not a version 1 replay file: {fault}") from error


def why_not_replayable(receipt: AnyReceipt, present: Collection[str]) -> str | None:
    """Say why the result cannot be replayed, if it cannot. `present` names its checked files."""
    spec = receipt.course.whole
    if not receipt.rounds:
        return "its job ended with no accepted adapter"
    if spec.recipe.precision != Precision.EXACT:
        return (
            f"it was trained in {spec.recipe.precision}, in which two machines round differently. "
            "Only a job with --precision exact gives the same bits everywhere"
        )
    if spec.recipe.arithmetic != ARITHMETIC:
        return (
            f"it was trained in the arithmetic {spec.recipe.arithmetic}, and this version of "
            f"peertune has {ARITHMETIC}. Upgrade peertune"
        )
    covered = {file.name for file in receipt.files}
    for name in (REPLAY_FILE, REPLAY_START_FILE) if spec.start_adapter else (REPLAY_FILE,):
        if name not in covered:
            return f"its receipt covers no {name}"
        if name not in present:
            return f"{name} is missing. Copy it from the job's result, with `peertune download`"
    return None
