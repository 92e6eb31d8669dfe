"""The evidence for one sampled step or set of blocks, and whether it is what was committed.

Evidence that does not match raises `PeerError`. That shows only that the real thing was withheld.
"""

from collections.abc import Sequence

from protocol.adapter import Vector, max_adapter_bytes
from protocol.codec import Record
from protocol.errors import PeerError
from protocol.grid import Grid, split_hashes
from protocol.merkle import MerkleTree
from protocol.rows import ProvenRows, Row, RowTree, Split
from protocol.sampling import SAMPLED_BLOCKS
from protocol.task import AuditMode, Precision, Spec
from protocol.v2.log import (
    LogSummary,
    max_summary_bytes,
    moments_bytes,
    state_leaves,
    unpack_state,
    window_count,
)
from protocol.v2.sample import all_checked_steps, block_set_count

_PROOF_BYTES = 12 * 32  # For one block.


class StepEvidence(Record, frozen=True):
    """All that is needed to recompute one step. For one that diverges, that is only its rows."""

    rows: ProvenRows
    weights: bytes = b""  # Rounded and packed as a log entry is.
    gradient: bytes = b""  # The log entry. In exact arithmetic, only its blocks' hashes.


class BlockBounds(Record, frozen=True):
    """Where some blocks stood at both ends of a window. A `BlockOpening` for each step follows.

    The first window starts, and the last one ends, at the task's own files, and not at these.
    """

    start_state: bytes = b""
    start_proof: bytes = b""
    end_leaves: bytes = b""
    end_proof: bytes = b""


def committed_batch(
    spec: Spec, summary: LogSummary, split: Split, step: int, evidence: StepEvidence
) -> list[Row]:
    """Check the evidence of a step against the commitment, and return the step's rows."""
    grid, roots = Grid(spec), summary.step_roots
    is_exact = spec.recipe.precision == Precision.EXACT
    entry_bytes = grid.width * grid.size
    sizes = (entry_bytes, 32 * grid.blocks if is_exact else entry_bytes)
    if (len(evidence.weights), len(evidence.gradient)) != (sizes if step < len(roots) else (0, 0)):
        raise PeerError(f"the evidence of step {step + 1} has the wrong size")
    if step < len(roots):
        gradient = evidence.gradient
        hashes = split_hashes(gradient) if is_exact else grid.hash_blocks(gradient)
        leaves = grid.join_hashes(grid.hash_blocks(evidence.weights), hashes)
        if MerkleTree.whole(leaves).root != roots[step]:
            raise PeerError(f"the evidence of step {step + 1} is not what was committed")
    indices = split.batch(step)
    tree = RowTree(spec.data, indices, evidence.rows)
    return [tree.rows[index] for index in indices]


def committed_bounds(
    spec: Spec, summary: LogSummary, window: int, blocks: Sequence[int], bounds: BlockBounds
) -> tuple[list[Vector] | None, list[bytes] | None]:
    """Check and return the blocks' state at a window's start, and their leaves at its end."""
    grid, is_last = Grid(spec), window + 1 == len(summary.windows)
    start_bytes = 12 * len(grid.coordinates(blocks)) if window else 0
    end_bytes = 0 if is_last else 32 * len(blocks)
    has_stray_proof = (bounds.start_proof and not window) or (bounds.end_proof and is_last)
    sizes = len(bounds.start_state), len(bounds.end_leaves)
    if has_stray_proof or sizes != (start_bytes, end_bytes):
        raise PeerError(f"the blocks of window {window + 1} have the wrong size")

    def require_in(of_window: int, leaves: list[bytes], proof: bytes) -> None:
        tree = MerkleTree(grid.blocks, dict(zip(blocks, leaves, strict=True)), proof)
        if tree.root != summary.windows[of_window].state_root:
            raise PeerError(f"the state after window {of_window + 1} is not the committed one")

    start = unpack_state(bounds.start_state, 3) if window else None
    if start is not None:
        require_in(window - 1, state_leaves(grid, start), bounds.start_proof)
    end = None if is_last else split_hashes(bounds.end_leaves)
    if end is not None:
        require_in(window, end, bounds.end_proof)
    return start, end


def max_step_bytes(spec: Spec) -> int:
    grid, is_exact = Grid(spec), spec.recipe.precision == Precision.EXACT
    rows_bytes = spec.recipe.batch_size * (5 * spec.data.longest_row + 1024)
    return grid.width * grid.size * (1 if is_exact else 2) + 32 * grid.blocks + rows_bytes + 1024


def max_blocks_bytes(spec: Spec) -> int:
    """Return the largest size of the evidence for one set of blocks."""
    grid, parts = Grid(spec), max(block_set_count(spec), 1)
    is_full = spec.audit.mode == AuditMode.FULL
    blocks = min(grid.blocks, SAMPLED_BLOCKS if is_full else -(-SAMPLED_BLOCKS // parts))
    # A full audit's blocks lie side by side, and so share their proof.
    hashes_bytes = 32 * blocks + _PROOF_BYTES * (2 if is_full else blocks)
    step_bytes = blocks * grid.block_size * grid.width + hashes_bytes + 128
    return spec.window_steps * step_bytes + 12 * blocks * grid.block_size + 2 * hashes_bytes + 1024


def sample_bytes(spec: Spec) -> int:
    """Return the largest size of one copy of the evidence for all the sampled steps and blocks."""
    steps_bytes = all_checked_steps(spec, spec.steps) * max_step_bytes(spec)
    return steps_bytes + window_count(spec) * block_set_count(spec) * max_blocks_bytes(spec)


def common_bytes(spec: Spec) -> int:
    """Return the largest size of the files that every seat needs."""
    adapters = 1 + bool(spec.first_step or spec.start_adapter)
    moments = bool(spec.first_step) + bool(spec.gives_moments)
    adapters_bytes = adapters * max_adapter_bytes(spec.adapter_parameters)
    return adapters_bytes + moments * moments_bytes(spec) + max_summary_bytes(spec)


def log_disk_bytes(spec: Spec) -> int:
    """Return the most disk that a task takes. One window is trained while the last is sampled."""
    logged = min(spec.steps, 2 * spec.window_steps) * (Grid(spec).step_bytes + 32)
    states = 3 * 12 * spec.adapter_parameters
    return logged + states + sample_bytes(spec) + common_bytes(spec)
