from itertools import combinations

import pytest

from protocol.v2.odds import jury_odds
from protocol.v2.rules import MAX_BATCHES, PRODUCTION_RULES


def hear(order, margin):
    """Return whether the liars win or tie, and the jurors heard, given where the liars stand."""
    last = min(len(order), MAX_BATCHES * margin)
    for heard in [*range(margin, last, margin), last]:
        lead = heard - 2 * sum(order[:heard])
        if abs(lead) >= margin:
            break
    return lead <= 0, heard


@pytest.mark.parametrize(
    ("seats", "colluders", "margin"), [(3, 1, 3), (4, 2, 3), (11, 4, 3), (18, 7, 2), (9, 0, 4)]
)
def test_the_odds_are_those_of_every_possible_order_of_the_pool(seats, colluders, margin):
    juries = [
        hear([seat in places for seat in range(seats)], margin)
        for places in combinations(range(seats), colluders)
    ]
    wrong, heard = (sum(column) / len(juries) for column in zip(*juries, strict=True))
    odds = jury_odds(seats, colluders, margin)
    assert (odds.wrong, odds.mean_jurors) == pytest.approx((wrong, heard))


def test_a_fifth_of_200_seats_wins_under_one_dispute_in_a_million():
    assert 0 < jury_odds(200, 40, PRODUCTION_RULES.margin).wrong <= 1e-6
