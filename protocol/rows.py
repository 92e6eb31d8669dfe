"""A job's rows: their commitment, the held-out split and the order of training."""

from collections.abc import Iterable, Mapping, Sequence
from functools import lru_cache
from typing import Annotated

import numpy as np
from msgspec import Meta
from numpy.typing import NDArray

from protocol.codec import Record
from protocol.errors import PeerError
from protocol.hashing import HashStream, digest
from protocol.merkle import MerkleTree
from protocol.task import MAX_ROW_TOKENS, Dataset, Spec, spec_hash
from protocol.versions import AnyTask

MAX_HELD_OUT_ROWS = 48
SALT_BYTES = 16


class Row(Record, frozen=True):
    """One tokenised example, with its loss mask and a salt that hides it in the Merkle tree."""

    token_bytes: Annotated[bytes, Meta(min_length=8, max_length=4 * MAX_ROW_TOKENS)]
    label_bytes: bytes  # One byte a token: 1 if predicting it counts in the loss.
    salt: Annotated[bytes, Meta(min_length=SALT_BYTES, max_length=SALT_BYTES)]

    def __post_init__(self) -> None:
        if len(self.token_bytes) != 4 * len(self.label_bytes):
            raise ValueError("tokens and labels differ in length")
        if self.label_bytes[0] or set(self.label_bytes) != {0, 1}:
            raise ValueError("a row needs a label, and none on its first token")

    @property
    def tokens(self) -> NDArray[np.uint32]:
        return np.frombuffer(self.token_bytes, "<u4")

    @property
    def labelled(self) -> NDArray[np.bool_]:
        return np.frombuffer(self.label_bytes, np.bool_)

    @property
    def length(self) -> int:
        return len(self.label_bytes)

    @property
    def leaf(self) -> bytes:
        return digest("row", self.token_bytes, self.label_bytes, self.salt)


class ProvenRows(Record, frozen=True):
    """Rows in index order, with a Merkle proof.

    The receiver works out for itself which indices they must be.
    """

    rows: tuple[Row, ...]
    proof: bytes


class RowBundle(Record, frozen=True):
    """A file of rows: some or all of a job's rows, and the sizes of its prompt groups."""

    groups: bytes  # For each prompt, as a 32-bit integer, how many consecutive rows share it.
    proven: ProvenRows


class RowTree:
    """Some of a job's rows, checked against the Merkle root of them all."""

    def __init__(self, data: Dataset, indices: Iterable[int], proven: ProvenRows) -> None:
        wanted = sorted(set(indices))
        if len(wanted) != len(proven.rows):
            raise PeerError(f"expected {len(wanted)} rows, got {len(proven.rows)}")
        self.rows = dict(zip(wanted, proven.rows, strict=True))
        leaves = {index: row.leaf for index, row in self.rows.items()}
        self._tree = MerkleTree(data.rows, leaves, proven.proof)
        if self._tree.root != data.root:
            raise PeerError("the rows are not the ones that the task committed to")
        lengths = [row.length for row in proven.rows]
        if max(lengths) > data.longest_row or sum(lengths) > data.tokens:
            raise PeerError("the rows are longer than the task says")

    def prove(self, indices: Iterable[int]) -> ProvenRows:
        wanted = sorted(set(indices))
        return ProvenRows(tuple(self.rows[index] for index in wanted), self._tree.prove(wanted))


def commit_rows(groups: Sequence[Sequence[Row]]) -> tuple[Dataset, RowBundle]:
    """Commit to all of a job's rows, given as groups that each share a prompt."""
    rows = tuple(row for group in groups for row in group)
    sizes = np.array([len(group) for group in groups], "<u4").tobytes()
    dataset = Dataset(
        root=MerkleTree.whole([row.leaf for row in rows]).root,
        groups_hash=digest("groups", sizes),
        rows=len(rows),
        tokens=sum(row.length for row in rows),
        longest_row=max(row.length for row in rows),
    )
    return dataset, RowBundle(sizes, ProvenRows(rows, b""))


def held_out_count(rows: int) -> int:
    return min(MAX_HELD_OUT_ROWS, -(-rows // 20))


def largest_group(rows: int) -> int:
    """Return the most rows that may share a prompt.

    A prompt with more could take most of the data with it when held out.
    """
    return max(1, rows // 4)


def max_bundle_bytes(data: Dataset) -> int:
    return 5 * data.tokens + 128 * data.rows + 1024


def split_block(task: AnyTask, spec: Spec, tasks: Mapping[bytes, AnyTask]) -> int:
    """Return the block whose hash seeds the split: the one after the rows were committed to."""
    if spec.origin is None:
        return task.posted_block + 1
    origin = tasks.get(spec.origin.task)
    if origin is None or origin.posted_block > task.posted_block:
        raise PeerError("the task whose split it keeps was not posted before it")
    if origin.terms.spec_hash != spec_hash(spec.data, spec.origin.body_hash):
        raise PeerError("the task whose split it keeps is on other rows")
    return origin.posted_block + 1


class Split:
    """The division of a job's rows into held-out rows and batches, by a seed from the chain."""

    def __init__(self, spec: Spec, groups: bytes, seed: bytes) -> None:
        total = spec.data.rows
        if digest("groups", groups) != spec.data.groups_hash or len(groups) % 4:
            raise PeerError("the prompt groups are not the ones that the task committed to")
        sizes = np.frombuffer(groups, "<u4").astype(np.int64)
        if sizes.sum() != total or sizes.min() < 1 or sizes.max() > largest_group(total):
            raise PeerError("the prompt groups do not divide the rows fairly")

        # A drawn row takes its whole group out of training, so no held-out prompt is trained on.
        group_of = np.repeat(np.arange(len(sizes)), sizes)
        stream = HashStream("held out", seed)
        trains = np.ones(total, np.bool_)
        held_out: list[int] = []
        for row in stream.choose(range(total), held_out_count(total)):
            if trains[row] and len(held_out) < held_out_count(total):
                members = np.flatnonzero(group_of == group_of[row])
                trains[members] = False
                held_out += members[stream.permutation(len(members))].tolist()

        self.held_out = sorted(held_out[: held_out_count(total)])
        training = np.flatnonzero(trains)
        if shard := spec.shard:
            dealt = HashStream("shards", seed).permutation(len(training))
            training = training[np.sort(dealt[shard.index :: shard.count])]
        self.training: list[int] = training.tolist()
        self._spec = spec
        self._seed = seed
        self._order = lru_cache(2)(self._epoch_order)

    def batch(self, step: int) -> list[int]:
        """Return the rows of the task's `step`. Epochs run together, so every batch is full."""
        size = self._spec.recipe.batch_size
        start = self._spec.skipped_rows + (self._spec.first_step + step) * size
        positions = (
            divmod(position, len(self.training)) for position in range(start, start + size)
        )
        return [self.training[self._order(epoch)[offset]] for epoch, offset in positions]

    def _epoch_order(self, epoch: int) -> NDArray[np.intp]:
        return HashStream("order", self._seed, epoch).permutation(len(self.training))
