import numpy as np
import pytest

from protocol.exact import frozen
from protocol.exact.frozen import freeze
from tests.protocol.exact.samples import NAN_BITS, distance, from_bits, hard_matrices, normal


def largest_squared_norm(integers):
    squares = integers.astype(np.int64) ** 2
    return np.add.reduceat(squares, range(0, squares.shape[1], 128), axis=1).max()


def same(first, second):
    return all(map(np.array_equal, first, second))


@pytest.mark.parametrize("shape", [(1, 8), (8, 1), (5, 136), (128, 128), (390, 24), (130, 264)])
def test_the_integers_keep_their_bounds_in_both_directions(shape):
    matrices = hard_matrices(shape[0], *shape)
    others = list(hard_matrices(0, 9, shape[1]).values())
    for number, (name, weight) in enumerate(matrices.items()):
        for matrix in (*freeze([weight]), *freeze([others[number - 1], weight])):
            assert np.abs(matrix.integers.astype(np.int64)).max() <= 2048, name
            assert largest_squared_norm(matrix.integers) <= 4096**2, name
            assert largest_squared_norm(matrix.integers.T) <= 4096**2, name
            for scales in (matrix.row_scales, matrix.column_scales):
                assert scales.dtype == np.float32
                assert 2.0**-30 <= scales.min() <= scales.max() < 2.0**40, name


def test_matrices_with_outlying_rows_and_columns_are_kept_closely():
    weights = [normal(0, 300, 200), normal(1, 40, 200) / 50]
    weights[0][::50] *= 20
    for weight in weights:
        weight[:, ::37] *= 20
    matrices = freeze(weights)
    assert np.array_equal(matrices[0].column_scales, matrices[1].column_scales)
    for weight, (rows, integers, columns) in zip(weights, matrices, strict=True):
        assert distance(rows[:, None] * integers * columns, weight) < 3e-3


def test_a_dead_row_or_column_keeps_a_scale_that_the_adapter_can_use():
    weight = normal(0, 16, 16)
    weight[3] = weight[:, 5] = 0
    ((rows, _, columns),) = freeze([weight])
    assert rows[3] > rows.mean() / 10
    assert columns[5] > columns.mean() / 10


@pytest.mark.parametrize("bits", NAN_BITS, ids=hex)
def test_any_nan_in_a_file_is_the_lowest_weight(bits):
    weight, expected = normal(0, 3, 24), normal(0, 3, 24)
    for place in ((0, 0), (2, 23)):
        weight[place], expected[place] = from_bits(bits), -(2.0**20)
    assert weight.view(np.uint32)[2, 23] == bits
    assert same(freeze([weight])[0], freeze([expected])[0])


def test_the_result_does_not_depend_on_how_many_rows_are_taken_at_once(monkeypatch):
    weight = normal(0, 700, 16) ** 3
    (in_parts,) = freeze([weight])
    monkeypatch.setattr(frozen, "_ROWS_AT_ONCE", 1024)
    assert same(freeze([weight])[0], in_parts)
