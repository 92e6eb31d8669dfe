"""Merkle trees with one proof for many leaves.

Leaves are hashes made under a tag of their own, so none can pass for an inner node. The tree's
size comes from the task, never from the proof.
"""

from collections.abc import Iterable, Mapping, Sequence

from blake3 import blake3

from protocol.errors import PeerError
from protocol.hashing import digest

_NODE_KEY = digest("merkle node")


class MerkleTree:
    """A whole tree, or the part of one that some leaves and their proof reveal."""

    def __init__(self, size: int, leaves: Mapping[int, bytes], proof: bytes = b"") -> None:
        if not leaves:
            raise PeerError("a proof needs at least one leaf")
        if min(leaves) < 0 or max(leaves) >= size:
            raise PeerError("a leaf lies outside the Merkle tree")
        self._levels: list[tuple[int, dict[int, bytes]]] = []
        level = dict(sorted(leaves.items()))
        used = 0
        while size > 1:
            parents = {}
            for index in list(level):
                if index >> 1 in parents:
                    continue
                if index ^ 1 >= size:
                    parents[index >> 1] = level[index]
                    continue
                if index ^ 1 not in level:
                    level[index ^ 1] = proof[used : used + 32]
                    used += 32
                pair = level[index & ~1] + level[index | 1]
                parents[index >> 1] = blake3(pair, key=_NODE_KEY).digest()
            self._levels.append((size, level))
            size, level = (size + 1) // 2, parents
        if used != len(proof):
            raise PeerError("a Merkle proof has the wrong length")
        self.root = level[0]

    @classmethod
    def whole(cls, leaves: Sequence[bytes]) -> "MerkleTree":
        """Build a tree from all its leaves.

        This is quicker than the constructor, which matters as a trainer builds one at every step.
        """
        level, levels = list(leaves), []
        while len(level) > 1:
            levels.append((len(level), dict(enumerate(level))))
            pairs = map(bytes.__add__, level[::2], level[1::2])
            odd_one = level[-1:] if len(level) % 2 else []
            level = [blake3(pair, key=_NODE_KEY).digest() for pair in pairs] + odd_one
        tree = cls(1, dict(enumerate(level)))
        tree._levels = levels
        return tree

    def prove(self, indices: Iterable[int]) -> bytes:
        """Return the sibling hashes that link these leaves to the root."""
        known = set(indices)
        proof = []
        for size, level in self._levels:
            siblings = (index ^ 1 for index in sorted(known))
            proof += [level[index] for index in siblings if index < size and index not in known]
            known = {index >> 1 for index in known}
        return b"".join(proof)
