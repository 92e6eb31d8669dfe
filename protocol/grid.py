"""The trainer's commitment: a grid of steps by coordinate blocks.

A leaf covers one block's weights before a step, and its gradient at that step. The two are hashed
apart, so a verifier can first see that it was sent what was committed, and only then whether
that is wrong. Otherwise a trainer could trick one verifier into a false accusation.
"""

from collections.abc import Sequence

import numpy as np
from blake3 import blake3
from numpy.typing import NDArray

from protocol.adapter import Vector
from protocol.hashing import digest
from protocol.log_encoding import entry_width, to_entry
from protocol.merkle import MerkleTree
from protocol.task import Spec

MAX_BLOCKS = 4096
MIN_BLOCK_SIZE = 64
_LEAF_KEY = digest("grid leaf")


class Grid:
    """An adapter's division into blocks of coordinates, and the hashing of each block.

    Methods that take `blocks` take data for just those blocks, in ascending order.
    """

    def __init__(self, spec: Spec) -> None:
        self.size = spec.adapter_parameters
        self.block_size = max(MIN_BLOCK_SIZE, -(-self.size // MAX_BLOCKS))
        self.blocks = -(-self.size // self.block_size)
        self._precision = spec.recipe.precision
        self.width = entry_width(self._precision)
        self.hash_bytes = 32 + 64 * self.blocks  # A step's root, weight hashes and leaves.
        self.step_bytes = self.hash_bytes + self.width * self.size

    def coordinates(self, blocks: Sequence[int]) -> NDArray[np.intp]:
        starts = np.array(blocks, np.intp)[:, None] * self.block_size
        coordinates = (starts + np.arange(self.block_size)).ravel()
        return coordinates[coordinates < self.size]

    def byte_span(self, block: int) -> range:
        """Return where a block lies in a whole log entry."""
        end = min(self.size, (block + 1) * self.block_size)
        return range(block * self.block_size * self.width, end * self.width)

    def weight_hashes(self, weights: Vector) -> list[bytes]:
        return self.hash_blocks(to_entry(weights, self._precision))

    def leaves(self, weight_hashes: Sequence[bytes], entry: bytes) -> list[bytes]:
        return self.join_hashes(weight_hashes, self.hash_blocks(entry))

    @staticmethod
    def join_hashes(weight_hashes: Sequence[bytes], entry_hashes: Sequence[bytes]) -> list[bytes]:
        pairs = zip(weight_hashes, entry_hashes, strict=True)
        return [blake3(weights + gradient, key=_LEAF_KEY).digest() for weights, gradient in pairs]

    def hash_blocks(self, entry: bytes) -> list[bytes]:
        stride, view = self.block_size * self.width, memoryview(entry)
        return [blake3(view[at : at + stride]).digest() for at in range(0, len(entry), stride)]


def log_root(step_roots: Sequence[bytes]) -> bytes:
    """Return the Merkle root over all the steps, which the trainer commits to on chain.

    A run that diverged at its first step has an empty log, so a constant leads the list.
    """
    leaves = [digest("log", len(step_roots)), *(digest("step", root) for root in step_roots)]
    return MerkleTree.whole(leaves).root


def split_hashes(data: bytes) -> list[bytes]:
    return [data[at : at + 32] for at in range(0, len(data), 32)]
