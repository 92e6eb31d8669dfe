"""The 16-bit multiply-add of each instruction set, and Winograd's way to halve its use.

Winograd's identity is ac + bd = (a + d)(b + c) - ab - cd. The last two terms each belong to one
side of a matrix product, so they are summed once for a whole row or column. It trades a
multiplication for an addition, which pays where a core has several adders and one multiplier.
"""

from collections.abc import Sequence
from functools import reduce
from operator import add

from node.worker.compute.exact.cpu.language import (
    INT16,
    INT32,
    LANES,
    Int32Pointer,
    PairVectors,
    Routine,
    Value,
    Variable,
    constant,
    intrinsic,
    loop,
    shuffle,
    target,
    vector_of,
)

PAIRS_IN_TILE = LANES // 2


def multiply_add(sums: Value, left: Value, right: Value) -> Value:
    """Add, to each 32-bit lane, the two products of the pairs in that lane."""
    name, kind = target().multiply, sums.raw.type
    if "smull" in name:
        for shift in (0, 16):
            halves = ((each >> shift).cast("trunc", INT16) for each in (left, right))
            sums += intrinsic(name, kind, *halves)
        return sums
    pairs = [_numbers(each) for each in (left, right)]
    if "vpdpwssd" in name:
        return intrinsic(name, kind, sums, *pairs)
    return sums + intrinsic(name, kind, *pairs)


def winograd_factors(left: Sequence[Value], right: Sequence[Value]) -> list[Value]:
    """From two neighbouring pairs of each side, give a + d and b + c. Neither can overflow."""
    crossed = zip(left, reversed(right), strict=True)
    return [(_numbers(x) + _numbers(y)).view(INT32, x.lanes) for x, y in crossed]


@Routine
def tile_corrections(tile: PairVectors, pairs: Value, result: PairVectors) -> None:
    """Write, for each token of a tile, its own side's sum of -ab."""
    lanes = target().lanes
    for lane in range(0, LANES, lanes):
        total = Variable(constant(0, INT32, lanes))
        for pair in loop(pairs, step=2):
            places = ((tile + pair + step).cast(Int32Pointer) + lane for step in range(2))
            both = (place.load(vector_of(INT32, lanes)) for place in places)
            total.value = multiply_add(total.value, *both)
        (result.cast(Int32Pointer) + lane).store(0 - total.value)


@Routine
def column_corrections(
    columns: PairVectors, stride: Value, outputs: Value, pairs: Value, result: Int32Pointer
) -> None:
    """Write the same for each output of what `to_columns` made."""
    lanes = target().lanes
    for output in loop(outputs):
        total = Variable(constant(0, INT32, lanes))
        for tile in loop(pairs // PAIRS_IN_TILE):
            place = (columns + tile * stride).cast(Int32Pointer) + output * PAIRS_IN_TILE
            found = place.load(vector_of(INT32, PAIRS_IN_TILE))
            neighbours = shuffle(found, found, [at ^ 1 for at in range(PAIRS_IN_TILE)])
            total.value = multiply_add(total.value, found, neighbours)
        result[output] = 0 - reduce(add, (total.value.lane(at) for at in range(0, lanes, 2)))


def _numbers(pairs: Value) -> Value:
    return pairs.view(INT16, 2 * pairs.lanes)
