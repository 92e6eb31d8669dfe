"""The definition's sums, exponential and roundings, on a vector of tokens."""

from collections.abc import Callable, Iterator, Sequence

import numpy as np

from node.worker.compute.exact.cpu.language import (
    FLOAT,
    INT32,
    LANES,
    FloatPointer,
    FloatVectors,
    PairVectors,
    Routine,
    Value,
    Variable,
    constant,
    float_function,
    loop,
    maximum,
    minimum,
    shuffle,
)
from protocol.exact import arithmetic
from protocol.exact.arithmetic import FEATURE_BLOCK, SUM_BLOCK, TOKEN_BLOCK

GROUP = 8  # Every width is a multiple of this, so loops take so many features at a time.
# Adding this rounds a small float to a whole number, and leaves that number in its lowest bits.
_ROUNDER = 1.5 * 2**23


def blocks_of(count: Value, size: int) -> Iterator[tuple[Value, Value]]:
    """Loop over blocks, with each one's first index and its size."""
    for first in loop(count, step=size):
        yield first, minimum(count - first, size)


def count_blocks(count: Value, size: int) -> Value:
    return (count + (size - 1)) // size


def clamp(values: Value, limit: np.float32) -> Value:
    return minimum(maximum(values, -limit), limit)


def exp(values: Value) -> Value:
    exponent = clamp(values * arithmetic.LOG2_E, arithmetic.MAX_EXPONENT)
    shifted = exponent + _ROUNDER
    fraction = exponent - (shifted - _ROUNDER)
    power = constant(float(arithmetic.EXP2_COEFFICIENTS[0]))
    for coefficient in arithmetic.EXP2_COEFFICIENTS[1:]:
        power = power * fraction + coefficient
    # The power is near one, so adding to its exponent's bits is the exact product.
    bits = power.cast("bitcast", INT32) + (shifted.cast("bitcast", INT32) << 23)
    return bits.cast("bitcast", FLOAT)


def _tree(terms: Sequence[Value], join: Callable[[Value, Value], Value] = Value.__add__) -> Value:
    while len(terms) > 1:
        terms = [join(*pair) for pair in zip(terms[0::2], terms[1::2], strict=True)]
    return terms[0]


def _tree_sum(count: Value, most: int, terms: Callable[[Value], Sequence[Value]]) -> Value:
    """Sum up to `most` terms as a tree. `terms` gives the group that starts at an index."""
    subtrees = FloatVectors.on_stack(most // GROUP)
    for group in loop(most // GROUP, start=count // GROUP):
        subtrees[group] = constant(0)
    for group in loop(count // GROUP):
        subtrees[group] = _tree(terms(group * GROUP))
    return _tree([subtrees[group] for group in range(most // GROUP)])


def total(count: Value, term: Callable[[Value], Value]) -> Value:
    """Sum `term` at each index below `count`, in the definition's order."""
    result = Variable(constant(0))
    for first, size in blocks_of(count, SUM_BLOCK):

        def group(at: Value, first: Value = first) -> list[Value]:
            return [term(first + at + each) for each in range(GROUP)]

        result.value += _tree_sum(size, SUM_BLOCK, group)
    return result.value


def largest(count: Value, term: Callable[[Value], Value]) -> Value:
    result = Variable(constant(-np.inf))
    for first in loop(count, step=GROUP):
        group = _tree([term(first + each) for each in range(GROUP)], maximum)
        result.value = maximum(group, result.value)
    return result.value


def _round(
    count: Value,
    group_at: Callable[[Value], Sequence[Value]],
    integers: PairVectors,
    *,
    over_tokens: bool,
) -> Value:
    """Round one block into `integers`, and give its scale."""
    size = TOKEN_BLOCK if over_tokens else FEATURE_BLOCK
    clamped, top = FloatVectors.on_stack(size), Variable(constant(0))

    def norm_terms(first: Value) -> list[Value]:
        group = [clamp(each, arithmetic.LARGEST) for each in group_at(first)]
        for at, each in enumerate(group):
            clamped[first + at] = each
        sizes = [float_function("fabs", each) for each in group]
        top.value = maximum(_tree(sizes, maximum), top.value)
        return sizes if over_tokens else [each * each for each in group]

    norm = _tree_sum(count, size, norm_terms)
    if over_tokens:
        by_norm = norm * arithmetic.PER_ABSOLUTE_SUM
    else:
        by_norm = float_function("sqrt", norm) * arithmetic.PER_NORM
    by_largest = maximum(top.value * arithmetic.PER_LARGEST, arithmetic.SMALLEST_SCALE)
    scale = maximum(by_norm, by_largest)
    inverse = 1 / scale
    for first in loop(count, step=GROUP):
        bits = [(clamped[first + at] * inverse + _ROUNDER) for at in range(GROUP)]
        for pair in range(GROUP // 2):
            low, high = (each.cast("bitcast", INT32) for each in bits[2 * pair : 2 * pair + 2])
            integers[first // 2 + pair] = (low & 0xFFFF) | (high << 16)
    return scale


@Routine
def round_block(
    values: FloatVectors, count: Value, integers: PairVectors, scale: FloatVectors
) -> None:
    """Round one block of features."""

    def group_at(first: Value) -> list[Value]:
        return [values[first + at] for at in range(GROUP)]

    scale[0] = _round(count, group_at, integers, over_tokens=False)


@Routine
def round_weights(
    weights: FloatVectors,
    count: Value,
    token_scales: FloatVectors,
    scales_stride: Value,
    integers: PairVectors,
    scale: FloatVectors,
) -> None:
    """Round the weights of one block of tokens, after moving the tokens' own scales into them."""

    def group_at(first: Value) -> list[Value]:
        moved = (token_scales + first // LANES * scales_stride).cast(FloatPointer) + first % LANES
        return [weights[first + at] * moved[at] for at in range(GROUP)]

    scale[0] = _round(count, group_at, integers, over_tokens=True)


@Routine
def transpose(source: FloatVectors, destination: FloatVectors) -> None:
    """Transpose 16 vectors."""
    rows, half = [source[at] for at in range(LANES)], LANES // 2
    # Four perfect shuffles of rows and lanes make a transposition.
    orders = [[at // 2 + at % 2 * LANES + first for at in range(LANES)] for first in (0, half)]
    for _ in range(4):
        rows = [shuffle(rows[at], rows[at + half], order) for at in range(half) for order in orders]
    for at, row in enumerate(rows):
        destination[at] = row
