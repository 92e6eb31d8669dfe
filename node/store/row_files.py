"""Files of rows: checking one against its task, and cutting a job's rows into its two parts."""

from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path

from node.common.files import write_atomically
from protocol.codec import decode, encode
from protocol.rows import Row, RowBundle, RowTree, Split
from protocol.task import Spec


@dataclass(frozen=True)
class TrainingRows:
    """A task's training rows, checked against its spec, and the order of their batches."""

    groups: bytes
    split: Split
    tree: RowTree

    def batch(self, step: int) -> list[Row]:
        return [self.tree.rows[index] for index in self.split.batch(step)]


def read_training_rows(path: Path, spec: Spec, split_seed: bytes) -> TrainingRows:
    bundle = decode(path.read_bytes(), RowBundle)
    split = Split(spec, bundle.groups, split_seed)
    return TrainingRows(bundle.groups, split, RowTree(spec.data, split.training, bundle.proven))


def read_held_out_rows(path: Path, spec: Spec, split_seed: bytes) -> list[Row]:
    bundle = decode(path.read_bytes(), RowBundle)
    held_out = Split(spec, bundle.groups, split_seed).held_out
    return list(RowTree(spec.data, held_out, bundle.proven).rows.values())


def split_rows(
    path: Path, split_seed: bytes, training: Mapping[Spec, Path], held_out: Path
) -> None:
    """Cut a job's rows into a file of training rows for each shard, and one of held-out rows.

    `training` says where each shard's rows go. Without shards there is one entry.
    """
    bundle, spec = decode(path.read_bytes(), RowBundle), next(iter(training))
    tree = RowTree(spec.data, range(spec.data.rows), bundle.proven)

    def write(destination: Path, indices: list[int]) -> None:
        write_atomically(destination, encode(RowBundle(bundle.groups, tree.prove(indices))))

    for shard, destination in training.items():
        write(destination, Split(shard, bundle.groups, split_seed).training)
    write(held_out, Split(spec, bundle.groups, split_seed).held_out)
