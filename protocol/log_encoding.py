"""Numbers as the log holds them: a float32's leading bytes, rounded to nearest even.

A step's gradient is logged so. The step is also computed at weights that are rounded so, which
lets the trainer open them just as small. The fold itself keeps whole float32 weights.
"""

from collections.abc import Iterator

import numpy as np
from numpy.typing import NDArray

from protocol.adapter import Vector
from protocol.task import Precision

_PIECE = 2**15  # Coordinates. Several passes over so few stay in a processor's cache.


def entry_width(precision: Precision) -> int:
    """Bytes for each coordinate. Three keep 16 bits, about as many as honest machines share."""
    return 3 if precision == Precision.FLOAT32 else 2


def chunks(size: int) -> Iterator[slice]:
    return (slice(at, at + _PIECE) for at in range(0, size, _PIECE))


def to_entry(values: Vector, precision: Precision) -> bytes:
    width = entry_width(precision)
    entry = np.empty(width * len(values) + 1, np.uint8)
    for piece in chunks(len(values)):
        bits = _rounded_bits(values[piece], width)
        bits >>= 32 - 8 * width
        if width == 3:
            # Writing four bytes at every third is quickest. Each takes along the next one's first.
            bits[:-1] |= bits[1:] << 24
        kind = "<u4" if width == 3 else "<u2"
        np.ndarray(len(bits), kind, entry, width * piece.start, (width,))[:] = bits
    return entry[:-1].tobytes()


def from_entry(entry: bytes, precision: Precision) -> Vector:
    if entry_width(precision) == 2:
        return (np.frombuffer(entry, "<u2").astype(np.uint32) << 16).view(np.float32)
    bits = np.empty(len(entry) // 3, np.uint32)
    if len(bits):
        # Reading four bytes at every third takes in one of the next number's, to be shifted out.
        overlapping = np.ndarray(len(bits) - 1, "<u4", entry, strides=3)
        np.left_shift(overlapping, 8, out=bits[:-1])
        bits[-1] = int.from_bytes(entry[-3:], "little") << 8
    return bits.view(np.float32)


def rounded(values: Vector, precision: Precision) -> Vector:
    """What `values` would be after a trip through an entry."""
    bits = np.empty(len(values), np.uint32)
    for piece in chunks(len(values)):
        bits[piece] = _rounded_bits(values[piece], entry_width(precision))
    return bits.view(np.float32)


def rounding_share(precision: Precision) -> float:
    """The most that rounding moves a normal number, as a share of it."""
    return 2.0 ** (8 - 8 * entry_width(precision))


def _rounded_bits(values: Vector, width: int) -> NDArray[np.uint32]:
    dropped, whole = 32 - 8 * width, values.view(np.uint32)
    bits: NDArray[np.uint32] = np.right_shift(whole, dropped)
    bits &= 1
    bits += whole
    bits += 2 ** (dropped - 1) - 1
    bits &= 2**32 - 2**dropped
    return bits
