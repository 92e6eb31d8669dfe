"""Kernels for linear layers: frozen weights, an adapter's two factors, and their gradients.

A kernel's first two parameters say which of how many threads runs it.
"""

from node.worker.compute.exact.cpu import amx
from node.worker.compute.exact.cpu.arithmetic import (
    GROUP,
    blocks_of,
    clamp,
    count_blocks,
    round_block,
    transpose,
)
from node.worker.compute.exact.cpu.language import (
    INT64,
    LANES,
    Float,
    FloatPointer,
    FloatVectors,
    Int64Pointer,
    PairVectors,
    Routine,
    Value,
    constant,
    float_function,
    loop,
    minimum,
    select,
    target,
    vector_of,
    when,
)
from node.worker.compute.exact.cpu.products import (
    BLOCK_TILES,
    PANEL,
    add_weighted_sum,
    multiply_block,
    to_columns,
)
from protocol.exact.arithmetic import FEATURE_BLOCK, TOKEN_BLOCK
from protocol.exact.step import MAX_GRADIENT_UNITS

MAX_TILES = 24  # For which a panel's sums stay in the L2 cache.
LOW_RANK_TILES = 6


def _is_zero(index: Value) -> Value:
    return index.equals(0).cast("zext", INT64)


@Routine
def _add_dot(
    result: FloatVectors,
    result_stride: Value,
    is_first: Value,
    tiles: Value,
    outputs: Value,
    width: Value,
    left: PairVectors,
    left_scales: FloatVectors,
    right: PairVectors,
    right_scales: FloatVectors,
) -> None:
    """Add the definition's `dot` of two rounded matrices to `result`."""
    stride, blocks = width // 2, count_blocks(width, FEATURE_BLOCK)
    for first, size in blocks_of(width, FEATURE_BLOCK):
        block = first // FEATURE_BLOCK
        multiply_block(
            *(result, result_stride, is_first & _is_zero(first)),
            *(tiles, left + first // 2, stride, left_scales + block, blocks),
            *(outputs, size // 2, right + first // 2, stride, right_scales + block, blocks),
            by_column=False,
            scaled=True,
        )


@Routine
def project_down(
    thread: Value,
    threads: Value,
    tiles: Value,
    width: Value,
    rank: Value,
    inputs: PairVectors,
    input_scales: FloatVectors,
    factor: PairVectors,
    factor_scales: FloatVectors,
    low_rank: FloatVectors,
    rounded: PairVectors,
    rounded_scales: FloatVectors,
) -> None:
    """Multiply by an adapter's first factor, and round the result."""
    blocks, rank_blocks = (count_blocks(each, FEATURE_BLOCK) for each in (width, rank))
    for start in loop(tiles, thread * LOW_RANK_TILES, threads * LOW_RANK_TILES):
        count = minimum(tiles - start, LOW_RANK_TILES)
        left = inputs + start * (width // 2), input_scales + start * blocks
        _add_dot(low_rank + start * rank, rank, 1, count, rank, width, *left, factor, factor_scales)
        for tile in loop(start + count, start):
            for first, size in blocks_of(rank, FEATURE_BLOCK):
                at, block = tile * rank + first, tile * rank_blocks + first // FEATURE_BLOCK
                round_block(low_rank + at, size, rounded + at // 2, rounded_scales + block)


@Routine
def _multiply_frozen(
    result: FloatVectors,
    result_stride: Value,
    is_first: Value,
    tiles: Value,
    left: PairVectors,
    left_stride: Value,
    left_scales: FloatVectors,
    left_scales_stride: Value,
    outputs: Value,
    size: Value,
    block: PairVectors,
    ahead: PairVectors,
    stride: Value,
    is_backward: Value,
) -> None:
    """Add the product with one block of frozen weights, and prefetch the block at `ahead`."""
    sums = result, result_stride, is_first
    ours = *sums, tiles, left, left_stride, left_scales, left_scales_stride
    on_vectors = constant(1, INT64, 0) > 0
    if target().has_amx:
        on_vectors = (outputs < amx.OUTPUTS) | (size % amx.DEPTH > 0)
        with when(on_vectors.equals(0)):
            amx.multiply_frozen(*ours, size // amx.DEPTH, block, ahead, stride, is_backward)
    with when(on_vectors & (is_backward < 1)):
        theirs = outputs, size // 2, block, stride, ahead, stride
        multiply_block(*ours, *theirs, by_column=False, scaled=False, winograd=target().winograd)
    with when(on_vectors & (is_backward > 0)):
        # A last tile that is half full meets the matrix's rows of zeros.
        row_tiles = count_blocks(size, LANES)
        columns = PairVectors.on_stack(FEATURE_BLOCK // LANES * PANEL // 2)
        to_columns(block, stride, row_tiles, outputs // 2, columns)
        theirs = outputs, row_tiles * (LANES // 2), columns, outputs // 2, ahead, stride
        multiply_block(*ours, *theirs, by_column=True, scaled=False, winograd=target().winograd)


@Routine
def project(
    thread: Value,
    threads: Value,
    tiles: Value,
    width: Value,
    outputs: Value,
    inputs: PairVectors,
    input_scales: FloatVectors,
    matrix: PairVectors,
    is_backward: Value,
    rank: Value,
    low_rank: PairVectors,
    low_rank_scales: FloatVectors,
    factor: PairVectors,
    factor_scales: FloatVectors,
    scales: FloatPointer,
    bias: FloatPointer,
    residual: FloatVectors,
    result: FloatVectors,
) -> None:
    """Multiply by frozen weights, add the adapter's second product, and finish each output."""
    stride, panels = count_blocks(outputs, GROUP) * GROUP, count_blocks(outputs, PANEL)
    blocks, rank_blocks = (count_blocks(each, FEATURE_BLOCK) for each in (width, rank))
    sweeps = count_blocks(tiles, MAX_TILES)
    pairs = select(is_backward > 0, stride, width) // 2  # In a row of the stored matrix.

    def weights_at(feature: Value, output: Value) -> PairVectors:
        row = select(is_backward > 0, feature, output)
        return matrix + row // LANES * pairs + (feature + output - row) // 2

    if target().has_amx:
        amx.configure()
    for unit in loop(sweeps * panels, thread, threads):
        sweep, output = unit // panels, unit % panels * PANEL
        tile = sweep * tiles // sweeps
        count, panel = (sweep + 1) * tiles // sweeps - tile, minimum(stride - output, PANEL)
        sums = result + tile * stride + output
        for first, size in blocks_of(width, FEATURE_BLOCK):
            left = inputs + tile * (width // 2) + first // 2
            left_scales = input_scales + tile * blocks + first // FEATURE_BLOCK
            ours = sums, stride, _is_zero(first), count, left, width // 2, left_scales, blocks
            has_more = first + FEATURE_BLOCK < width
            next_first = select(has_more, first + FEATURE_BLOCK, 0)
            next_output = select(has_more, output, (unit + threads) % panels * PANEL)
            block, ahead = weights_at(first, output), weights_at(next_first, next_output)
            _multiply_frozen(*ours, panel, size, block, ahead, pairs, is_backward)
        _add_dot(
            *(sums, stride, 0, count, panel, rank),
            *(low_rank + tile * (rank // 2), low_rank_scales + tile * rank_blocks),
            *(
                factor + output // LANES * (rank // 2),
                factor_scales + output // LANES * rank_blocks,
            ),
        )
        for each in loop(tile + count, tile):
            for at in loop(minimum(output + PANEL, outputs), output):
                place = each * stride + at
                result[place] *= scales[at]
                with when(bias.is_given()):
                    result[place] += bias[at]
                with when(residual.is_given()):
                    result[place] += residual[place]
    if target().has_amx:
        amx.release()


@Routine
def _add_units(gradient: FloatVectors, count: Value, total: Int64Pointer) -> None:
    """Add the first `count` lanes of one vector to the integer totals."""
    units = float_function("rint", clamp(gradient[0], MAX_GRADIENT_UNITS)).cast("fptosi", INT64)
    with when(count >= LANES):
        total.store(total.load(vector_of(INT64)) + units)
    with when(count < LANES):
        lanes = Int64Pointer.on_stack(LANES)
        lanes.store(units)
        for lane in loop(count):
            total[lane] += lanes[lane]


@Routine
def add_factor_gradient(
    thread: Value,
    threads: Value,
    row_count: Value,
    rows: Int64Pointer,
    rank: Value,
    low_rank: FloatVectors,
    width: Value,
    wide: PairVectors,
    wide_scales: FloatVectors,
    scales: FloatPointer,
    units: Float,
    is_transposed: Value,
    total: Int64Pointer,
) -> None:
    """Add each row's gradient of one factor. `rows` has each one's first tile and its length."""
    blocks, rank_tiles = count_blocks(width, FEATURE_BLOCK), count_blocks(rank, LANES)
    weights, sums = FloatVectors.on_stack(TOKEN_BLOCK), FloatVectors.on_stack(FEATURE_BLOCK)
    by_rank = FloatVectors.on_stack(LANES)
    for unit in loop(blocks * rank_tiles, thread, threads):
        block, first_rank = unit // rank_tiles, unit % rank_tiles * LANES
        first, ranks = block * FEATURE_BLOCK, minimum(rank - first_rank, LANES)
        size = minimum(width - first, FEATURE_BLOCK)
        # Each line of the totals would otherwise be a wait for memory.
        by_rank_first = total + first_rank * width + first
        start = by_rank_first.unless(is_transposed > 0, total + first * rank + first_rank)
        runs, run, step = (
            select(is_transposed > 0, *pair)
            for pair in ((size, ranks), (ranks, size), (rank, width))
        )
        for each in loop(runs):
            for at in loop(run, step=8):
                (start + each * step + at).prefetch()
        for row in loop(row_count):
            for token, tokens in blocks_of(rows[2 * row + 1], TOKEN_BLOCK):
                tile, tiles = rows[2 * row] + token // LANES, count_blocks(tokens, LANES)
                for at in loop(tiles):
                    source = low_rank + (tile + at) * rank_tiles * LANES + first_rank
                    transpose(source, weights + at * LANES)
                for padding in loop(tiles * LANES, tokens):
                    weights[padding] = constant(0)
                add_weighted_sum(
                    *(sums, 0, _is_zero(token), 1, weights, BLOCK_TILES * LANES, tiles, size),
                    *(wide + tile * (width // 2) + first // 2, width // 2),
                    *(wide_scales + tile * blocks + block, blocks),
                )
            for at in loop(size):
                sums[at] = sums[at] * scales[first + at] * units
            with when(is_transposed > 0):
                for at in loop(size):
                    _add_units(sums + at, ranks, total + (first + at) * rank + first_rank)
            with when(is_transposed < 1):
                for at, count in blocks_of(size, LANES):
                    transpose(sums + at, by_rank)
                    for each in loop(ranks):
                        place = total + (first_rank + each) * width + first + at
                        _add_units(by_rank + each, count, place)
