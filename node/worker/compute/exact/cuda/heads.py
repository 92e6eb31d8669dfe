"""The kernels that normalise, rotate and round attention heads, and their backward pass.

A rounded head is one block, padded with zeros to `size` features.
"""

import triton
import triton.language as tl

from node.worker.compute.exact.cuda.arithmetic import FEATURE_BLOCK, tree_sum
from node.worker.compute.exact.cuda.launch import kernel
from node.worker.compute.exact.cuda.tiles import (
    ALIGNMENT,
    TOKEN_TILE,
    head_places,
    load_vector,
    round_up,
    store_rounded,
    token_tile,
)
from node.worker.compute.exact.cuda.tokenwise import inverse_rms


@triton.jit
def _half(width):
    return round_up(width // 2, ALIGNMENT // 2)


@triton.jit
def _partners(within, width):
    """Give each feature the one that it rotates with. Padding stays padding."""
    half = _half(width)
    return within + tl.where(within < half, half, tl.where(within < 2 * half, -half, 0))


@triton.jit
def _load_head(values, tokens, count, head, heads, width, within):
    places, inside = head_places(tokens, count, head, heads, width, within)
    return tl.load(values + places, inside, 0.0)


@triton.jit
def _angles(cos, sin, positions, tokens, count, within, width):
    """Load the factors of each feature and of its partner."""
    half = _half(width)
    position = tl.load(positions + tokens, tokens < count, 0).to(tl.int64)
    places = position[:, None] * half + (within - tl.where(within < half, 0, half))[None, :]
    inside = (within < 2 * half)[None, :]
    sines = tl.load(sin + places, inside, 0.0)
    return tl.load(cos + places, inside, 0.0), tl.where((within < half)[None, :], -sines, sines)


@kernel
def round_heads(
    values,
    integers,
    scales,
    positions,
    rotates: int,
    cos,
    sin,
    weight,
    normalises: int,
    scale: float,
    per_feature: float,
    epsilon: float,
    count: int,
    heads: int,
    width: int,
    size: tl.constexpr,
):
    tokens, head = token_tile(heads)
    within = tl.arange(0, size)
    tile = _load_head(values, tokens, count, head, heads, width, within)
    if rotates:
        partners = _partners(within, width)
        others = _load_head(values, tokens, count, head, heads, width, partners)
        if normalises:
            # A head is at most two blocks of a sum, so their total is one more level of the tree.
            factor = inverse_rms(tree_sum(tile * tile), per_feature, epsilon)
            tile = tile * factor * load_vector(weight, within, width)[None, :]
            others = others * factor * load_vector(weight, partners, width)[None, :]
        cosines, sines = _angles(cos, sin, positions, tokens, count, within, width)
        tile = (tile * cosines + others * sines) * scale
    store_rounded(integers, scales, tile, tokens, count, head, heads, head * size + width)


@kernel
def heads_backward(
    gradient,
    inputs,
    results,
    positions,
    cos,
    sin,
    weight,
    normalises: int,
    scale: float,
    per_feature: float,
    epsilon: float,
    count: int,
    heads: int,
    width: int,
    size: tl.constexpr,
):
    tokens, head = token_tile(heads)
    within = tl.arange(0, size)
    places, inside = head_places(tokens, count, head, heads, width, within)
    others = _load_head(gradient, tokens, count, head, heads, width, _partners(within, width))
    cosines, sines = _angles(cos, sin, positions, tokens, count, within, width)
    tile = tl.load(gradient + places, inside, 0.0) * scale * cosines - others * scale * sines
    if normalises:
        unit = tl.load(inputs + places, inside, 0.0)
        factor = inverse_rms(tree_sum(unit * unit), per_feature, epsilon)
        unit *= factor
        tile *= load_vector(weight, within, width)[None, :]
        along = tree_sum(tile * unit) * per_feature
        tile = (tile - unit * along[:, None]) * factor
    tl.store(results + places, tile, inside)


@kernel
def add_sharing_heads(gradients, results, count: int, key_heads: int, sharing: int, width: int):
    """Add, in order, the gradients that the heads which share a key head found for it."""
    tokens, key_head = token_tile(key_heads)
    within = tl.arange(0, FEATURE_BLOCK)
    total = tl.zeros((TOKEN_TILE, FEATURE_BLOCK), tl.float32)
    for head in range(key_head * sharing, (key_head + 1) * sharing):
        total += _load_head(gradients, tokens, count, head, key_heads * sharing, width, within)
    places, inside = head_places(tokens, count, key_head, key_heads, width, within)
    tl.store(results + places, total, inside)
