import math

import numpy as np
import pytest
from msgspec.inspect import type_info

from protocol.exact import step
from protocol.exact.arithmetic import tree_sum
from protocol.exact.step import (
    ExactSums,
    finish_step,
    gradient_units,
    loss_units,
    read_row,
    row_witness,
    units_per_gradient,
)
from protocol.task import MAX_ROW_TOKENS, Recipe
from tests.protocol.exact.samples import NAN_BITS, from_bits, normal, row_of


def finished(gradient, loss=1.0, clip_norm=1.0):
    units = np.rint(np.array(gradient, np.float64) * 2**36).astype(np.int64)
    return finish_step(ExactSums(units, round(loss * 10 * 2**22)), 10, clip_norm, vocabulary=1000)


def test_a_row_is_read_up_to_its_last_label():
    found = read_row(row_of([10, 11, 12, 13, 14, 15], labelled=[1, 4]))
    assert [each.tolist() for each in found] == [[10, 11, 12, 13], [0, 3], [11, 14]]


def test_a_tokens_loss_is_rounded_and_capped():
    exp_sums, logits = np.array([[1, 2, 1, 1], [0, -1, -1023, -1e30]], np.float32)
    expected = [0, round((math.log(2) + 1) * 2**22), 1023 * 2**22, 2**32]
    assert loss_units(exp_sums, logits).tolist() == expected


def test_a_rows_gradient_is_rounded_to_even_and_saturates():
    gradient = np.array([1, 3, 5, -5, 2.0**52, np.inf, -np.inf, np.nan], np.float32) * 2.0**-36
    expected = [0, 2, 2, -2, 2**50, 2**50, -(2**50), -(2**50)]
    assert gradient_units(gradient, units_per_gradient(2)).tolist() == expected


def test_the_largest_batch_cannot_overflow_its_sums():
    rows = next(x.type.le for x in type_info(Recipe).fields if x.name == "batch_size")
    assert rows * int(step.MAX_GRADIENT_UNITS) < 2**63
    assert rows * MAX_ROW_TOKENS * int(step.MAX_TOKEN_LOSS / step.LOSS_UNIT) < 2**63


def test_a_witness_ignores_the_sign_of_zero_and_the_kind_of_nan_and_nothing_else():
    assert row_witness(from_bits([0])) == row_witness(from_bits([2**31]))
    assert len({row_witness(from_bits([bits] * 17)) for bits in NAN_BITS}) == 1
    distinct = (0, 1, 2**31 + 1, 0x3F800000, 0x3F800001, 0x7F800000, NAN_BITS[0])
    assert len({row_witness(from_bits([bits])) for bits in distinct}) == len(distinct)


def test_a_gradient_is_clipped_only_above_the_limit():
    assert finished([3, -4], clip_norm=5).gradient.tolist() == [3, -4]
    assert finished([3, -4], clip_norm=2.5).gradient.tolist() == [1.5, -2]
    assert finished([0, 0], clip_norm=1e-300).gradient.tolist() == [0, 0]


@pytest.mark.parametrize("size", [100, 2**15, 2**15 + 1, 5 * 2**15 + 77])
def test_the_norm_is_one_tree_over_the_whole_gradient(size):
    gradient = np.rint(normal(size, size) * 2**20) / 2**20
    expected = gradient * (np.float32(1) / np.sqrt(tree_sum(gradient * gradient)))
    found = finished(gradient).gradient
    assert found.tobytes() == (expected + 0).tobytes()
    assert np.linalg.norm(found.astype(np.float64)) == pytest.approx(1, 1e-6)


def test_a_step_diverges_above_four_times_the_loss_of_a_uniform_guess():
    limit = 4 * math.log(1000)
    assert finished([1], loss=2.5).loss == 2.5
    assert not finished([1], loss=limit - 1e-6).diverges
    assert finished([1], loss=limit + 1e-6).diverges


def test_a_step_diverges_once_a_coordinate_saturates():
    assert not finished([2**14 - 2**-10, 0]).diverges
    assert finished([-(2**14), 0]).diverges
    largest = finished([2**26] * 1000)
    assert largest.diverges
    assert np.linalg.norm(largest.gradient) == pytest.approx(1, 1e-6)
