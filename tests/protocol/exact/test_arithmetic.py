import math
from decimal import Decimal
from fractions import Fraction

import numpy as np
import pytest

from protocol.exact.arithmetic import (
    clamp,
    dot,
    exp,
    log,
    round_features,
    round_tokens,
    total,
    tree_sum,
    weighted_sum,
)
from tests.protocol.exact.samples import NAN_BITS, distance, from_bits, hard_matrices, normal

WIDTHS = (1, 3, 5, 63, 64, 65, 127, 128, 129, 300)


def nearest(number):
    """Round a fraction to float32's 24 bits, with no help from floating point."""
    if number == 0:
        return number
    exponent = abs(number.numerator).bit_length() - number.denominator.bit_length()
    if abs(number) < Fraction(2) ** exponent:
        exponent -= 1
    unit = Fraction(2) ** max(exponent - 23, -149)
    return round(number / unit) * unit


def fractions(values):
    return [Fraction(float(each)) for each in values]


def tree(numbers):
    if len(numbers) == 1:
        return numbers[0]
    half = 2 ** ((len(numbers) - 1).bit_length() - 1)
    return nearest(tree(numbers[:half]) + tree(numbers[half:]))


@pytest.mark.parametrize("width", WIDTHS)
@pytest.mark.parametrize("size", [1, 2.0**-127], ids=["normal", "denormal"])
def test_sums_round_in_their_stated_order(width, size):
    values = normal(width, 1, width) ** 3 * np.float32(size)
    numbers, running = fractions(values[0]), Fraction(0)
    for at in range(0, width, 64):
        running = nearest(running + tree(numbers[at : at + 64]))
    assert fractions(tree_sum(values)) == [tree(numbers)]
    assert fractions(total(values)[0]) == [running]


@pytest.mark.parametrize("bits", NAN_BITS, ids=hex)
def test_every_nan_is_clamped_alike_wherever_it_stands(bits):
    # NumPy has one loop for whole vector registers, and others for the rest and for strides.
    for length in (1, 7, 17, 70):
        values = from_bits([bits] * length)
        for view in (values, values[::2]):
            assert (clamp(view, np.float32(3)) == -3).all()
        assert (values.view(np.uint32) == bits).all()


def test_clamp_limits_only_what_is_beyond_the_limit():
    values = np.array([-np.inf, -4, -3, 2.0**-149, 2.5, 4, np.inf], np.float32)
    assert clamp(values, np.float32(3)).tolist() == [-3, -3, -3, 2.0**-149, 2.5, 3, 3]


def test_exp_is_accurate_over_its_range():
    values = np.linspace(-27.7, 27.7, 100_001, dtype=np.float32)
    found = exp(values)
    assert found.dtype == np.float32
    assert np.abs(found / np.exp(values.astype(np.float64)) - 1).max() < 5e-6


def test_exp_is_one_at_zero_and_saturates():
    values = np.array([0, -0.0, 28, np.inf, -28, -np.inf, np.nan], np.float32)
    assert exp(values).tolist() == [1, 1, 2.0**40, 2.0**40, *[2.0**-40] * 3]


def test_log_is_accurate():
    values = np.array([1, 1 + 2.0**-23, 2 - 2.0**-23, 2, *2 ** np.linspace(0, 20, 200)])
    for value, found in zip(values, log(values), strict=True):
        assert abs(Decimal(found) - Decimal(value).ln()) < 4e-15


@pytest.mark.parametrize("width", WIDTHS)
def test_rounded_blocks_keep_their_bounds(width):
    for name, values in hard_matrices(width, 40, width).items():
        features, tokens = round_features(values), round_tokens(values)
        for rounded in (features, tokens):
            assert rounded.integers.dtype == rounded.scales.dtype == np.float32
            assert np.array_equal(rounded.integers, np.rint(rounded.integers)), name
            assert np.abs(rounded.integers).max() <= 2048, name
            assert np.isfinite(rounded.scales).all(), name
        assert (features.integers.astype(np.int64) ** 2).sum(-1).max() <= 4096**2, name
        assert np.abs(tokens.integers.astype(np.int64)).sum(-1).max() <= 8192, name


def test_the_bounds_hold_when_every_number_rounds_up():
    # Each pair of neighbouring halves has a mix whose norm is 4,088, the most before rounding.
    ups = round((4088**2 - 128 * 360.51**2) / (361.51**2 - 360.51**2))
    features = np.where(np.arange(128) < ups, 361.51, 360.51).astype(np.float32)
    assert 4093 < np.linalg.norm(round_features(features[None]).integers) <= 4096
    tokens = np.where(np.arange(64) < 31, 127.51, 126.51).astype(np.float32)
    assert 8158 < round_tokens(tokens[None]).integers.sum() <= 8192


@pytest.mark.parametrize("rounding", [round_features, round_tokens])
def test_rounding_moves_a_number_by_half_its_scale_at_most(rounding):
    values = normal(0, 20, 256) ** 3
    integers, scales, _ = rounding(values)
    errors = integers - values.reshape(integers.shape) / scales[..., None].astype(np.float64)
    assert np.abs(errors).max() < 0.501


@pytest.mark.parametrize("width", [5, 128, 300])
def test_dot_equals_integer_products_scaled_and_added_in_order(width):
    for name, values in hard_matrices(width, 3, width).items():
        rounded, start = round_features(values), normal(1, 3, 3)
        integers, found = rounded.integers.astype(np.int64), dot(rounded, rounded, start)
        for i, j in np.ndindex(3, 3):
            expected = Fraction(float(start[i, j]))
            sums = (integers[i] * integers[j]).sum(-1).tolist()
            scales = fractions(rounded.scales[i]), fractions(rounded.scales[j])
            for each, left, right in zip(sums, *scales, strict=True):
                expected = nearest(expected + nearest(nearest(each * left) * right))
            assert float(found[i, j]) == expected, name


@pytest.mark.parametrize("tokens", [1, 64, 150])
def test_weighted_sum_equals_integer_products_scaled_and_added_in_order(tokens):
    weights, values = normal(0, 2, tokens) ** 3, round_features(normal(1, tokens, 130) ** 3)
    found = weighted_sum(weights, values)
    for i, feature in [(0, 0), (1, 127), (0, 128), (1, 129)]:
        block, within = divmod(feature, 128)
        left, expected = round_tokens(weights * values.scales[:, block]), Fraction(0)
        for number, scale in enumerate(fractions(left.scales[i])):
            right = values.integers[64 * number : 64 * number + 64, block, within]
            pairs = zip(left.integers[i, number], right, strict=False)
            expected = nearest(expected + nearest(sum(int(a) * int(b) for a, b in pairs) * scale))
        assert float(found[i, feature]) == expected


def test_products_stay_accurate_at_a_large_models_width_with_outliers():
    left, right = normal(0, 8, 14_336), normal(1, 8, 14_336)
    left[:, ::1000] *= 100
    found = dot(round_features(left), round_features(right))
    assert distance(found, left.astype(np.float64) @ right.T) < 3e-3


def test_a_huge_token_does_not_drown_the_others_in_a_weighted_sum():
    weights, values = normal(0, 8, 200), normal(1, 200, 40)
    values[0] *= 1e4
    weights[:, 0] /= 1e4
    found = weighted_sum(weights, round_features(values))
    assert distance(found, weights.astype(np.float64) @ values) < 5e-3


def test_products_of_anything_are_finite():
    for name, values in hard_matrices(0, 70, 140).items():
        rounded = round_features(values)
        with np.errstate(all="ignore"):
            results = dot(rounded, rounded), weighted_sum(values.T, rounded)
        assert all(math.isfinite(np.abs(each).max()) for each in results), name
