import pytest
from hypothesis import given
from hypothesis import strategies as st

from protocol.errors import UserError
from protocol.money import COIN, format_coins, parse_coins
from tests.protocol.samples import SEEDED


@pytest.mark.parametrize(
    ("text", "wei"),
    [
        ("0", 0),
        ("10", 10 * COIN),
        ("0.1", COIN // 10),
        (".25", COIN // 4),
        ("2.", 2 * COIN),
        (" 007.50\n", 15 * COIN // 2),
        ("0." + "0" * 17 + "1", 1),
        ("9" * 20, (10**20 - 1) * COIN),
    ],
)
def test_a_decimal_is_read_exactly(text, wei):
    assert parse_coins(text) == wei


@pytest.mark.parametrize(
    "text",
    ["", ".", "-1", "+1", "1e3", "1,5", "1_000", "1 000", "1.2.3", "nan", "٣", "0." + "1" * 19],
)
def test_anything_else_is_refused(text):
    with pytest.raises(UserError, match="is not an amount"):
        parse_coins(text)


def test_more_than_twenty_whole_digits_are_refused():
    with pytest.raises(UserError):
        parse_coins("1" * 21)


@pytest.mark.parametrize(
    ("wei", "places", "text"),
    [
        (0, 18, "0"),
        (100 * COIN, 18, "100"),
        (-COIN // 2, 18, "-0.5"),
        (1, 6, "0.000001"),
        (COIN - 1, 6, "1"),
        (9 * COIN + 1, 0, "10"),
    ],
)
def test_an_amount_is_written_without_spare_zeros(wei, places, text):
    assert format_coins(wei, places) == text


@SEEDED
@given(st.integers(0, 10**37), st.integers(0, 18))
def test_a_written_amount_is_enough_and_no_more_than_its_last_place_over(wei, places):
    assert 0 <= parse_coins(format_coins(wei, places)) - wei < 10 ** (18 - places)


def test_a_refusal_quotes_little_and_nothing_unprintable():
    with pytest.raises(UserError, match=r'^"\?x{199}" is not an amount'):
        parse_coins("\x1b" + "x" * 5000)
