"""The kernels that treat each token alone: rounding, RMSNorm and SwiGLU."""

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
    TOKEN_TILE,
    load_tile,
    load_vector,
    span,
    store_rounded,
    store_tile,
    token_tile,
)


@kernel
def round_scaled(values, feature_scales, integers, scales, count: int, width: int):
    blocks = tl.cdiv(width, FEATURE_BLOCK)
    tokens, block = token_tile(blocks)
    columns = block * FEATURE_BLOCK + tl.arange(0, FEATURE_BLOCK)
    tile = load_tile(values, tokens, count, columns, width)
    tile *= load_vector(feature_scales, columns, width)[None, :]
    store_rounded(integers, scales, tile, tokens, count, block, blocks, width)


@triton.jit
def inverse_rms(square_sums, per_feature, epsilon):
    return inverse(tl.sqrt_rn(square_sums * per_feature + epsilon))[:, None]


@triton.jit
def _square_sums(inputs, tokens, count, width):
    sums = tl.zeros((TOKEN_TILE,), tl.float32)
    for first in tl.range(0, width, SUM_BLOCK, num_stages=3):
        tile = load_tile(inputs, tokens, count, first + tl.arange(0, SUM_BLOCK), width)
        sums += tree_sum(tile * tile)
    return sums


@kernel
def norm(
    inputs,
    weight,
    feature_scales,
    integers,
    scales,
    count: int,
    width: int,
    per_feature: float,
    epsilon: float,
):
    tokens = span(tl.program_id(0), TOKEN_TILE)
    factor = inverse_rms(_square_sums(inputs, tokens, count, width), per_feature, epsilon)
    blocks = tl.cdiv(width, FEATURE_BLOCK)
    for block in tl.range(blocks, num_stages=2):
        columns = block * FEATURE_BLOCK + tl.arange(0, FEATURE_BLOCK)
        tile = load_tile(inputs, tokens, count, columns, width) * factor
        tile *= load_vector(weight, columns, width)[None, :]
        tile *= load_vector(feature_scales, columns, width)[None, :]
        store_rounded(integers, scales, tile, tokens, count, block, blocks, width)


@kernel
def norm_backward(
    gradient,
    inputs,
    weight,
    add_to,
    results,
    adds: int,
    count: int,
    width: int,
    per_feature: float,
    epsilon: float,
):
    tokens = span(tl.program_id(0), TOKEN_TILE)
    factor = inverse_rms(_square_sums(inputs, tokens, count, width), per_feature, epsilon)
    along = tl.zeros((TOKEN_TILE,), tl.float32)
    for first in tl.range(0, width, SUM_BLOCK, num_stages=3):
        columns = first + tl.arange(0, SUM_BLOCK)
        weighted = _weighted(gradient, weight, tokens, count, columns, width)
        along += tree_sum(weighted * (load_tile(inputs, tokens, count, columns, width) * factor))
    along *= per_feature
    for first in range(0, width, FEATURE_BLOCK):
        features = first + tl.arange(0, FEATURE_BLOCK)
        unit = load_tile(inputs, tokens, count, features, width) * factor
        tile = _weighted(gradient, weight, tokens, count, features, width)
        tile = (tile - unit * along[:, None]) * factor
        if adds:
            tile += load_tile(add_to, tokens, count, features, width)
        store_tile(results, tile, tokens, count, features, width)


@triton.jit
def _weighted(gradient, weight, tokens, count, columns, width):
    tile = load_tile(gradient, tokens, count, columns, width)
    return tile * load_vector(weight, columns, width)[None, :]


@kernel
def swiglu(gates, ups, feature_scales, integers, scales, count: int, width: int):
    blocks = tl.cdiv(width, FEATURE_BLOCK)
    tokens, block = token_tile(blocks)
    columns = block * FEATURE_BLOCK + tl.arange(0, FEATURE_BLOCK)
    gate = load_tile(gates, tokens, count, columns, width)
    tile = gate * inverse(1 + exp(-gate)) * load_tile(ups, tokens, count, columns, width)
    tile *= load_vector(feature_scales, columns, width)[None, :]
    store_rounded(integers, scales, tile, tokens, count, block, blocks, width)


@kernel
def swiglu_backward(
    gradients,
    gates,
    ups,
    gate_feature_scales,
    up_feature_scales,
    gate_integers,
    gate_scales,
    up_integers,
    up_scales,
    count: int,
    width: int,
):
    blocks = tl.cdiv(width, FEATURE_BLOCK)
    tokens, block = token_tile(blocks)
    columns = block * FEATURE_BLOCK + tl.arange(0, FEATURE_BLOCK)
    gradient = load_tile(gradients, tokens, count, columns, width)
    gate = load_tile(gates, tokens, count, columns, width)
    up = load_tile(ups, tokens, count, columns, width)
    sigmoid = inverse(1 + exp(-gate))
    activated = gate * sigmoid
    grad_gate = gradient * up * (sigmoid + activated * (1 - sigmoid))
    grad_gate *= load_vector(gate_feature_scales, columns, width)[None, :]
    store_rounded(gate_integers, gate_scales, grad_gate, tokens, count, block, blocks, width)
    grad_up = gradient * activated * load_vector(up_feature_scales, columns, width)[None, :]
    store_rounded(up_integers, up_scales, grad_up, tokens, count, block, blocks, width)
