"""Kernels that work on each token by itself, each fused with the rounding that follows it.

A kernel's first two parameters say which of how many threads runs it.
"""

from collections.abc import Callable, Sequence
from functools import partial

import numpy as np

from node.worker.compute.exact.cpu.arithmetic import (
    GROUP,
    blocks_of,
    count_blocks,
    exp,
    largest,
    round_block,
    total,
)
from node.worker.compute.exact.cpu.language import (
    FLOAT,
    INT32,
    LANES,
    Float,
    FloatPointer,
    FloatVectors,
    Int64Pointer,
    PairVectors,
    Routine,
    Value,
    Variable,
    constant,
    float_function,
    loop,
    minimum,
    select,
    when,
)
from protocol.exact.arithmetic import FEATURE_BLOCK

RoundedTiles = tuple[PairVectors, FloatVectors]


def _round_tile(
    tile: Value,
    width: Value,
    results: Sequence[RoundedTiles],
    values_at: Callable[[Value], Sequence[Value]],
) -> None:
    """Round a tile of one or more matrices. `values_at` gives each one's values at a feature."""
    buffers = [FloatVectors.on_stack(FEATURE_BLOCK) for _ in results]
    for first, size in blocks_of(width, FEATURE_BLOCK):
        for at in loop(size):
            for buffer, values in zip(buffers, values_at(first + at), strict=True):
                buffer[at] = values
        block = tile * count_blocks(width, FEATURE_BLOCK) + first // FEATURE_BLOCK
        for buffer, (integers, scales) in zip(buffers, results, strict=True):
            round_block(buffer, size, integers + (tile * width + first) // 2, scales + block)


@Routine
def to_tiles(
    tokens: Value,
    width: Value,
    source: FloatPointer,
    token_step: Value,
    feature_step: Value,
    stride: Value,
    result: FloatVectors,
) -> None:
    """Copy a matrix into tiles of `stride` features, and fill the rest with zeros."""
    for first, count in blocks_of(tokens, LANES):
        tile = result + first // LANES * stride
        for feature in loop(stride):
            tile[feature] = constant(0)
        for feature in loop(width):
            values, lanes = source + first * token_step + feature * feature_step, tile + feature
            is_whole = count.equals(LANES)
            with when(is_whole):
                for lane in range(LANES):
                    lanes.cast(FloatPointer)[lane] = values[lane * token_step]
            for lane_index in loop(select(is_whole, 0, count)):
                lanes.cast(FloatPointer)[lane_index] = values[lane_index * token_step]


@Routine
def round_tiles(
    thread: Value,
    threads: Value,
    tiles: Value,
    width: Value,
    values: FloatVectors,
    feature_scales: FloatPointer,
    integers: PairVectors,
    scales: FloatVectors,
) -> None:
    def scaled(tile: Value, at: Value) -> list[Value]:
        result = Variable(values[tile * width + at])
        with when(feature_scales.is_given()):
            result.value *= feature_scales[at]
        return [result.value]

    for tile in loop(tiles, thread, threads):
        _round_tile(tile, width, [(integers, scales)], partial(scaled, tile))


def _inverse_rms(inputs: FloatVectors, width: Value, epsilon: Float) -> Value:
    squares = total(width, lambda at: inputs[at] * inputs[at])
    return 1 / float_function("sqrt", squares * _per_feature(width) + epsilon)


def _per_feature(width: Value) -> Value:
    # The same as rounding the float64 quotient, which has over twice the digits.
    return 1 / width.cast("sitofp", FLOAT)


@Routine
def norm(
    thread: Value,
    threads: Value,
    tiles: Value,
    width: Value,
    inputs: FloatVectors,
    weight: FloatPointer,
    epsilon: Float,
    feature_scales: FloatPointer,
    integers: PairVectors,
    scales: FloatVectors,
) -> None:
    def normed(row: FloatVectors, inverse_rms: Value, at: Value) -> list[Value]:
        return [row[at] * inverse_rms * weight[at] * feature_scales[at]]

    for tile in loop(tiles, thread, threads):
        row = inputs + tile * width
        values_at = partial(normed, row, _inverse_rms(row, width, epsilon))
        _round_tile(tile, width, [(integers, scales)], values_at)


@Routine
def _norm_backward_tile(
    width: Value,
    gradient: FloatVectors,
    inputs: FloatVectors,
    weight: FloatPointer,
    epsilon: Float,
    adds: Value,
    result: FloatVectors,
) -> None:
    inverse_rms = _inverse_rms(inputs, width, epsilon)
    along = total(width, lambda at: gradient[at] * weight[at] * (inputs[at] * inverse_rms))
    along *= _per_feature(width)
    for at in loop(width):
        found = (gradient[at] * weight[at] - inputs[at] * inverse_rms * along) * inverse_rms
        result[at] = select(adds > 0, result[at] + found, found)


@Routine
def norm_backward(
    thread: Value,
    threads: Value,
    tiles: Value,
    width: Value,
    gradient: FloatVectors,
    inputs: FloatVectors,
    weight: FloatPointer,
    epsilon: Float,
    adds: Value,
    result: FloatVectors,
) -> None:
    for tile in loop(tiles, thread, threads):
        at = tile * width
        _norm_backward_tile(width, gradient + at, inputs + at, weight, epsilon, adds, result + at)


@Routine
def swiglu(
    thread: Value,
    threads: Value,
    tiles: Value,
    width: Value,
    gate: FloatVectors,
    up: FloatVectors,
    feature_scales: FloatPointer,
    integers: PairVectors,
    scales: FloatVectors,
) -> None:
    def product(tile: Value, at: Value) -> list[Value]:
        gates, ups = gate[tile * width + at], up[tile * width + at]
        return [gates * (1 / (1 + exp(-gates))) * ups * feature_scales[at]]

    for tile in loop(tiles, thread, threads):
        _round_tile(tile, width, [(integers, scales)], partial(product, tile))


@Routine
def swiglu_backward(
    thread: Value,
    threads: Value,
    tiles: Value,
    width: Value,
    gradient: FloatVectors,
    gate: FloatVectors,
    up: FloatVectors,
    gate_scales: FloatPointer,
    up_scales: FloatPointer,
    grad_gate: PairVectors,
    grad_gate_scales: FloatVectors,
    grad_up: PairVectors,
    grad_up_scales: FloatVectors,
) -> None:
    def gradients(tile: Value, at: Value) -> list[Value]:
        grads, gates, ups = (each[tile * width + at] for each in (gradient, gate, up))
        sigmoid = 1 / (1 + exp(-gates))
        activated = gates * sigmoid
        slope = sigmoid + activated * (1 - sigmoid)
        return [grads * ups * slope * gate_scales[at], grads * activated * up_scales[at]]

    results = [(grad_gate, grad_gate_scales), (grad_up, grad_up_scales)]
    for tile in loop(tiles, thread, threads):
        _round_tile(tile, width, results, partial(gradients, tile))


@Routine
def round_heads(
    thread: Value,
    threads: Value,
    tiles: Value,
    heads: Value,
    width: Value,
    values: FloatVectors,
    places: Int64Pointer,
    cos: FloatVectors,
    sin: FloatVectors,
    scale: Float,
    weight: FloatPointer,
    epsilon: Float,
    integers: PairVectors,
    scales: FloatVectors,
) -> None:
    """Round heads of `width` features. `places` says which tile of its row each tile is."""
    buffer, half = FloatVectors.on_stack(FEATURE_BLOCK), width // 2
    for unit in loop(tiles * heads, thread, threads):
        head = values + unit * width
        for at in loop(width):
            buffer[at] = head[at]
        with when(weight.is_given()):
            inverse_rms = _inverse_rms(buffer, width, epsilon)
            for at in loop(width):
                buffer[at] = buffer[at] * inverse_rms * weight[at]
        with when(cos.is_given()):
            angles = places[unit // heads] * half
            for at in loop(half):
                first, second = buffer[at], buffer[at + half]
                buffer[at] = (first * cos[angles + at] - second * sin[angles + at]) * scale
                buffer[at + half] = (second * cos[angles + at] + first * sin[angles + at]) * scale
        round_block(buffer, width, integers + unit * half, scales + unit)


@Routine
def heads_backward(
    thread: Value,
    threads: Value,
    tiles: Value,
    heads: Value,
    width: Value,
    gradient: FloatVectors,
    places: Int64Pointer,
    cos: FloatVectors,
    sin: FloatVectors,
    scale: Float,
    weight: FloatPointer,
    epsilon: Float,
    inputs: FloatVectors,
    result: FloatVectors,
) -> None:
    half = width // 2
    for unit in loop(tiles * heads, thread, threads):
        head, angles = result + unit * width, places[unit // heads] * half
        for at in loop(half):
            first, second = (gradient[unit * width + at + each] * scale for each in (0, half))
            head[at] = first * cos[angles + at] + second * sin[angles + at]
            head[at + half] = second * cos[angles + at] - first * sin[angles + at]
        with when(weight.is_given()):
            _norm_backward_tile(width, head, inputs + unit * width, weight, epsilon, 0, head)


@Routine
def cross_entropy(
    thread: Value,
    threads: Value,
    tiles: Value,
    vocabulary: Value,
    logits: FloatVectors,
    targets: PairVectors,
    exp_sums: FloatVectors,
    target_logits: FloatVectors,
    feature_scales: FloatPointer,
    integers: PairVectors,
    scales: FloatVectors,
) -> None:
    """Find what the losses need and, if `feature_scales` is given, their rounded gradient."""
    width = count_blocks(vocabulary, GROUP) * GROUP

    def store_exp(row: FloatVectors, top: Value, at: Value) -> Value:
        row[at] = select(at < vocabulary, exp(row[at] - top), 0)
        return row[at]

    def gradient(row: FloatVectors, target: Value, inverse: Value, at: Value) -> list[Value]:
        chance = row[at] * inverse
        error = select(target.equals(at.cast("trunc", INT32)), chance - 1, chance)
        return [error * feature_scales[minimum(at, vocabulary - 1)]]

    for tile in loop(tiles, thread, threads):
        row, target = logits + tile * width, targets[tile]
        for padding in loop(width, vocabulary):
            row[padding] = constant(-np.inf)
        top = largest(width, row.__getitem__)
        for lane in range(LANES):
            logit = (row + target.lane(lane).cast("zext", Value.TYPE)).cast(FloatPointer)[lane]
            (target_logits + tile).cast(FloatPointer)[lane] = logit - top.lane(lane)
        exp_sums[tile] = total(width, partial(store_exp, row, top))
        with when(feature_scales.is_given()):
            values_at = partial(gradient, row, target, 1 / exp_sums[tile])
            _round_tile(tile, width, [(integers, scales)], values_at)
