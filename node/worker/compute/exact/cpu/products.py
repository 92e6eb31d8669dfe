"""Products of one block of 16-bit integers: the inner loops that nearly all the time goes to.

The left side's tokens are in the lanes. The right side is broadcast, a pair of numbers at a time.
A *stride* is the distance from one tile to the next, in vectors.
"""

from collections.abc import Callable

from node.worker.compute.exact.cpu.arithmetic import round_weights
from node.worker.compute.exact.cpu.language import (
    FLOAT,
    INT16,
    INT32,
    INT64,
    LANES,
    FloatPointer,
    FloatVectors,
    Int32Pointer,
    PairVectors,
    Routine,
    Value,
    Variable,
    constant,
    loop,
    minimum,
    select,
    shuffle,
    target,
    vector_of,
    when,
    while_,
)
from node.worker.compute.exact.cpu.multiply_add import (
    PAIRS_IN_TILE,
    column_corrections,
    multiply_add,
    tile_corrections,
    winograd_factors,
)
from protocol.exact.arithmetic import FEATURE_BLOCK, TOKEN_BLOCK

BLOCK_TILES = TOKEN_BLOCK // LANES
PANEL = 64  # Outputs that are finished together. One block of their weights stays in the L1 cache.
# A block of frozen weights is 16 KB. Each of 16 inner loops prefetches 16 lines of the next one.
_PREFETCHES = 16


@Routine
def multiply_block(
    result: FloatVectors,
    result_stride: Value,
    is_first: Value,
    tiles: Value,
    left: PairVectors,
    left_stride: Value,
    left_scales: FloatVectors,
    left_scales_stride: Value,
    outputs: Value,
    pairs: Value,
    right: PairVectors,
    right_stride: Value,
    extra: FloatVectors,
    extra_stride: Value,
    *,
    by_column: bool,
    scaled: bool,
    winograd: bool = False,
) -> None:
    """Add a block's product to `result`, or write it there if `is_first`.

    The right side is rounded tiles whose "tokens" are the outputs or, if `by_column`, what
    `to_columns` made. If it is `scaled`, `extra` is its scales. If not, that is memory to prefetch.
    `winograd` takes at most a `PANEL` of outputs.
    """
    lanes, width = target().lanes, target().outputs
    pairs_a_turn = PAIRS_IN_TILE if by_column else PAIRS_IN_TILE // 2
    calls = Variable(constant(0, INT64, 0))
    of_tokens, of_outputs = PairVectors.on_stack(target().tiles), Int32Pointer.on_stack(PANEL)

    def part_of(vector: PairVectors, lane: int) -> Value:
        return (vector.cast(Int32Pointer) + lane).load(vector_of(INT32, lanes))

    def first_sum(tile: int, lane: int, output: Value) -> Value:
        if winograd:
            return part_of(of_tokens + tile, lane) + of_outputs[output]
        return constant(0, INT32, lanes)

    def in_tile(start: PairVectors | FloatVectors, stride: Value, output: Value) -> Int32Pointer:
        return (start + output // LANES * stride).cast(Int32Pointer) + output % LANES

    def right_pair(output: Value, pair: Value) -> Callable[[int, int], Value]:
        if by_column:
            tile = (right + pair // PAIRS_IN_TILE * right_stride).cast(Int32Pointer)
            first = tile + output * PAIRS_IN_TILE
            return lambda column, step: first[column * PAIRS_IN_TILE + step]
        first = in_tile(right, right_stride, output) + pair * LANES
        return lambda column, step: first[step * LANES + column]

    def to_prefetch() -> FloatVectors:
        call, in_run = minimum(calls.value, _PREFETCHES - 1), 2 if by_column else 4
        calls.value += 1
        return extra + call // in_run * extra_stride + call % in_run * _PREFETCHES

    def inner_loop(first_tile: Value, count: int, output: Value) -> None:
        parts = [(tile, lane) for tile in range(count) for lane in range(0, LANES, lanes)]
        sums = [[Variable(first_sum(*part, output + at)) for part in parts] for at in range(width)]
        ahead = None if scaled else to_prefetch()
        for pair in loop(pairs, step=pairs_a_turn):
            for line in range(pairs_a_turn // 4) if ahead else ():
                assert ahead
                (ahead + pair // 4 + line).prefetch()
            starts = [left + (first_tile + tile) * left_stride + pair for tile in range(count)]
            theirs = right_pair(output, pair)
            for step in range(0, pairs_a_turn, 1 + winograd):
                steps = range(step, step + 1 + winograd)
                ours = [[part_of(starts[tile] + at, lane) for at in steps] for tile, lane in parts]
                for column, row in enumerate(sums):
                    repeated = [theirs(column, at).broadcast(lanes) for at in steps]
                    for each, vectors in zip(row, ours, strict=True):
                        factors = (
                            winograd_factors(vectors, repeated) if winograd else vectors + repeated
                        )
                        each.value = multiply_add(each.value, *factors)

        def store(*, adds: bool) -> None:
            floats = vector_of(FLOAT, lanes)
            right_scales = in_tile(extra, extra_stride, output).cast(FloatPointer)
            for part, (tile, lane) in enumerate(parts):
                scales = left_scales + (first_tile + tile) * left_scales_stride
                scale = (scales.cast(FloatPointer) + lane).load(floats)
                first = result + (first_tile + tile) * result_stride + output
                for column, row in enumerate(sums):
                    term = row[part].value.cast("sitofp", FLOAT) * scale
                    term = term * right_scales[column] if scaled else term
                    place = (first + column).cast(FloatPointer) + lane
                    place.store(place.load(floats) + term if adds else term)

        with when(is_first > 0):
            store(adds=False)
        with when(is_first < 1):
            store(adds=True)

    if winograd and by_column:
        column_corrections(right, right_stride, outputs, pairs, of_outputs)
    elif winograd:
        for output in loop(outputs, step=LANES):
            tile_corrections(right + output // LANES * right_stride, pairs, of_outputs + output)

    done, most = Variable(constant(0, INT64, 0)), target().tiles
    for _ in while_(lambda: done.value < tiles):
        # A lone tile has too few sums to hide the instruction's latency, so 4 is not 3 and 1.
        remaining = tiles - done.value
        taken = select(remaining.equals(most + 1), (most + 1) // 2, minimum(remaining, most))
        for count in range(1, most + 1):
            with when(taken.equals(count)):
                for tile in range(count if winograd else 0):
                    tile_corrections(
                        left + (done.value + tile) * left_stride, pairs, of_tokens + tile
                    )
                for output in loop(outputs, step=width):
                    inner_loop(done.value, count, output)
        done.value += taken


@Routine
def to_columns(
    rounded: PairVectors, stride: Value, tiles: Value, pairs: Value, columns: PairVectors
) -> None:
    """Pair neighbouring tokens in place of neighbouring features, for a sum over tokens."""
    order = [*range(0, 2 * LANES, 2), *range(1, 2 * LANES, 2)]
    for tile in loop(tiles):
        for first in loop(pairs, step=4):
            for pair in range(4):
                numbers = rounded[tile * stride + first + pair].view(INT16, 2 * LANES)
                columns[tile * pairs + first + pair] = shuffle(numbers, numbers, order)


@Routine
def add_weighted_sum(
    result: FloatVectors,
    result_stride: Value,
    is_first: Value,
    weight_tiles: Value,
    weights: FloatVectors,
    weights_stride: Value,
    token_tiles: Value,
    width: Value,
    values: PairVectors,
    values_stride: Value,
    scales: FloatVectors,
    scales_stride: Value,
) -> None:
    """Add one block of tokens to a weighted sum of one block of features.

    Each side has at most `BLOCK_TILES` tiles. The weights have a vector for each token.
    """
    pairs = TOKEN_BLOCK // 2
    integers = PairVectors.on_stack(BLOCK_TILES * pairs)
    weight_scales = FloatVectors.on_stack(BLOCK_TILES)
    columns = PairVectors.on_stack(BLOCK_TILES * FEATURE_BLOCK // 2)
    for tile in loop(weight_tiles):
        rounded = integers + tile * pairs, weight_scales + tile
        tokens = token_tiles * LANES
        round_weights(weights + tile * weights_stride, tokens, scales, scales_stride, *rounded)
    to_columns(values, values_stride, token_tiles, width // 2, columns)
    multiply_block(
        *(result, result_stride, is_first),
        *(weight_tiles, integers, pairs, weight_scales, 1),
        *(width, token_tiles * PAIRS_IN_TILE, columns, width // 2, columns, 0),
        by_column=True,
        scaled=False,
    )
