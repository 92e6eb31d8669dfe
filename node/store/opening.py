"""Writing an opening: the parts of a trainer's log that a group of verifiers has sampled."""

from collections.abc import Sequence
from pathlib import Path
from typing import IO

from node.common.files import atomic_writer, frame
from node.store.gradient_log import GradientLog
from node.store.row_files import TrainingRows
from protocol.log_encoding import to_entry
from protocol.merkle import MerkleTree
from protocol.opening import BlockOpening, OpeningHeader, StepOpening
from protocol.sampling import draw_sample


def write_opening(
    path: Path, log: GradientLog, rows: TrainingRows, group: int, seed: bytes
) -> None:
    spec, steps_done = log.spec, len(log)
    sample = draw_sample(spec, steps_done, group, seed, log.load("start"), log.load("end"))
    diverged_rows = (
        rows.tree.prove(rows.split.batch(steps_done)) if steps_done < spec.steps else None
    )

    with atomic_writer(path) as file:
        file.write(frame(OpeningHeader(b"".join(log.roots()), rows.groups, diverged_rows)))
        if sample.blocks:
            _write_blocks(file, log, sample.blocks)
        _write_steps(file, log, rows, sample.steps)


def _write_blocks(file: IO[bytes], log: GradientLog, blocks: Sequence[int]) -> None:
    for step in range(len(log)):
        hashes = log.hashes(step)
        opening = BlockOpening(
            weight_hashes=b"".join(hashes.weight_hashes[block] for block in blocks),
            entry=log.entry_blocks(step, blocks),
            proof=MerkleTree.whole(hashes.leaves).prove(blocks),
        )
        file.write(frame(opening))


def _write_steps(
    file: IO[bytes], log: GradientLog, rows: TrainingRows, steps: Sequence[int]
) -> None:
    for step, weights in zip(steps, log.weights_before(steps), strict=True):
        batch = rows.tree.prove(rows.split.batch(step))
        packed = to_entry(weights, log.spec.recipe.precision)
        file.write(frame(StepOpening(packed, log.entry(step), batch)))
