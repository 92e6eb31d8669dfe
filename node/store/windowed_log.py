"""A version 2 gradient log on disk: one window at a time, so that the others can be deleted."""

from collections.abc import Iterator, Sequence
from itertools import count
from pathlib import Path

import numpy as np

from node.common.files import write_atomically
from node.store.gradient_log import GradientLog, read_exactly
from protocol.adapter import Vector
from protocol.codec import Hash, Record, decode, encode
from protocol.errors import LocalError, PeerError
from protocol.fold import Fold, Moments
from protocol.grid import split_hashes
from protocol.merkle import MerkleTree
from protocol.task import Precision, Spec
from protocol.v2.log import (
    LogSummary,
    WindowSummary,
    closing_root,
    furthest_moves,
    pack_state,
    state_leaves,
    unpack_state,
    witness_hash,
)

_SPEC_FILE = "spec"  # As it is trained: in an open recipe, with the rate that was chosen.


class ClosedWindow(Record, frozen=True):
    """What outlives a window's steps on its trainer's disk."""

    summary: WindowSummary
    witnesses: bytes  # Of each step, in 32 bytes.
    end_leaves: bytes
    moments_hash: Hash | None = None


class WindowedLog(GradientLog):
    """For each window: the optimiser's state at its start, its steps, and once it ends a summary.

    Each record ends with the step's witness.
    """

    def __init__(self, folder: Path, spec: Spec) -> None:
        super().__init__(folder, spec)
        self._record_bytes += 32
        self._window = 0

    @property
    def window(self) -> int:
        """The window that is being trained. All those before it are whole, and closed."""
        window = self._window
        while self._started(window + 1).exists():
            window += 1
        self._window = window
        return window

    def __len__(self) -> int:
        first = self.window * self.spec.window_steps
        path, _ = self._locate(first)
        return first + (path.stat().st_size // self._record_bytes if path.exists() else 0)

    def resume(self, start: Vector, moments: Moments | None) -> tuple[int, Vector, Moments | None]:
        if self.window == 0:
            write_atomically(self._folder / _SPEC_FILE, encode(self.spec))
            zeros = np.zeros_like(start)
            state = [start, moments.mean, moments.square] if moments else [start, zeros, zeros]
            write_atomically(self._state_file(0), pack_state(state))
        return self.window * self.spec.window_steps, *self._start_of(self.window)

    def starts_window(self, step: int) -> bool:
        return step == (self.window + 1) * self.spec.window_steps

    def start_window(self, step: int, state: Sequence[Vector]) -> None:
        """Close the window before `step`. The last write says so, so a crash only repeats this."""
        window = self.window
        self._close_window(window, state, None)
        write_atomically(self._state_file(window + 1), pack_state(state))
        write_atomically(self._started(window + 1), b"")

    def close(self, state: Sequence[Vector], moments_hash: bytes | None) -> bytes:
        summary = self._close_window(self.window, state, moments_hash)
        return closing_root(summary.root, moments_hash)

    def closed(self, window: int) -> ClosedWindow:
        path = self._folder / f"summary-{window}"
        try:
            return decode(path.read_bytes(), ClosedWindow)
        except (OSError, PeerError) as error:
            raise LocalError(f"Cannot read the training log {path}: {error}.") from error

    def summary(self, groups: bytes) -> LogSummary:
        """Return the whole log's summary, once it is closed."""
        closed = [self.closed(window) for window in range(self.window + 1)]
        return LogSummary(tuple(x.summary for x in closed), closed[-1].moments_hash, groups)

    def witness(self, step: int) -> int | None:
        """Return the witness of a step of the closed log, if it has that step."""
        window, at = divmod(step, self.spec.window_steps)
        witnesses = split_hashes(self.closed(window).witnesses) if window <= self.window else []
        return int.from_bytes(witnesses[at]) if at < len(witnesses) else None

    def start_state(self, window: int) -> list[Vector]:
        return unpack_state(read_exactly(self._state_file(window), 0, 12 * self.grid.size), 3)

    def weights_before(self, steps: Sequence[int]) -> Iterator[Vector]:
        """Yield the weights that each of one window's ascending steps saw."""
        if not steps:
            return
        window = steps[0] // self.spec.window_steps
        first = window * self.spec.window_steps
        fold = Fold(self.spec.recipe, self.spec.first_step + first, *self._start_of(window))
        for step in count(first):
            if step in steps:
                yield fold.weights
            if step == steps[-1]:
                return
            fold.apply(self.gradient(step))

    def first_with_steps(self) -> int | None:
        """Return the first window that has not been deleted."""
        return next((x for x in range(self.window + 1) if self._state_file(x).exists()), None)

    def delete_steps(self, window: int) -> None:
        self._state_file(window).unlink(missing_ok=True)
        for each in range(window + 1):  # A crash can have left an earlier one's.
            self._locate(each * self.spec.window_steps)[0].unlink(missing_ok=True)

    def save(self, name: str, weights: Vector) -> None:
        """Drop the weights: the windows' states hold all that is needed."""

    def _close_window(
        self, window: int, state: Sequence[Vector], moments_hash: bytes | None
    ) -> WindowSummary:
        steps = range(window * self.spec.window_steps, len(self))
        witnesses = [self._read(step, self.grid.step_bytes, 32) for step in steps]
        hidden = witnesses if self.spec.recipe.precision == Precision.EXACT else []
        leaves = state_leaves(self.grid, state)
        summary = WindowSummary(
            step_roots=b"".join(self._read(step, 0, 32) for step in steps),
            witness_hashes=b"".join(witness_hash(int.from_bytes(each)) for each in hidden),
            changes=pack_state([furthest_moves(self.grid, self.start_state(window)[0], state[0])]),
            state_root=MerkleTree.whole(leaves).root,
        )
        closed = ClosedWindow(summary, b"".join(witnesses), b"".join(leaves), moments_hash)
        write_atomically(self._folder / f"summary-{window}", encode(closed))
        return summary

    def _start_of(self, window: int) -> tuple[Vector, Moments]:
        weights, mean, square = self.start_state(window)
        steps = self.spec.moment_steps + window * self.spec.window_steps
        return weights, Moments(mean, square, steps)

    def _locate(self, step: int) -> tuple[Path, int]:
        window, at = divmod(step, self.spec.window_steps)
        return self._folder / f"steps-{window}", at * self._record_bytes

    def _trailer(self, witness: int) -> bytes:
        return witness.to_bytes(32)

    def _state_file(self, window: int) -> Path:
        return self._folder / f"state-{window}"

    def _started(self, window: int) -> Path:
        return self._folder / f"started-{window}"


def existing_log(folder: Path) -> WindowedLog | None:
    """Return the log that a worker has begun in this folder, if it has."""
    try:
        return WindowedLog(folder, decode((folder / _SPEC_FILE).read_bytes(), Spec))
    except (OSError, PeerError):
        return None


def open_log(folder: Path, spec: Spec) -> GradientLog:
    return WindowedLog(folder, spec) if spec.version == 2 else GradientLog(folder, spec)
