"""Tagged BLAKE3 hashes, and the stream of numbers that stands in for every random choice."""

from collections.abc import Sequence

import numpy as np
from blake3 import blake3
from numpy.typing import NDArray


def digest(tag: str, *parts: bytes | int) -> bytes:
    """Hash `parts` under `tag`. Each part carries its length, so no two inputs run together."""
    hasher = blake3(derive_key_context=f"peertune/1/{tag}")
    for part in parts:
        data = part.to_bytes(8) if isinstance(part, int) else part
        hasher.update(len(data).to_bytes(8))
        hasher.update(data)
    return hasher.digest()


def content_hash(data: bytes) -> bytes:
    """Return a blob's name: its plain BLAKE3 hash, as `b3sum` prints it."""
    return blake3(data).digest()


class HashStream:
    """A seeded random generator whose values are the same on every machine and with any NumPy."""

    def __init__(self, tag: str, *parts: bytes | int) -> None:
        self._hasher = blake3(digest(tag, *parts))
        self._position = 0

    def take(self, size: int) -> bytes:
        data = self._hasher.digest(size, seek=self._position)
        self._position += size
        return data

    def below(self, bound: int) -> int:
        # 256 bits leave no measurable bias for any bound in use.
        return int.from_bytes(self.take(32)) % bound

    def choose(self, population: Sequence[int], count: int) -> list[int]:
        """Draw up to `count` distinct members, each equally likely."""
        size = len(population)
        moved: dict[int, int] = {}
        chosen = []
        for position in range(min(count, size)):
            other = position + self.below(size - position)
            chosen.append(population[moved.get(other, other)])
            moved[other] = moved.get(position, position)
        return chosen

    def permutation(self, size: int) -> NDArray[np.intp]:
        return np.argsort(np.frombuffer(self.take(8 * size), "<u8"), kind="stable")

    def uniform(self, size: int) -> NDArray[np.float32]:
        """Draw values in [-1, 1) that float32 holds exactly."""
        integers = np.frombuffer(self.take(4 * size), "<i4") >> 8
        return np.asarray(integers * 2.0**-23, np.float32)

    def signs(self, size: int) -> NDArray[np.float32]:
        return np.asarray((np.frombuffer(self.take(size), np.uint8) & 1) * 2.0 - 1, np.float32)
