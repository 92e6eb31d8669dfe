"""How the gradient log stores numbers: a float32's leading bytes, rounded to nearest even.

An entry is one step's gradient in this form. The step is also computed at weights that are rounded
this way, so the trainer can show them to verifiers in as few bytes. The fold itself keeps whole
float32 weights.
"""

from collections.abc import Iterator

import numpy as np
from numpy.typing import NDArray

from protocol.adapter import Vector
from protocol.task import Precision

_CHUNK = 2**15  # Coordinates. Several passes over so few stay in a processor's cache.


def entry_width(precision: Precision) -> int:
    """Return the bytes for each coordinate.

    Three keep 16 significant bits, about as many as honest machines agree on in float32. Two keep
    8, and the arithmetic of the other precisions is no more accurate than that.
    """
    return 3 if precision == Precision.FLOAT32 else 2


def chunks(size: int) -> Iterator[slice]:
    """Cut `size` coordinates into slices that fit a processor's cache."""
    return (slice(at, at + _CHUNK) for at in range(0, size, _CHUNK))


def to_entry(values: Vector, precision: Precision) -> bytes:
    width = entry_width(precision)
    entry = np.empty(width * len(values) + 1, np.uint8)
    for chunk in chunks(len(values)):
        bits = _rounded_bits(values[chunk], width)
        bits >>= 32 - 8 * width
        if width == 3:
            # Writing four bytes at every third is quickest. Each takes along the next one's first.
            bits[:-1] |= bits[1:] << 24
        kind = "<u4" if width == 3 else "<u2"
        np.ndarray(len(bits), kind, entry, width * chunk.start, (width,))[:] = bits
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
    """Return what `values` would be after `to_entry` and `from_entry`."""
    bits = np.empty(len(values), np.uint32)
    for chunk in chunks(len(values)):
        bits[chunk] = _rounded_bits(values[chunk], entry_width(precision))
    return bits.view(np.float32)


def rounding_share(precision: Precision) -> float:
    """Return the most that rounding moves a normal number, as a share of it."""
    return 2.0 ** (8 - 8 * entry_width(precision))


def _rounded_bits(values: Vector, width: int) -> NDArray[np.uint32]:
    dropped, whole = 32 - 8 * width, values.view(np.uint32)
    bits: NDArray[np.uint32] = np.right_shift(whole, dropped)
    bits &= 1
    bits += whole
    bits += 2 ** (dropped - 1) - 1
    bits &= 2**32 - 2**dropped
    return bits
