"""The trainer's commitment in version 2: its log in windows, each with the optimiser's end state.

A window's root goes on chain as soon as it ends. The last one's is joined with the hash of the
moments that the task hands on, and is the commitment's `log_root`.
"""

from collections.abc import Sequence
from typing import Annotated

import numpy as np
from blake3 import blake3
from msgspec import Meta

from protocol.adapter import Vector
from protocol.codec import Hash, Record, decode, encode
from protocol.errors import PeerError
from protocol.fold import Moments, are_reachable
from protocol.grid import Grid, split_hashes
from protocol.hashing import digest
from protocol.open_recipe import as_trained
from protocol.task import Precision, Spec
from protocol.v2.state import TaskV2

MAX_WINDOWS = 1024
WITNESS_BYTES = 12
_STATE_KEY = digest("optimiser state")


class WindowSummary(Record, frozen=True):
    """All that a trainer commits to for one window."""

    step_roots: bytes
    witness_hashes: bytes  # One for each step in exact arithmetic, and otherwise none.
    changes: bytes  # For each block, as a float32, the furthest that one of its weights moved.
    state_root: Hash  # Of the weights and the moments at its end, block by block.

    @property
    def root(self) -> bytes:
        return digest("window", encode(self))

    @property
    def block_changes(self) -> Vector:
        return np.frombuffer(self.changes, "<f4")


class LogSummary(Record, frozen=True):
    """The file that every check starts from: what the roots on chain stand for."""

    windows: Annotated[tuple[WindowSummary, ...], Meta(min_length=1, max_length=MAX_WINDOWS)]
    moments_hash: Hash | None
    groups: bytes = b""  # The prompt groups' sizes, from which each step's rows follow.

    @property
    def log_root(self) -> bytes:
        return closing_root(self.windows[-1].root, self.moments_hash)

    @property
    def step_roots(self) -> list[bytes]:
        return split_hashes(b"".join(window.step_roots for window in self.windows))

    @property
    def witness_hashes(self) -> list[bytes]:
        return split_hashes(b"".join(window.witness_hashes for window in self.windows))


def closing_root(last_window_root: bytes, moments_hash: bytes | None) -> bytes:
    return digest("last window", last_window_root, moments_hash or b"")


def window_count(spec: Spec) -> int:
    return -(-spec.steps // spec.window_steps)


def steps_in(spec: Spec, window: int, steps_done: int) -> range:
    """Return a window's steps. The last window has none if training stopped at its start."""
    return range(window * spec.window_steps, min((window + 1) * spec.window_steps, steps_done))


def committed_spec(spec: Spec, task: TaskV2) -> Spec:
    """Return the spec as it was trained. Raises `PeerError` if the commitment cannot be true."""
    assert task.commitment
    first = len(task.windows) * spec.window_steps
    if not first <= task.commitment.steps_done <= first + spec.window_steps:
        raise PeerError("the trainer's windows do not hold the steps that it claims")
    return as_trained(spec, task.commitment)


def max_summary_bytes(spec: Spec) -> int:
    windows_bytes = window_count(spec) * (4 * Grid(spec).blocks + 256)
    return windows_bytes + 64 * spec.steps + 4 * spec.data.rows + 1024


def parse_summary(data: bytes, spec: Spec, task: TaskV2) -> LogSummary:
    """Return the summary, or raise `PeerError` unless it is well formed and the committed one."""
    assert task.commitment
    summary = decode(data, LogSummary)
    roots = [*(window.root for window in summary.windows[:-1]), summary.log_root]
    if roots != [*(window.log_root for window in task.windows), task.commitment.log_root]:
        raise PeerError("the log's summary is not the committed one")
    if (summary.moments_hash is not None) != bool(spec.gives_moments):
        raise PeerError("the log's summary names moments that the task has none of, or lacks them")
    for at, window in enumerate(summary.windows):
        hash_bytes = 32 * len(steps_in(spec, at, task.commitment.steps_done))
        witness_bytes = hash_bytes if spec.recipe.precision == Precision.EXACT else 0
        sizes = len(window.step_roots), len(window.witness_hashes), len(window.changes)
        if sizes != (hash_bytes, witness_bytes, 4 * Grid(spec).blocks):
            raise PeerError(f"the summary of window {at + 1} has the wrong size")
        if not (np.isfinite(window.block_changes) & (window.block_changes >= 0)).all():
            raise PeerError(f"the summary of window {at + 1} has a change that is no distance")
    return summary


def exact_witness(gradient: Vector, seed: bytes = b"") -> int:
    """Return an exact step's witness: a hash of its gradient, with the bits that no log holds."""
    key = digest("gradient witness", seed)
    hashed = blake3(gradient.astype("<f4").tobytes(), key=key).digest(WITNESS_BYTES)
    return int.from_bytes(hashed)


def witness_hash(witness: int) -> bytes:
    return digest("witness hash", witness.to_bytes(WITNESS_BYTES))


def furthest_moves(grid: Grid, start: Vector, end: Vector) -> Vector:
    """Return how far the weight that moved most in each block did so."""
    with np.errstate(over="ignore", invalid="ignore"):
        moves = np.abs(end - start)
    return np.maximum.reduceat(moves, np.arange(0, len(moves), grid.block_size))


def state_leaves(grid: Grid, state: Sequence[Vector]) -> list[bytes]:
    """Hash the weights, the means and the squares of each block that `state` holds."""
    spans = (slice(at, at + grid.block_size) for at in range(0, len(state[0]), grid.block_size))
    return [blake3(pack_state([x[at] for x in state]), key=_STATE_KEY).digest() for at in spans]


def pack_state(vectors: Sequence[Vector]) -> bytes:
    return b"".join(vector.astype("<f4", copy=False).tobytes() for vector in vectors)


def unpack_state(data: bytes, vectors: int) -> list[Vector]:
    return list(np.frombuffer(data, "<f4").reshape(vectors, -1))


def moments_bytes(spec: Spec) -> int:
    return 8 * spec.adapter_parameters


def read_moments(data: bytes, spec: Spec, steps: int) -> Moments:
    """Parse a file of moments. Raises `PeerError` unless so many steps could have left them."""
    if len(data) != moments_bytes(spec):
        raise PeerError("the optimiser's moments have the wrong size")
    mean, square = unpack_state(data, 2)
    moments = Moments(mean, square, steps)
    if not are_reachable(spec.recipe, moments):
        raise PeerError("the optimiser's moments are beyond what any gradients could leave")
    return moments
