"""Kernels for attention. A thread holds the scores of one block of one head's queries at a time.

A kernel's first two parameters say which of how many threads runs it. `rows` has each row's first
tile and its length, and `scratch` has room for each thread's scores.
"""

from dataclasses import dataclass
from functools import partial

import numpy as np

from node.worker.compute.exact.cpu.arithmetic import (
    blocks_of,
    count_blocks,
    exp,
    largest,
    total,
    transpose,
)
from node.worker.compute.exact.cpu.language import (
    INT32,
    INT64,
    LANES,
    FloatVectors,
    Int64Pointer,
    PairVectors,
    Routine,
    Value,
    constant,
    loop,
    maximum,
    minimum,
    select,
)
from node.worker.compute.exact.cpu.products import BLOCK_TILES, add_weighted_sum, multiply_block
from protocol.exact.arithmetic import TOKEN_BLOCK


@dataclass(frozen=True)
class _Head:
    """One head of one row, in a rounded matrix of `heads` heads."""

    integers: PairVectors
    scales: FloatVectors
    heads: Value
    width: Value
    number: Value
    first_tile: Value

    def at(self, token: Value) -> tuple[PairVectors, Value, FloatVectors, Value]:
        """Give the integers and the scales from this token on, each with its stride."""
        unit, pairs = (self.first_tile + token // LANES) * self.heads + self.number, self.width // 2
        return self.integers + unit * pairs, self.heads * pairs, self.scales + unit, self.heads

    def within(self, values: FloatVectors, token: Value) -> tuple[FloatVectors, Value]:
        """Give the same place, and the stride, in a matrix of floats of the same shape."""
        unit = (self.first_tile + token // LANES) * self.heads + self.number
        return values + unit * self.width, self.heads * self.width


class _QueryBlock:
    """A block of queries, and the run of keys that any of them sees."""

    def __init__(self, first: Value, length: Value, window: Value) -> None:
        self.first, self.length, self.window = first, length, window
        self.tiles = count_blocks(minimum(length - first, TOKEN_BLOCK), LANES)
        self.first_key = maximum(first - window + 1, 0) // TOKEN_BLOCK * TOKEN_BLOCK
        self.keys = first + self.tiles * LANES - self.first_key

    def dot(self, left: _Head, right: _Head, result: FloatVectors) -> None:
        """Write a vector for each key, for one tile of queries after another."""
        multiply_block(
            *(result, self.keys, 1, self.tiles, *left.at(self.first)),
            *(self.keys, left.width // 2, *right.at(self.first_key)),
            by_column=False,
            scaled=True,
        )

    def exponentiate(self, scores: FloatVectors, inverses: FloatVectors) -> None:
        """Replace scores by e^(score - largest), and give the inverse of each query's sum."""
        for tile in loop(self.tiles):
            query = self.first + tile * LANES
            _exponentiate(
                *(scores + tile * self.keys, self.keys, query - self.first_key, self.window),
                *(self.length - query, inverses + tile),
            )

    def sum_over_keys(
        self, weights: FloatVectors, values: _Head, result: tuple[FloatVectors, Value]
    ) -> None:
        for key, count in blocks_of(self.keys, TOKEN_BLOCK):
            add_weighted_sum(
                *(*result, key.equals(0).cast("zext", INT64), self.tiles, weights + key, self.keys),
                *(count // LANES, values.width, *values.at(self.first_key + key)),
            )

    def sum_over_queries(self, weights: FloatVectors, values: _Head, result: FloatVectors) -> None:
        by_key = FloatVectors.on_stack(BLOCK_TILES * TOKEN_BLOCK)
        for key, count in blocks_of(self.keys, TOKEN_BLOCK):
            for tile in loop(self.tiles):
                for at in loop(count // LANES):
                    source = weights + tile * self.keys + key + at * LANES
                    transpose(source, by_key + at * TOKEN_BLOCK + tile * LANES)
            position = self.first_key + key
            # The last block of keys is that of these queries, and no earlier query saw it.
            is_first = position.equals(self.first).cast("zext", INT64)
            add_weighted_sum(
                *(*values.within(result, position), is_first, count // LANES, by_key, TOKEN_BLOCK),
                *(self.tiles, values.width, *values.at(self.first)),
            )


@Routine
def _exponentiate(
    scores: FloatVectors,
    keys: Value,
    first_query: Value,
    window: Value,
    queries: Value,
    inverse: FloatVectors,
) -> None:
    lanes = constant(list(range(LANES)), INT32)

    def hide(key: Value) -> Value:
        behind = lanes + (first_query - key).cast("trunc", INT32)
        is_seen = (behind >= 0) & (behind < window.cast("trunc", INT32))
        scores[key] = select(is_seen, scores[key], -np.inf)
        return scores[key]

    top = largest(keys, hide)

    def store_exp(key: Value) -> Value:
        scores[key] = select(scores[key] > -np.inf, exp(scores[key] - top), 0)
        return scores[key]

    # A lane past the row's end gets zero, and so adds nothing to the sums over queries.
    inverse[0] = select(lanes < queries.cast("trunc", INT32), 1 / total(keys, store_exp), 0)


@Routine
def attend(
    thread: Value,
    threads: Value,
    row_count: Value,
    rows: Int64Pointer,
    heads: Value,
    key_heads: Value,
    width: Value,
    window: Value,
    queries: PairVectors,
    query_scales: FloatVectors,
    keys: PairVectors,
    key_scales: FloatVectors,
    values: PairVectors,
    value_scales: FloatVectors,
    scratch: FloatVectors,
    scratch_size: Value,
    result: FloatVectors,
) -> None:
    scores, inverses = scratch + thread * scratch_size, FloatVectors.on_stack(BLOCK_TILES)
    for row in loop(row_count):
        tile, length = rows[2 * row], rows[2 * row + 1]
        for unit in loop(count_blocks(length, TOKEN_BLOCK) * heads, thread, threads):
            head = unit % heads
            query = _Head(queries, query_scales, heads, width, head, tile)
            shared = key_heads, width, head // (heads // key_heads), tile
            block = _QueryBlock(unit // heads * TOKEN_BLOCK, length, window)
            block.dot(query, _Head(keys, key_scales, *shared), scores)
            block.exponentiate(scores, inverses)
            outputs, stride = query.within(result, block.first)
            block.sum_over_keys(scores, _Head(values, value_scales, *shared), (outputs, stride))
            for each in loop(block.tiles):
                for at in loop(width):
                    outputs[each * stride + at] *= inverses[each]


@Routine
def attend_backward(
    thread: Value,
    threads: Value,
    row_count: Value,
    rows: Int64Pointer,
    heads: Value,
    key_heads: Value,
    width: Value,
    window: Value,
    queries: PairVectors,
    query_scales: FloatVectors,
    keys: PairVectors,
    key_scales: FloatVectors,
    values: PairVectors,
    value_scales: FloatVectors,
    scratch: FloatVectors,
    scratch_size: Value,
    gradient: PairVectors,
    gradient_scales: FloatVectors,
    grad_queries: FloatVectors,
    grad_keys: FloatVectors,
    grad_values: FloatVectors,
) -> None:
    """Compute the three gradients, each for every head of the queries."""
    weights, inverses = scratch + thread * scratch_size, FloatVectors.on_stack(BLOCK_TILES)
    grad_scores = weights + scratch_size // 2

    def normalised_product(first: Value, inverse: Value, key: Value) -> Value:
        weights[first + key] *= inverse
        return weights[first + key] * grad_scores[first + key]

    for unit in loop(row_count * heads, thread, threads):
        head, tile, length = unit % heads, rows[unit // heads * 2], rows[unit // heads * 2 + 1]
        own = heads, width, head, tile
        shared = key_heads, width, head // (heads // key_heads), tile
        query, grad = _Head(queries, query_scales, *own), _Head(gradient, gradient_scales, *own)
        key, value = _Head(keys, key_scales, *shared), _Head(values, value_scales, *shared)
        for first in loop(length, step=TOKEN_BLOCK):
            block = _QueryBlock(first, length, window)
            block.dot(query, key, weights)
            block.exponentiate(weights, inverses)
            block.dot(grad, value, grad_scores)
            for each in loop(block.tiles):
                start = each * block.keys
                mean = total(block.keys, partial(normalised_product, start, inverses[each]))
                for at in loop(start + block.keys, start):
                    grad_scores[at] = weights[at] * (grad_scores[at] - mean)
            block.sum_over_keys(grad_scores, key, query.within(grad_queries, first))
            block.sum_over_queries(grad_scores, query, grad_keys)
            block.sum_over_queries(weights, grad, grad_values)


@Routine
def add_sharing_heads(
    thread: Value,
    threads: Value,
    groups: Value,
    sharing: Value,
    width: Value,
    gradient: FloatVectors,
    result: FloatVectors,
) -> None:
    """Add, in order, the gradients of the heads that share a key head, for each of `groups`."""
    for group in loop(groups, thread, threads):
        for at in loop(width):
            result[group * width + at] = gradient[group * sharing * width + at]
        for head in loop(sharing, 1):
            for at in loop(width):
                result[group * width + at] += gradient[(group * sharing + head) * width + at]
