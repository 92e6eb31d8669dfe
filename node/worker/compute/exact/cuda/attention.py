"""Causal attention and its backward pass, a block of queries by a block of keys at a time.

A program takes one head and one block of a row. The usual running maximum would rescale sums and
change their bits, so scores are computed once more instead. Only three numbers are kept for each
query: its largest score, the inverse of its sum of exponentials, and the mean of the gradients at
its weights. Each is heads × tokens.

Rounded values are clamped, so no score or gradient here is infinite or NaN.
"""

import triton
import triton.language as tl

from node.worker.compute.exact.cuda.arithmetic import (
    TOKEN_BLOCK,
    exp,
    inverse,
    tree_sum,
    weighted_sum,
)
from node.worker.compute.exact.cuda.launch import kernel
from node.worker.compute.exact.cuda.tiles import head_places, load_rounded, load_vector

_MINUS_INFINITY = tl.constexpr(float("-inf"))


@triton.jit
def _read_block(token_blocks, number):
    """Give the first token of a block, and the start and the end of its row."""
    entry = token_blocks + 3 * number
    return tl.load(entry), tl.load(entry + 1), tl.load(entry + 2)


@triton.jit
def _first_key(first, start, window):
    """Find where the first block begins that a block of queries sees."""
    return start + tl.maximum(first - start - window + 1, 0) // TOKEN_BLOCK * TOKEN_BLOCK


@triton.jit
def _tokens(first):
    return (first + tl.arange(0, TOKEN_BLOCK)).to(tl.int64)


@triton.jit
def _load(integers, scales, first, count, end, head, heads, size: tl.constexpr):
    return load_rounded(integers, scales, first, end, count, head, heads, TOKEN_BLOCK, size)


@triton.jit
def _is_seen(behind, window):
    return (behind >= 0) & (behind < window)


@triton.jit
def _scores(q, q_scale, k, k_scale, distance, window):
    """Compute queries × keys, and which keys are seen. The keys begin `distance` tokens earlier."""
    within = tl.arange(0, TOKEN_BLOCK)
    is_seen = _is_seen(distance + within[:, None] - within[None, :], window)
    return tl.dot(q, tl.trans(k)) * q_scale[:, None] * k_scale[None, :], is_seen


@triton.jit
def _exps(q, q_scale, k, k_scale, distance, window, largest):
    scores, is_seen = _scores(q, q_scale, k, k_scale, distance, window)
    return tl.where(is_seen, exp(scores - largest[:, None]), 0.0)


@kernel
def attend(
    queries,
    query_scales,
    keys,
    key_scales,
    values,
    value_scales,
    largest_scores,
    inverse_sums,
    results,
    token_blocks,
    count: int,
    heads: int,
    key_heads: int,
    width: int,
    window: int,
    size: tl.constexpr,
):
    first, start, end = _read_block(token_blocks, tl.program_id(0) // heads)
    head = tl.program_id(0) % heads
    key_head = head // (heads // key_heads)
    first_key = _first_key(first, start, window)
    q, q_scale = _load(queries, query_scales, first, count, end, head, heads, size)

    largest = tl.full((TOKEN_BLOCK,), _MINUS_INFINITY, tl.float32)
    for at in range(first_key, first + 1, TOKEN_BLOCK):
        k, k_scale = _load(keys, key_scales, at, count, end, key_head, key_heads, size)
        scores, is_seen = _scores(q, q_scale, k, k_scale, first - at, window)
        largest = tl.maximum(largest, tl.max(tl.where(is_seen, scores, _MINUS_INFINITY), 1))

    sums = tl.zeros((TOKEN_BLOCK,), tl.float32)
    total = tl.zeros((TOKEN_BLOCK, size), tl.float32)
    for at in range(first_key, first + 1, TOKEN_BLOCK):
        k, k_scale = _load(keys, key_scales, at, count, end, key_head, key_heads, size)
        v, v_scale = _load(values, value_scales, at, count, end, key_head, key_heads, size)
        exps = _exps(q, q_scale, k, k_scale, first - at, window, largest)
        sums += tree_sum(exps)
        total += weighted_sum(exps, v, v_scale)

    tokens, per_sum = _tokens(first), inverse(sums)
    kept = head.to(tl.int64) * count + tokens
    tl.store(largest_scores + kept, largest, tokens < end)
    tl.store(inverse_sums + kept, per_sum, tokens < end)
    places, inside = head_places(tokens, end, head, heads, width, tl.arange(0, size))
    tl.store(results + places, total * per_sum[:, None], inside)


@kernel
def query_gradients(
    gradients,
    gradient_scales,
    queries,
    query_scales,
    keys,
    key_scales,
    values,
    value_scales,
    largest_scores,
    inverse_sums,
    mean_gradients,
    results,
    token_blocks,
    count: int,
    heads: int,
    key_heads: int,
    width: int,
    window: int,
    size: tl.constexpr,
):
    """Compute the gradient at the queries, and `mean_gradients` for `key_gradients`."""
    first, start, end = _read_block(token_blocks, tl.program_id(0) // heads)
    head = tl.program_id(0) % heads
    key_head = head // (heads // key_heads)
    first_key = _first_key(first, start, window)
    q, q_scale = _load(queries, query_scales, first, count, end, head, heads, size)
    g, g_scale = _load(gradients, gradient_scales, first, count, end, head, heads, size)
    tokens, kept = _tokens(first), head.to(tl.int64) * count
    largest = load_vector(largest_scores + kept, tokens, end)
    per_sum = load_vector(inverse_sums + kept, tokens, end)

    mean = tl.zeros((TOKEN_BLOCK,), tl.float32)
    for at in range(first_key, first + 1, TOKEN_BLOCK):
        k, k_scale = _load(keys, key_scales, at, count, end, key_head, key_heads, size)
        v, v_scale = _load(values, value_scales, at, count, end, key_head, key_heads, size)
        weights = _exps(q, q_scale, k, k_scale, first - at, window, largest) * per_sum[:, None]
        grad_weights = tl.dot(g, tl.trans(v)) * g_scale[:, None] * v_scale[None, :]
        mean += tree_sum(weights * grad_weights)
    tl.store(mean_gradients + kept + tokens, mean, tokens < end)

    total = tl.zeros((TOKEN_BLOCK, size), tl.float32)
    for at in range(first_key, first + 1, TOKEN_BLOCK):
        k, k_scale = _load(keys, key_scales, at, count, end, key_head, key_heads, size)
        v, v_scale = _load(values, value_scales, at, count, end, key_head, key_heads, size)
        weights = _exps(q, q_scale, k, k_scale, first - at, window, largest) * per_sum[:, None]
        grad_weights = tl.dot(g, tl.trans(v)) * g_scale[:, None] * v_scale[None, :]
        total += weighted_sum(weights * (grad_weights - mean[:, None]), k, k_scale)
    places, inside = head_places(tokens, end, head, heads, width, tl.arange(0, size))
    tl.store(results + places, total, inside)


@kernel
def key_gradients(
    gradients,
    gradient_scales,
    queries,
    query_scales,
    keys,
    key_scales,
    values,
    value_scales,
    largest_scores,
    inverse_sums,
    mean_gradients,
    results,
    token_blocks,
    count: int,
    heads: int,
    key_heads: int,
    width: int,
    window: int,
    size: tl.constexpr,
    at_values: tl.constexpr,
):
    """Compute one head's gradient at a block of keys, or of values. Its tiles are keys × queries.

    Both at once would not fit in the registers.
    """
    # Backwards through the table, since a row's first keys have the most work.
    number = (tl.num_programs(0) - 1 - tl.program_id(0)) // heads
    first, _, end = _read_block(token_blocks, number)
    head = tl.program_id(0) % heads
    key_head = head // (heads // key_heads)
    k, k_scale = _load(keys, key_scales, first, count, end, key_head, key_heads, size)
    v, v_scale = _load(values, value_scales, first, count, end, key_head, key_heads, size)
    within, kept = tl.arange(0, TOKEN_BLOCK), head.to(tl.int64) * count

    total = tl.zeros((TOKEN_BLOCK, size), tl.float32)
    for at in range(first, tl.minimum(first + TOKEN_BLOCK - 1 + window, end), TOKEN_BLOCK):
        q, q_scale = _load(queries, query_scales, at, count, end, head, heads, size)
        g, g_scale = _load(gradients, gradient_scales, at, count, end, head, heads, size)
        # A query beyond the row's end gets an inverse sum of 0, and so has no weight.
        per_sum = load_vector(inverse_sums + (kept + at), within, end - at)
        largest = load_vector(largest_scores + (kept + at), within, end - at)
        scores = tl.dot(k, tl.trans(q)) * q_scale[None, :] * k_scale[:, None]
        is_seen = _is_seen(at - first + within[None, :] - within[:, None], window)
        weights = tl.where(is_seen, exp(scores - largest[None, :]), 0.0) * per_sum[None, :]
        if at_values:
            total += weighted_sum(weights, g, g_scale)
        else:
            mean = load_vector(mean_gradients + (kept + at), within, end - at)
            grad_weights = tl.dot(v, tl.trans(g)) * g_scale[None, :] * v_scale[:, None]
            total += weighted_sum(weights * (grad_weights - mean[None, :]), q, q_scale)
    places, inside = head_places(_tokens(first), end, head, heads, width, tl.arange(0, size))
    tl.store(results + places, total, inside)
