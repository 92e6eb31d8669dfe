"""The kernels of cross-entropy. Only the short sum over a token's blocks runs in order."""

import triton
import triton.language as tl

from node.worker.compute.exact.cuda.arithmetic import (
    FEATURE_BLOCK,
    SUM_BLOCK,
    exp,
    inverse,
    tree_sum,
)
from node.worker.compute.exact.cuda.launch import kernel
from node.worker.compute.exact.cuda.tiles import (
    ALIGNMENT,
    TOKEN_TILE,
    load_tile,
    load_vector,
    round_up,
    span,
    store_rounded,
    token_tile,
)


@triton.jit
def _exps(logits, largest, tokens, count, columns, width):
    tile = load_tile(logits, tokens, count, columns, width)
    exps = exp(tile - load_vector(largest, tokens, count)[:, None])
    return tl.where((columns < width)[None, :], exps, 0.0)


@kernel
def sum_exp_blocks(logits, largest, block_sums, count: int, width: int):
    """Sum e^(logit - largest) over each block, into blocks × tokens."""
    tokens, block = token_tile(tl.cdiv(width, SUM_BLOCK))
    columns = block * SUM_BLOCK + tl.arange(0, SUM_BLOCK)
    sums = tree_sum(_exps(logits, largest, tokens, count, columns, width))
    tl.store(block_sums + block.to(tl.int64) * count + tokens, sums, tokens < count)


@kernel
def loss_terms(
    logits, largest, block_sums, targets, exp_sums, target_logits, count: int, width: int
):
    tokens = span(tl.program_id(0), TOKEN_TILE)
    inside = tokens < count
    sums = tl.zeros((TOKEN_TILE,), tl.float32)
    block_sums += tokens
    # Unrolled, so that many loads are under way while the additions wait for each other.
    for _ in tl.range(tl.cdiv(width, SUM_BLOCK), loop_unroll_factor=16):
        sums += tl.load(block_sums, inside, 0.0)
        block_sums += count
    tl.store(exp_sums + tokens, sums, inside)
    places = tokens * round_up(width, ALIGNMENT) + tl.load(targets + tokens, inside, 0)
    at_target = tl.load(logits + places, inside, 0.0)
    tl.store(target_logits + tokens, at_target - load_vector(largest, tokens, count), inside)


@kernel
def logit_gradients(
    logits, largest, exp_sums, targets, feature_scales, integers, scales, count: int, width: int
):
    blocks = tl.cdiv(width, FEATURE_BLOCK)
    tokens, block = token_tile(blocks)
    columns = block * FEATURE_BLOCK + tl.arange(0, FEATURE_BLOCK)
    per_sum = inverse(tl.load(exp_sums + tokens, tokens < count, 1.0))
    tile = _exps(logits, largest, tokens, count, columns, width) * per_sum[:, None]
    target = tl.load(targets + tokens, tokens < count, 0)
    tile = tl.where(columns[None, :] == target[:, None], tile - 1, tile)
    tile *= load_vector(feature_scales, columns, width)[None, :]
    store_rounded(integers, scales, tile, tokens, count, block, blocks, width)
