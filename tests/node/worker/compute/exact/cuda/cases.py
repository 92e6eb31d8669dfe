"""Shapes that the test vectors lack. Each case runs on any kernels, and gives arrays to compare."""

import numpy as np

from node.worker.compute.exact.kernels import HeadTransform, LinearMap


def draw(seed, *shape):
    generator = np.random.default_rng(seed)
    values = generator.standard_normal(shape) * np.exp(generator.standard_normal(shape))
    return values.astype(np.float32)


def attention(kernels, lengths=(129, 1, 64), heads=1, key_heads=1, width=80, window=65):
    """Rows and a window that end at the edges of blocks, and a head whose halves straddle one."""
    count = sum(lengths)
    rows = kernels.packing(np.cumsum((0, *lengths[:-1])).tolist(), lengths)
    cos, sin = (kernels.upload(each(draw(0, count, width // 2))) for each in (np.cos, np.sin))
    transform = HeadTransform(None, cos, sin, 0.3)

    def rounded(seed, number, transform=None):
        values = kernels.activations(draw(seed, count, number * width))
        return kernels.round_heads(values, number, transform, rows)

    inputs = rounded(1, heads, transform), rounded(2, key_heads), rounded(3, key_heads)
    outputs, statistics = kernels.attend(*inputs, window, rows)
    gradients = kernels.attend_backward(rounded(4, heads), *inputs, statistics, window, rows)
    unrotated = kernels.heads_backward(gradients[0], None, heads, transform, rows)
    return [kernels.to_host(each) for each in (outputs, unrotated, *gradients)]


def products(kernels, count=1153, inputs=8, outputs=136):
    """More tiles of tokens than a group of programs takes, and a last group that is not full."""
    matrix = kernels.matrix(np.rint(draw(0, outputs, inputs)).astype(np.int16))
    values = kernels.activations(draw(1, count, inputs))
    rounded = kernels.round(values, kernels.upload(draw(2, inputs)))
    linear = LinearMap(matrix, False, kernels.upload(draw(3, outputs)))
    return [kernels.to_host(kernels.project(rounded, linear, None)[0])]


def adapter(kernels, count=1, inputs=136, outputs=264, rank=33):
    """One token, and a rank just too large for the small tile, in both directions."""
    matrix = kernels.matrix(np.rint(draw(0, outputs, inputs)).astype(np.int16))
    a, b = kernels.upload(draw(1, rank, inputs)), kernels.upload(draw(2, outputs, rank))
    scales = [kernels.upload(draw(3, width)) for width in (inputs, outputs)]
    rows, found = kernels.packing([0], [count]), []
    for is_backward, factors in zip((False, True), kernels.factors(a, b, *scales), strict=True):
        before, after = scales[::-1] if is_backward else scales
        rounded = kernels.round(kernels.activations(draw(4, count, len(before))), before)
        residual = kernels.activations(draw(5, count, len(after)))
        linear = LinearMap(matrix, is_backward, after, after, factors)
        results, low_rank = kernels.project(rounded, linear, residual)
        total = kernels.zeros(rank * len(before))
        shaped = total.reshape((-1, rank) if is_backward else (rank, -1))
        # These units put gradients on both sides of 2^23, from where every float32 is whole.
        kernels.add_factor_gradient(
            shaped, low_rank, rounded, before, np.float32(2**13), rows, transposed=is_backward
        )
        found += [kernels.to_host(results), kernels.to_host(low_rank), kernels.download(total)]
    return found


def cross_entropy(kernels, count=3, vocabulary=1089):
    """Many blocks of logits, far enough apart for `exp` to reach its floor."""
    logits = kernels.activations(draw(0, count, vocabulary) * 4)
    targets = np.linspace(0, vocabulary - 1, count).astype(np.int64)
    scales = kernels.upload(draw(1, vocabulary))
    exp_sums, target_logits, gradient = kernels.cross_entropy(logits, targets, scales)
    matrix = kernels.matrix(np.rint(draw(2, vocabulary, 8)).astype(np.int16))
    linear = LinearMap(matrix, True, kernels.upload(draw(3, 8)))
    return [exp_sums, target_logits, kernels.to_host(kernels.project(gradient, linear, None)[0])]


CASES = (attention, products, adapter, cross_entropy)


def assert_equal(found, expected):
    for ours, theirs in zip(found, expected, strict=True):
        assert np.isfinite(theirs).all() and theirs.any()
        np.testing.assert_array_equal(ours, theirs, strict=True)
