"""The sums, roundings and products that the exact step is made of.

Every operation on floats is one IEEE float32 operation: rounded to nearest even, never fused, with
denormals kept. Nothing reads the sign of a zero or the payload of a NaN. Matrix products are taken
on integers that are small enough for every partial sum to be exact, so their order cannot matter.
"""

from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

Floats = NDArray[np.float32]

FEATURE_BLOCK = 128  # So many features of one token share a scale.
TOKEN_BLOCK = 64  # So many tokens do, in a sum over tokens.
SUM_BLOCK = 64
LARGEST = np.float32(2.0**40)
SMALLEST_SCALE = np.float32(2.0**-60)

# An integer is at most 2,048, which float16 holds. With what rounding adds, a block of features has
# a Euclidean norm of at most 4,096, and a block of tokens has an absolute sum of at most 8,192.
# No sum can then pass 4,096 × 4,096 (Cauchy-Schwarz) or 8,192 × 2,048 (Hölder), which are 2^24.
PER_LARGEST = np.float32(1 / 2048)
PER_NORM = np.float32(1 / 4088)
PER_ABSOLUTE_SUM = np.float32(1 / 8128)

LOG2_E = np.float32(1.4426950408889634)
MAX_EXPONENT = np.float32(40)
# Taylor's series of 2^x, from x^5 down.
EXP2_COEFFICIENTS = tuple(
    np.float32(each) for each in (1.3333558e-3, 9.618129e-3, 0.05550411, 0.2402265, 0.6931472, 1.0)
)


class Rounded(NamedTuple):
    """A matrix whose rows are cut into blocks. Each block is a scale times whole numbers."""

    integers: Floats  # Rows × blocks × the block's size, padded with zeros.
    scales: Floats  # Rows × blocks.
    width: int

    def rows(self, which: slice) -> "Rounded":
        return Rounded(self.integers[which], self.scales[which], self.width)


def in_blocks(values: Floats, size: int) -> Floats:
    """Cut each row into blocks, and fill the last one with zeros."""
    rows, width = values.shape
    if width % size:
        values = np.pad(values, ((0, 0), (0, -width % size)))
    return values.reshape(rows, -1, size)


def tree_sum(values: Floats) -> Floats:
    """Add neighbours in pairs along the last axis, until one number is left."""
    while values.shape[-1] > 1:
        if values.shape[-1] % 2:
            values = np.concatenate([values, np.zeros_like(values[..., :1])], -1)
        values = values[..., 0::2] + values[..., 1::2]
    return values[..., 0]


def total(values: Floats) -> Floats:
    """Sum each row, into a column: each block as a tree, and then the blocks from left to right."""
    return np.add.accumulate(tree_sum(in_blocks(values, SUM_BLOCK)), axis=1)[:, -1:]


def inverse(values: Floats) -> Floats:
    return np.float32(1) / values


def clamp(values: Floats, limit: np.float32) -> Floats:
    """Keep values within ±limit. NaN becomes -limit, so that overflow has one result."""
    # Not `fmax`: on a signalling NaN, its vector and scalar loops give different results.
    clamped: Floats = np.clip(values, -limit, limit)
    clamped[np.isnan(values)] = -limit
    return clamped


def exp(values: Floats) -> Floats:
    """Compute e^x, kept between 2^-40 and 2^40."""
    exponent = clamp(values * LOG2_E, MAX_EXPONENT)
    whole = np.rint(exponent)
    fraction = exponent - whole
    power = np.full_like(fraction, EXP2_COEFFICIENTS[0])
    for coefficient in EXP2_COEFFICIENTS[1:]:
        power = power * fraction + coefficient
    return power * ((whole.astype(np.int32) + 127) << 23).view(np.float32)


def feature_scales(blocks: Floats) -> Floats:
    """Find the scale of each block of features."""
    return _scales(blocks, np.sqrt(tree_sum(blocks * blocks)) * PER_NORM)


def round_features(values: Floats) -> Rounded:
    """Round each row to integers, with a scale for each block of features."""
    blocks = in_blocks(clamp(values, LARGEST), FEATURE_BLOCK)
    scales = feature_scales(blocks)
    return Rounded(np.rint(blocks * inverse(scales)[..., None]), scales, values.shape[1])


def round_tokens(values: Floats) -> Rounded:
    """Round each row to integers, with a scale for each block of tokens."""
    blocks = in_blocks(clamp(values, LARGEST), TOKEN_BLOCK)
    scales = _scales(blocks, tree_sum(np.abs(blocks)) * PER_ABSOLUTE_SUM)
    return Rounded(np.rint(blocks * inverse(scales)[..., None]), scales, values.shape[1])


def _scales(blocks: Floats, by_norm: Floats) -> Floats:
    by_largest = np.abs(blocks).max(-1) * PER_LARGEST
    scales: Floats = np.maximum(np.maximum(by_norm, by_largest), SMALLEST_SCALE)
    return scales


def dot(left: Rounded, right: Rounded, start: Floats | None = None) -> Floats:
    """Compute `start + left @ right.T`, adding one block of features after another."""
    shape = len(left.scales), len(right.scales)
    result = np.zeros(shape, np.float32) if start is None else start.copy()
    for block in range(left.scales.shape[1]):
        sums = left.integers[:, block] @ right.integers[:, block].T
        result += sums * left.scales[:, block, None] * right.scales[:, block]
    return result


def weighted_sum(weights: Floats, values: Rounded) -> Floats:
    """Compute `weights @ values`, where `values` has a row for each token.

    Each token's scale is moved into its weight, so the integers of `values` serve as they are.
    """
    tokens, blocks = values.scales.shape
    result = np.zeros((len(weights), blocks, FEATURE_BLOCK), np.float32)
    for block in range(blocks):
        rounded = round_tokens(weights * values.scales[:, block])
        for number, first in enumerate(range(0, tokens, TOKEN_BLOCK)):
            integers = values.integers[first : first + TOKEN_BLOCK, block]
            sums = rounded.integers[:, number, : len(integers)] @ integers
            result[:, block] += sums * rounded.scales[:, number, None]
    return result.reshape(len(weights), -1)[:, : values.width]


def log(values: NDArray[np.float64]) -> NDArray[np.float64]:
    """Compute the natural logarithm of positive numbers, in float64."""
    mantissa, exponent = np.frexp(values)
    ratio = (mantissa - 1) / (mantissa + 1)
    series = np.zeros_like(ratio)
    for order in range(31, 0, -2):
        series = series * (ratio * ratio) + 1 / order
    result: NDArray[np.float64] = 2 * ratio * series + exponent * 0.6931471805599453
    return result
