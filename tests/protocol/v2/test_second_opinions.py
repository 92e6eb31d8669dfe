from collections import Counter
from types import SimpleNamespace

from protocol.money import PPM
from protocol.v2.ballots import RowLosses, details_of
from protocol.v2.second_opinions import rows_in_doubt
from tests.protocol.v2.samples import seeds_of

HONEST = details_of([], [RowLosses(10 * PPM, 9 * PPM, 5, 2)] * 8)


def shares_asked(party, last_share, gain_ppm, bonus_ppm=250_000):
    """How many of 300 reviews ask about each share."""
    gains = {"min_gain_ppm": 10_000, "target_gain_ppm": 500_000}
    terms = SimpleNamespace(requester="requester", audited=True, bonus_ppm=bonus_ppm, **gains)
    check = SimpleNamespace(were_rows_withheld=False, gain_ppm=gain_ppm)
    task, details = SimpleNamespace(terms=terms, check=check), {0: HONEST, 1: HONEST, 2: last_share}
    reviews = (rows_in_doubt(task, details, party, 2, seed) for seed in seeds_of(300))
    return Counter(share for claims in reviews for share in {claim.share for claim in claims})


def test_a_row_that_inflates_the_gain_is_nearly_always_drawn_by_the_requester():
    inflated = details_of([], [RowLosses(500 * PPM, 0, 5, 2), *HONEST.rows[1:]])
    assert shares_asked("requester", inflated, 700_000)[2] > 265


def test_a_row_that_hides_the_gain_is_nearly_always_drawn_by_the_trainer():
    deflated = details_of([], [RowLosses(10 * PPM, 900 * PPM, 5, 2), *HONEST.rows[1:]])
    assert shares_asked("trainer", deflated, 0)[2] > 265


def test_losses_that_count_against_nobody_are_still_drawn_one_time_in_three():
    made_up = details_of([], [RowLosses(1, 1, 5, 2)] * 8)
    for bonus_ppm in (0, 250_000):
        assert 75 < shares_asked("requester", made_up, 100_000, bonus_ppm)[2] < 125


def test_a_trainer_with_its_whole_bonus_asks_nothing():
    assert not shares_asked("trainer", HONEST, 500_000)
