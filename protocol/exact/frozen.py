"""A base model's matrices as row scales × integers × column scales.

The integers keep to the bounds of a block of features along their rows and along their columns, so
one copy serves the forward pass and the backward pass.
"""

from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from protocol.exact.arithmetic import (
    FEATURE_BLOCK,
    Floats,
    clamp,
    feature_scales,
    in_blocks,
    tree_sum,
)

LARGEST_WEIGHT = np.float32(2.0**20)
SMALLEST_WEIGHT_SCALE = np.float32(2.0**-30)
_FLOOR_SHARE = np.float32(1 / 8)
_ROWS_AT_ONCE = 2 * FEATURE_BLOCK  # No result depends on it. It keeps the work in a cache.


class FrozenMatrix(NamedTuple):
    """A linear layer's weight, outputs × inputs, as integers between two vectors of scales."""

    row_scales: Floats
    integers: NDArray[np.int16]
    column_scales: Floats


def freeze(weights: Sequence[Floats]) -> list[FrozenMatrix]:
    """Round matrices that read one input. They share column scales, so it is rounded only once."""
    ones = np.ones(weights[0].shape[1], np.float32)
    rows = [_row_scales(each, ones) for each in weights]
    columns = _column_scales(weights, rows)
    rows = [_row_scales(each, columns) for each in weights]
    # Larger column scales only shrink the integers, so the rows stay within their bounds.
    columns = np.maximum(columns, _column_scales(weights, rows))
    frozen = []
    for weight, scales in zip(weights, rows, strict=True):
        integers = np.empty(weight.shape, np.int16)
        for span, part in _parts(weight):
            integers[span] = np.rint(part / columns / scales[span, None])
        frozen.append(FrozenMatrix(scales, integers, columns))
    return frozen


def _row_scales(weight: Floats, columns: Floats) -> Floats:
    return _floored(np.concatenate([_widest(part / columns) for _, part in _parts(weight)]))


def _column_scales(weights: Sequence[Floats], rows: Sequence[Floats]) -> Floats:
    found = [
        _widest((part / scales[span, None]).T)
        for weight, scales in zip(weights, rows, strict=True)
        for span, part in _parts(weight)
    ]
    return _floored(np.max(found, axis=0))


def _widest(matrix: Floats) -> Floats:
    """Find, for each row, the largest scale that any of its blocks needs."""
    scales: Floats = feature_scales(in_blocks(matrix, FEATURE_BLOCK)).max(1)
    return scales


def _floored(scales: Floats) -> Floats:
    """Raise the small scales. The adapter works in these units, and must see every channel."""
    floor = tree_sum(scales) / np.float32(len(scales)) * _FLOOR_SHARE
    return np.maximum(scales, np.maximum(floor, SMALLEST_WEIGHT_SCALE))


def _parts(weight: Floats) -> Iterator[tuple[slice, Floats]]:
    spans = (slice(at, at + _ROWS_AT_ONCE) for at in range(0, len(weight), _ROWS_AT_ONCE))
    return ((span, clamp(weight[span], LARGEST_WEIGHT)) for span in spans)
