"""Ways to make one adapter of several. Each takes the layout, the round's start and its ends."""

import math

import numpy as np

from protocol.merge import merge


def _pairs(layout):
    """Each layer's A and B, as a shape and a span. Their names differ only in that letter."""
    spans = [(tensor.shape, span) for tensor, span in layout.spans()]
    return zip(spans[::2], spans[1::2], strict=True)


def _factors(weights, pair):
    return (weights[span].reshape(shape).astype(np.float64) for shape, span in pair)


def _stacked(ends, pair):
    """An A and a B of several times the rank, whose product is exactly the mean update."""
    a, b = zip(*(_factors(end, pair) for end in ends), strict=True)
    return np.vstack(a), np.hstack(b) / len(ends)


def mean_of_factors(_layout, _start, ends):
    return merge(ends)


def refitted(layout, start, ends):
    """The mean A, with the B that then comes nearest to the mean update."""
    merged = mean_of_factors(layout, start, ends)
    for pair in _pairs(layout):
        (mean_a, _), (a, b) = _factors(merged, pair), _stacked(ends, pair)
        merged[pair[1][1]] = (b @ (a @ np.linalg.pinv(mean_a))).ravel()
    return merged


def truncated(layout, start, ends):
    """The mean update's best approximation at the adapter's rank, with A at its usual length."""
    merged = mean_of_factors(layout, start, ends)
    for pair in _pairs(layout):
        (mean_a, _), (a, b) = _factors(merged, pair), _stacked(ends, pair)
        rank = len(mean_a)
        (left, left_r), (right, right_r) = np.linalg.qr(b), np.linalg.qr(a.T)
        u, values, vt = np.linalg.svd(left_r @ right_r.T)
        length = np.linalg.norm(mean_a) / math.sqrt(rank)
        merged[pair[0][1]] = (vt[:rank] @ right.T * length).ravel()
        merged[pair[1][1]] = (left @ u[:, :rank] * values[:rank] / length).ravel()
    return merged


def stretched(power):
    """The mean of the factors, and further along the way that it went: by the trainers ** power."""

    def stretch(layout, start, ends):
        step = mean_of_factors(layout, start, ends) - start
        return start + np.float32(len(ends) ** power) * step

    return stretch


def error_against_mean_update(layout, start, ends, merged):
    """As a share of the round's change to the layers."""
    errors = changes = 0.0
    for pair in _pairs(layout):
        a, b = _stacked(ends, pair)
        (start_a, start_b), (merged_a, merged_b) = _factors(start, pair), _factors(merged, pair)
        errors += np.square(merged_b @ merged_a - b @ a).sum()
        changes += np.square(b @ a - start_b @ start_a).sum()
    return math.sqrt(errors / changes)
