import decimal

import numpy as np

from protocol.exact.rotary import Rotary
from protocol.task import MAX_ROW_TOKENS


def test_the_tables_are_accurate_to_the_end_of_the_longest_row():
    cos, sin = Rotary(8, "default", 1e6).tables(MAX_ROW_TOKENS)
    angles = np.arange(MAX_ROW_TOKENS)[:, None] * 1e6 ** -(np.arange(4) / 4)
    assert cos.dtype == sin.dtype == np.float32
    assert np.abs(cos - np.cos(angles)).max() < 2.0**-24
    assert np.abs(sin - np.sin(angles)).max() < 2.0**-24


def test_a_position_does_not_depend_on_the_rows_length():
    rotary = Rotary(24, "yarn", 1e4, factor=4.0, original_max_position_embeddings=64)
    assert np.array_equal(rotary.tables(7), np.array(rotary.tables(100))[:, :7])


def test_the_programs_decimal_settings_change_nothing():
    expected = Rotary(24, "default", 12345.678).tables(100)
    with decimal.localcontext(prec=3, rounding=decimal.ROUND_UP):
        assert np.array_equal(Rotary(24, "default", 12345.678).tables(100), expected)
