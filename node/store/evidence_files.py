"""The files of evidence for a window's sampled steps and blocks: writing and reading them."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import IO

from node.common.files import atomic_writer, frame, link_or_copy, read_frame, write_atomically
from node.store.row_files import TrainingRows
from node.store.windowed_log import WindowedLog
from protocol.codec import decode, encode
from protocol.errors import PeerError
from protocol.grid import Grid, split_hashes
from protocol.log_encoding import to_entry
from protocol.merkle import MerkleTree
from protocol.messages import Item
from protocol.opening import BlockOpening, committed_blocks
from protocol.task import Precision, Spec
from protocol.v2.evidence import BlockBounds, StepEvidence, committed_bounds, max_blocks_bytes
from protocol.v2.log import LogSummary, pack_state, steps_in
from protocol.v2.sample import ShareWork

PathOf = Callable[[Item, int, int], Path]  # By the item's share, and its position there.


def write_window_evidence(
    log: WindowedLog,
    rows: TrainingRows,
    window: int,
    shares: Sequence[ShareWork],
    block_sets: Sequence[Sequence[int]],
    path_of: PathOf,
) -> None:
    """Write each share's files from one closed window. An item in several shares is linked."""
    step_files: dict[int, list[Path]] = {}
    block_files: dict[int, list[Path]] = {}
    first = window * log.spec.window_steps
    for at, share in enumerate(shares):
        for position, step in enumerate(share.steps):
            if step >= first:
                step_files.setdefault(step, []).append(path_of(Item.STEP, at, position))
        for position, each in enumerate(share.block_sets):
            if each.window == window:
                block_files.setdefault(each.part, []).append(path_of(Item.BLOCKS, at, position))

    logged = range(first, first + len(log.closed(window).summary.step_roots) // 32)
    _write_steps(log, rows, logged, {step: paths[0] for step, paths in step_files.items()})
    sets = [(block_sets[part], paths[0]) for part, paths in block_files.items()]
    _write_blocks(log, window, logged, sets)
    for original, *copies in (*step_files.values(), *block_files.values()):
        for copy in copies:
            link_or_copy(original, copy)


def _write_steps(
    log: WindowedLog, rows: TrainingRows, logged: range, files: dict[int, Path]
) -> None:
    precision, steps = log.spec.recipe.precision, sorted(x for x in files if x in logged)
    for step, weights in zip(steps, log.weights_before(steps), strict=True):
        gradient = log.entry(step)
        if precision == Precision.EXACT:
            gradient = b"".join(log.grid.hash_blocks(gradient))
        batch = rows.tree.prove(rows.split.batch(step))
        evidence = StepEvidence(batch, to_entry(weights, precision), gradient)
        write_atomically(files[step], encode(evidence))
    for diverged in files.keys() - steps:
        batch = rows.tree.prove(rows.split.batch(diverged))
        write_atomically(files[diverged], encode(StepEvidence(batch)))


def _write_blocks(
    log: WindowedLog, window: int, logged: range, sets: Sequence[tuple[Sequence[int], Path]]
) -> None:
    if not sets:
        return
    with ExitStack() as stack:
        files = [(blocks, stack.enter_context(atomic_writer(path))) for blocks, path in sets]
        for (_, file), bounds in zip(
            files, _bounds(log, window, [x for x, _ in sets]), strict=True
        ):
            file.write(frame(bounds))
        for step in logged:
            hashes = log.hashes(step)
            tree = MerkleTree.whole(hashes.leaves)
            for blocks, file in files:
                weight_hashes = b"".join(hashes.weight_hashes[block] for block in blocks)
                entry = log.entry_blocks(step, blocks)
                file.write(frame(BlockOpening(weight_hashes, entry, tree.prove(blocks))))


def _bounds(log: WindowedLog, window: int, sets: Sequence[Sequence[int]]) -> Iterator[BlockBounds]:
    def leaves_after(earlier: int) -> tuple[list[bytes], MerkleTree]:
        leaves = split_hashes(log.closed(earlier).end_leaves)
        return leaves, MerkleTree.whole(leaves)

    start = (log.start_state(window), leaves_after(window - 1)[1]) if window else None
    end = leaves_after(window) if window < log.window else None
    for blocks in sets:
        coordinates = log.grid.coordinates(blocks)
        yield BlockBounds(
            start_state=pack_state([each[coordinates] for each in start[0]]) if start else b"",
            start_proof=start[1].prove(blocks) if start else b"",
            end_leaves=b"".join(end[0][block] for block in blocks) if end else b"",
            end_proof=end[1].prove(blocks) if end else b"",
        )


def read_step(path: Path) -> StepEvidence:
    return decode(path.read_bytes(), StepEvidence)


@contextmanager
def reading_blocks(path: Path, spec: Spec) -> Iterator[tuple[BlockBounds, Iterator[BlockOpening]]]:
    """Open a file of blocks. Its steps are read one at a time, as they are asked for."""
    limit = max_blocks_bytes(spec)

    def openings(file: IO[bytes]) -> Iterator[BlockOpening]:
        while file.tell() < size:
            yield read_frame(file, BlockOpening, limit)

    with path.open("rb") as file:
        size = path.stat().st_size
        yield read_frame(file, BlockBounds, limit), openings(file)


def require_committed_blocks(
    path: Path, spec: Spec, summary: LogSummary, window: int, blocks: Sequence[int]
) -> None:
    """Raise `PeerError` unless the file is what was committed, and no more. Folds nothing."""
    first = steps_in(spec, window, spec.steps).start
    roots = split_hashes(summary.windows[window].step_roots)
    with reading_blocks(path, spec) as (bounds, openings):
        committed_bounds(spec, summary, window, blocks, bounds)
        for _ in committed_blocks(Grid(spec), blocks, roots, openings, first):
            pass
        if next(openings, None) is not None:
            raise PeerError("the file of blocks has more steps than its window")
