"""The arrays that the CPU kernels read and write."""

import ctypes
from collections.abc import Sequence
from functools import cached_property

import numpy as np
from numpy.typing import NDArray

from node.worker.compute.exact.cpu.language import LANES
from protocol.exact.arithmetic import FEATURE_BLOCK, Floats

_VECTOR_BYTES = 4 * LANES


def ceil_div(count: int, size: int) -> int:
    return -(-count // size)


class HostArray(np.ndarray):
    """An array that remembers its address, which NumPy is slow to give."""

    @cached_property
    def address(self) -> int:
        return self.ctypes.data


def address_of(values: HostArray | None) -> int:
    return 0 if values is None else values.address


class AlignedVectors:
    """Memory for vectors, each in a cache line of its own. It is not initialised."""

    __slots__ = ("_memory", "_offset", "address")

    def __init__(self, count: int) -> None:
        # A backward product may read a few vectors past the end, and multiply them by zero.
        self._memory = np.empty((count + LANES + 1) * _VECTOR_BYTES, np.uint8)
        start = ctypes.addressof(ctypes.c_char.from_buffer(self._memory.data))
        self._offset = -start % _VECTOR_BYTES
        self.address = start + self._offset

    def view(self, dtype: type[np.generic], *shape: int) -> np.ndarray:
        return np.ndarray(shape, dtype, self._memory, self._offset)


class Tiles(AlignedVectors):
    """Activations: tiles × features × 16 tokens. Past `width`, up to `stride`, is padding."""

    __slots__ = ("stride", "tiles", "width")

    def __init__(self, tiles: int, width: int, stride: int | None = None) -> None:
        self.tiles, self.width, self.stride = tiles, width, stride or width
        super().__init__(tiles * self.stride)

    @property
    def floats(self) -> Floats:
        return self.view(np.float32, self.tiles, self.stride, LANES)[:, : self.width]


class RoundedTiles(AlignedVectors):
    """Rounded activations: tiles × pairs of features × 16 tokens × 2, and then their scales."""

    __slots__ = ("addresses", "blocks", "tiles", "width")

    def __init__(self, tiles: int, width: int, blocks: int | None = None) -> None:
        self.tiles, self.width = tiles, width
        self.blocks = blocks or ceil_div(width, FEATURE_BLOCK)
        super().__init__(tiles * (width // 2 + self.blocks))
        self.addresses = self.address, self.address + tiles * (width // 2) * _VECTOR_BYTES


class PackedMatrix(AlignedVectors):
    """Frozen integers, laid out like rounded activations whose tokens are the matrix's rows."""

    __slots__ = ("shape",)

    def __init__(self, integers: NDArray[np.int16]) -> None:
        rows, columns = self.shape = integers.shape
        tiles, pairs = ceil_div(rows, LANES), columns // 2
        super().__init__(tiles * pairs)
        padded = np.pad(integers, ((0, -rows % LANES), (0, 0))) if rows % LANES else integers
        by_tile = padded.view(np.int32).reshape(tiles, LANES, pairs)
        self.view(np.int32, tiles, pairs, LANES)[:] = by_tile.transpose(0, 2, 1)


class TilePacking:
    """Where a pass's rows lie among its tiles."""

    def __init__(self, starts: Sequence[int], lengths: Sequence[int]) -> None:
        self._rows = np.array([[at // LANES for at in starts], lengths], np.int64).T.copy()
        self._places = np.concatenate([np.arange(ceil_div(x, LANES)) for x in lengths], dtype="i8")
        self.rows = len(lengths), self._rows.ctypes.data  # Each one's first tile, and its length.
        self.places = self._places.ctypes.data  # Which tile of its row each tile is.
        self.longest = max(lengths)
        self.rotary: list[Tiles] = []  # The cosines and sines, once a layer has needed them.
