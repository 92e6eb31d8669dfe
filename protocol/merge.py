"""Merging several trainers' adapters into one, with the same bits on every machine.

The merge is the mean of each factor. That is not the mean of the updates, but all began the round
at one adapter, so the two differ only by the product of how far their As and their Bs drifted
apart.
"""

from collections.abc import Iterable
from itertools import chain

import numpy as np

from protocol.adapter import Vector, layout_in, read_adapter, write_adapter


def merge(ends: Iterable[Vector]) -> Vector:
    """Return the mean: summed in float64 in the order given, divided once, and rounded once."""
    remaining = iter(ends)
    total, count = next(remaining).astype(np.float64), 1
    for weights in remaining:
        total += weights
        count += 1
    return (total / count).astype(np.float32)


def merge_files(layout_hash: bytes, files: Iterable[bytes]) -> bytes:
    """Merge adapter files, holding one in memory at a time. Raises `MalformedAdapterError`."""
    remaining = iter(files)
    first = next(remaining)
    layout = layout_in(first, layout_hash)
    ends = (read_adapter(layout, data) for data in chain([first], remaining))
    return write_adapter(layout, merge(ends))
