"""A task's gradient log on disk: a fixed-size record for each step, so that training can resume."""

import os
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from node.common.files import write_atomically
from protocol.adapter import Vector
from protocol.errors import LocalError
from protocol.fold import Fold, Moments
from protocol.grid import Grid, log_root, split_hashes
from protocol.log_encoding import from_entry, rounded
from protocol.merkle import MerkleTree
from protocol.task import Spec


@dataclass(frozen=True)
class StepHashes:
    """One step's hashes, for each block: that of its weights, and its Merkle leaf."""

    weight_hashes: list[bytes]
    leaves: list[bytes]

    @property
    def root(self) -> bytes:
        return MerkleTree.whole(self.leaves).root


class GradientLog:
    """The folder that holds a task's logged steps, and its weights at the start and the end.

    A record is the step's root, its weight hashes, its leaves, and then its gradient.
    """

    def __init__(self, folder: Path, spec: Spec) -> None:
        self.spec = spec
        self.grid = Grid(spec)
        self._folder = folder
        self._file = folder / "steps"
        self._entry_offset = self.grid.hash_bytes
        self._record_bytes = self.grid.step_bytes

    def __len__(self) -> int:
        return self._file.stat().st_size // self._record_bytes if self._file.exists() else 0

    def resume(self, start: Vector, moments: Moments | None) -> tuple[int, Vector, Moments | None]:
        """Return the step from which the log must be folded again, and the state before it."""
        self.save("start", start)
        return 0, start, moments

    def starts_window(self, step: int) -> bool:
        """Whether `start_window` must come before this step. This log is all one window."""
        return False

    def start_window(self, step: int, state: Sequence[Vector]) -> None:
        raise NotImplementedError

    def close(self, state: Sequence[Vector], moments_hash: bytes | None) -> bytes:
        """End the log at this state of the optimiser, and return the root to commit to."""
        return log_root(self.roots())

    def append(self, weights: Vector, entry: bytes, witness: int = 0) -> None:
        if len(entry) != self.grid.width * self.grid.size:
            raise LocalError(f"A log entry of {len(entry):,} bytes does not fit this adapter.")
        hashes, (path, end) = self.hash_step(weights, entry), self._locate(len(self))
        path.parent.mkdir(parents=True, exist_ok=True)
        with path.open("ab") as file:
            file.truncate(end)  # Drops a record torn by a crash.
            file.writelines([hashes.root, *hashes.weight_hashes, *hashes.leaves, entry])
            file.write(self._trailer(witness))
            file.flush()
            os.fsync(file.fileno())

    def hash_step(self, weights: Vector, entry: bytes) -> StepHashes:
        weight_hashes = self.grid.weight_hashes(weights)
        return StepHashes(weight_hashes, self.grid.leaves(weight_hashes, entry))

    def roots(self) -> list[bytes]:
        return [self._read(step, 0, 32) for step in range(len(self))]

    def hashes(self, step: int) -> StepHashes:
        hashes = split_hashes(self._read(step, 32, 64 * self.grid.blocks))
        return StepHashes(hashes[: self.grid.blocks], hashes[self.grid.blocks :])

    def entry(self, step: int) -> bytes:
        return self._read(step, self._entry_offset, self.grid.width * self.grid.size)

    def entry_blocks(self, step: int, blocks: Sequence[int]) -> bytes:
        spans = map(self.grid.byte_span, blocks)
        return b"".join(self._read(step, self._entry_offset + x.start, len(x)) for x in spans)

    def gradient(self, step: int) -> Vector:
        return from_entry(self.entry(step), self.spec.recipe.precision)

    def weights_before(self, steps: Sequence[int]) -> Iterator[Vector]:
        """Yield the weights that each of these ascending steps saw, by folding the log again."""
        fold = Fold(self.spec.recipe, self.spec.first_step, self.load("start"))
        folded = 0
        for step in steps:
            for earlier in range(folded, step):
                fold.apply(self.gradient(earlier))
            folded = step
            yield rounded(fold.weights, self.spec.recipe.precision)

    def save(self, name: str, weights: Vector) -> None:
        write_atomically(self._folder / name, weights.astype("<f4", copy=False).tobytes())

    def load(self, name: str) -> Vector:
        return np.frombuffer(read_exactly(self._folder / name, 0, 4 * self.grid.size), "<f4").copy()

    def _read(self, step: int, offset: int, size: int) -> bytes:
        path, start = self._locate(step)
        return read_exactly(path, start + offset, size)

    def _locate(self, step: int) -> tuple[Path, int]:
        """Return the file that holds a step's record, and where in it the record starts."""
        return self._file, step * self._record_bytes

    def _trailer(self, witness: int) -> bytes:
        return b""


def read_exactly(path: Path, offset: int, size: int) -> bytes:
    try:
        with path.open("rb") as file:
            file.seek(offset)
            data = file.read(size)
    except OSError as error:
        raise LocalError(f"Cannot read the training log {path}: {error.strerror}.") from error
    if len(data) < size:
        raise LocalError(f"The training log {path} is cut short.")
    return data
