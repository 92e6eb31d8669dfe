"""Write the opening that a group's seed asks of a trainer's log."""

from pathlib import Path

import numpy as np

from node.bundles import TrainingRows
from node.files import frame, replacing
from node.store.log import TrainingLog
from protocol.merkle import MerkleTree
from protocol.opening import BlockOpening, OpeningHeader, StepOpening
from protocol.sampling import draw_sample


def write_opening(
    path: Path, log: TrainingLog, rows: TrainingRows, group: int, seed: bytes
) -> None:
    spec, grid, steps_done = log.spec, log.grid, len(log)
    sample = draw_sample(spec, steps_done, group, seed, log.load("start"), log.load("end"))
    coordinates = grid.coordinates(sample.blocks)
    diverged_rows = (
        rows.tree.prove(rows.split.batch(steps_done)) if steps_done < spec.steps else None
    )

    with replacing(path) as file:
        file.write(frame(OpeningHeader(b"".join(log.roots()), rows.groups, diverged_rows)))
        for step in range(steps_done if sample.blocks else 0):
            hashes = log.hashes(step)
            opening = BlockOpening(
                weight_hashes=b"".join(hashes.weight_hashes[block] for block in sample.blocks),
                entry=np.frombuffer(log.entry(step), f"<u{grid.width}")[coordinates].tobytes(),
                proof=MerkleTree.whole(hashes.leaves).prove(sample.blocks),
            )
            file.write(frame(opening))
        for step, weights in zip(sample.steps, log.weights_before(sample.steps), strict=True):
            batch = rows.tree.prove(rows.split.batch(step))
            file.write(frame(StepOpening(weights.astype("<f4").tobytes(), log.entry(step), batch)))
