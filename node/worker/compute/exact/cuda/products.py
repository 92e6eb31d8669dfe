"""The kernels of a linear layer: its product, its adapter's factors, and their gradients.

A frozen matrix is outputs × inputs, padded with zeros to whole blocks both ways. An adapter's rank
is padded to whole blocks of `rank_block`, which is less than a block of features only if one block
holds it.
"""

import triton.language as tl

from node.worker.compute.exact.cuda.arithmetic import (
    FEATURE_BLOCK,
    TOKEN_BLOCK,
    gradient_units,
    weighted_sum,
)
from node.worker.compute.exact.cuda.launch import kernel
from node.worker.compute.exact.cuda.tiles import (
    load_rounded,
    load_tile,
    load_vector,
    round_up,
    span,
    store_rounded,
    store_tile,
)

PRODUCT_TOKENS = tl.constexpr(128)
LOW_RANK_TOKENS = tl.constexpr(64)
GRADIENT_RANKS = tl.constexpr(16)
_TILES_IN_GROUP = tl.constexpr(8)


@kernel
def round_factor(
    factor,
    feature_scales,
    down_integers,
    down_scales,
    up_integers,
    up_scales,
    rank: int,
    width: int,
    rank_stride: int,
    feature_stride: int,
    rank_block: tl.constexpr,
):
    """Scale a factor's features, and round it both as rank × features and as features × rank."""
    block, blocks = tl.program_id(0), tl.num_programs(0)
    part, parts = tl.program_id(1), tl.num_programs(1)
    ranks, features = span(part, rank_block), span(block, FEATURE_BLOCK)
    places = ranks[:, None] * rank_stride + features[None, :] * feature_stride
    tile = tl.load(factor + places, (ranks < rank)[:, None] & (features < width)[None, :], 0.0)
    tile *= load_vector(feature_scales, features, width)[None, :]
    tile = tl.where((ranks < rank)[:, None], tile, 0.0)
    store_rounded(down_integers, down_scales, tile, ranks, parts * rank_block, block, blocks, width)
    padded = blocks * FEATURE_BLOCK
    store_rounded(up_integers, up_scales, tl.trans(tile), features, padded, part, parts, rank)


@kernel
def project_down(
    integers,
    scales,
    down_integers,
    down_scales,
    low_rank,
    low_integers,
    low_scales,
    count: int,
    blocks: int,
    rank: int,
    rank_block: tl.constexpr,
):
    """Multiply by an adapter's first factor. Store the low-rank values, as they are and rounded."""
    part, parts = tl.program_id(1), tl.num_programs(1)
    tokens, ranks = span(tl.program_id(0), LOW_RANK_TOKENS), span(part, rank_block)
    first, first_rank = tl.program_id(0) * LOW_RANK_TOKENS, part * rank_block
    padded = parts * rank_block
    total = tl.zeros((LOW_RANK_TOKENS, rank_block), tl.float32)
    for block in range(blocks):
        left, left_scales = load_rounded(
            integers, scales, first, count, count, block, blocks, LOW_RANK_TOKENS
        )
        right, right_scales = load_rounded(
            down_integers, down_scales, first_rank, padded, padded, block, blocks, rank_block
        )
        total += tl.dot(left, tl.trans(right)) * left_scales[:, None] * right_scales[None, :]
    store_tile(low_rank, total, tokens, count, ranks, rank)
    store_rounded(low_integers, low_scales, total, tokens, count, part, parts, rank)


@kernel
def project(
    integers,
    scales,
    matrix,
    low_integers,
    low_scales,
    up_integers,
    up_scales,
    result_scales,
    bias,
    residual,
    results,
    has_bias: int,
    has_residual: int,
    count: int,
    blocks: int,
    rank_blocks: int,
    width: int,
    is_backward: tl.constexpr,
    rank_block: tl.constexpr,
):
    """Compute a tile of `residual + ((frozen product + adapter's) × scales + bias)`."""
    # Programs that run together take a few tiles of tokens, so both sides stay in the L2 cache.
    padded = round_up(width, FEATURE_BLOCK)
    in_group = _TILES_IN_GROUP * (padded // FEATURE_BLOCK)
    first_tile, place = tl.program_id(0) // in_group * _TILES_IN_GROUP, tl.program_id(0) % in_group
    tiles = tl.minimum(tl.cdiv(count, PRODUCT_TOKENS) - first_tile, _TILES_IN_GROUP)
    first, column = (first_tile + place % tiles) * PRODUCT_TOKENS, place // tiles * FEATURE_BLOCK
    columns = span(place // tiles, FEATURE_BLOCK)

    within = tl.arange(0, FEATURE_BLOCK).to(tl.int64)
    if is_backward:
        matrix += within[:, None] * padded + columns[None, :]
        step = padded.to(tl.int64) * FEATURE_BLOCK
    else:
        matrix += within[:, None] + columns[None, :] * (blocks * FEATURE_BLOCK)
        step = FEATURE_BLOCK
    total = tl.zeros((PRODUCT_TOKENS, FEATURE_BLOCK), tl.float32)
    for block in range(blocks):
        left, left_scales = load_rounded(
            integers, scales, first, count, count, block, blocks, PRODUCT_TOKENS
        )
        total += tl.dot(left, tl.load(matrix + block * step)) * left_scales[:, None]
    for part in tl.range(rank_blocks, num_stages=1):
        low, token_scales = load_rounded(
            low_integers,
            low_scales,
            first,
            count,
            count,
            part,
            rank_blocks,
            PRODUCT_TOKENS,
            rank_block,
        )
        up, column_scales = load_rounded(
            up_integers,
            up_scales,
            column,
            padded,
            padded,
            part,
            rank_blocks,
            FEATURE_BLOCK,
            rank_block,
        )
        total += tl.dot(low, tl.trans(up)) * token_scales[:, None] * column_scales[None, :]

    tokens = span(first // PRODUCT_TOKENS, PRODUCT_TOKENS)
    total *= load_vector(result_scales, columns, width)[None, :]
    if has_bias:
        total += load_vector(bias, columns, width)[None, :]
    if has_residual:
        total += load_tile(residual, tokens, count, columns, width)
    store_tile(results, total, tokens, count, columns, width)


@kernel
def add_factor_gradient(
    totals,
    low_rank,
    integers,
    scales,
    feature_scales,
    row_spans,
    units: float,
    count: int,
    rank: int,
    width: int,
    rank_stride: int,
    feature_stride: int,
):
    """Add a tile of one row's gradient to `totals`. They are integers, so any order will do."""
    start = tl.load(row_spans + 2 * tl.program_id(0))
    end = tl.load(row_spans + 2 * tl.program_id(0) + 1)
    block, blocks = tl.program_id(1), tl.num_programs(1)
    ranks, features = span(tl.program_id(2), GRADIENT_RANKS), span(block, FEATURE_BLOCK)
    total = tl.zeros((GRADIENT_RANKS, FEATURE_BLOCK), tl.float32)
    for first in range(start, end, TOKEN_BLOCK):
        tokens = (first + tl.arange(0, TOKEN_BLOCK)).to(tl.int64)
        wide, token_scales = load_rounded(
            integers, scales, first, end, count, block, blocks, TOKEN_BLOCK
        )
        weights = tl.trans(load_tile(low_rank, tokens, end, ranks, rank))
        total += weighted_sum(weights, wide, token_scales)
    total *= load_vector(feature_scales, features, width)[None, :]
    places = ranks[:, None] * rank_stride + features[None, :] * feature_stride
    inside = (ranks < rank)[:, None] & (features < width)[None, :]
    tl.atomic_add(totals + places, gradient_units(total, units), inside, sem="relaxed")
