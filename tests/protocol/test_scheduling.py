from collections import Counter

import numpy as np
import pytest

from protocol.codec import decode, encode
from protocol.reputation import Score
from protocol.rules import DEVNET_RULES
from protocol.scheduling import (
    FIRST_TRIALS,
    MAX_PASSED_OVER,
    MAX_SAVED_TRIALS,
    TRIAL_SHARE,
    Decision,
    Offer,
    Trials,
    choose,
    is_failing,
    stall_timeout_s,
)

FAIR = 1000
GOOD, FAILED = Score(30, 0, 1.0), Score(0, 2)
INCUMBENT = Offer("incumbent", FAIR, GOOD)
SAVED, SPENT, OVERDUE = Trials(), Trials(0.9), Trials(1.0, MAX_PASSED_OVER)


def shares(*offers, trials=SAVED, rounds=500):
    chance = np.random.default_rng(0)
    won = Counter(choose(offers, FAIR, trials, chance).offer.trainer for _ in range(rounds))
    return Counter({name: count / rounds for name, count in won.items()})


@pytest.mark.parametrize(
    "worse",
    [
        Offer("dearer", 3 * FAIR // 2, GOOD),
        Offer("slower", FAIR, Score(30, 0, 0.5)),
        Offer("busier", FAIR, GOOD, load=1),
        Offer("less reliable", FAIR, Score(24, 6, 1.0)),
        Offer("failing, however cheap", FAIR // 2, Score(0, 5)),
    ],
    ids=lambda offer: offer.trainer,
)
def test_price_speed_load_and_record_each_count(worse):
    assert shares(worse, INCUMBENT)["incumbent"] > 0.95


def test_a_dearer_bid_wins_if_it_saves_more_in_time():
    assert shares(INCUMBENT, Offer("fast", 6 * FAIR // 5, Score(30, 0, 4.0)))["fast"] > 0.95


@pytest.mark.parametrize("score", [Score(), FAILED, Score(0, 1e6), GOOD])
def test_a_lone_bid_wins_and_uses_no_trial(score):
    offer = Offer("only", FAIR, score)
    decision = choose([offer], FAIR, SPENT, np.random.default_rng(0))
    assert (decision.offer, decision.is_trial) == (offer, False)
    assert FAIR < decision.cost_wei < float("inf")


@pytest.mark.parametrize("score", [Score(), Score(2, 0), Score(99, 0, 9.0, is_hearsay=True)])
def test_an_unproven_trainer_beats_a_proven_one_only_while_trials_are_left(score):
    bargain = Offer("bargain", 1, score)
    assert shares(INCUMBENT, bargain)["bargain"] > 0.1
    assert shares(INCUMBENT, bargain, trials=SPENT)["bargain"] == 0


@pytest.mark.parametrize("score", [Score(), FAILED])
def test_a_hundred_names_get_no_more_draws_than_one(score):
    names = [Offer(f"name {at}", FAIR // 2, score) for at in range(100)]
    one, many = (shares(INCUMBENT, *rivals)["incumbent"] for rivals in (names[:1], names))
    assert many == pytest.approx(one, abs=0.08)


def test_the_random_pick_passes_over_a_busy_name():
    assert shares(Offer("busy", 1, Score(), load=1), Offer("idle", FAIR, Score())) == {"idle": 1}


def test_an_overdue_trial_goes_to_an_untried_bidder_that_does_not_overcharge():
    bargain = Offer("bargain", 1, GOOD)
    rivals = [Offer("greedy", 2 * FAIR, Score()), Offer("failed", FAIR, FAILED)]
    assert shares(bargain, *rivals, Offer("new", FAIR, Score()), trials=OVERDUE) == {"new": 1}
    assert shares(bargain, *rivals, trials=OVERDUE) == {"bargain": 1}
    assert not Trials(0.9, MAX_PASSED_OVER).is_overdue
    assert not Trials(1.0, MAX_PASSED_OVER - 1).is_overdue


def test_a_slow_speed_from_hearsay_does_no_harm_and_a_measured_one_does():
    def share(speed, is_hearsay):
        return shares(INCUMBENT, Offer("t", FAIR, Score(30, 0, speed, is_hearsay)))["t"]

    assert share(0.01, True) == share(None, True) > 0.3
    assert share(0.01, False) == 0


def test_trials_never_exceed_the_budget_however_tempting_the_newcomers():
    offers = [INCUMBENT, *(Offer(f"new {at}", 1, Score(2, 0, 9.0)) for at in range(3))]
    trials, chance, taken = Trials(), np.random.default_rng(0), 0
    for _ in range(1000):
        decision = choose(offers, FAIR, trials, chance)
        assert decision.is_trial == (decision.offer != INCUMBENT)
        trials, taken = trials.after(decision), taken + decision.is_trial
    assert 1000 * TRIAL_SHARE < taken <= FIRST_TRIALS + 1000 * TRIAL_SHARE


def test_few_trials_can_be_saved_up_and_the_first_ones_keep():
    usual, spent, fresh = Decision(INCUMBENT, 1.0, 1.0, False), SPENT, Trials()
    for _ in range(200):
        spent, fresh = spent.after(usual), fresh.after(usual)
    assert (spent, fresh) == (Trials(MAX_SAVED_TRIALS, 200), Trials(FIRST_TRIALS, 200))
    assert decode(encode(spent), Trials) == spent
    assert spent.after(Decision(Offer("new", 1, Score()), 1.0, 1.0, True)).passed_over == 0


def test_a_trainer_is_failing_once_it_has_failed_as_often_as_not():
    scores = [Score(), Score(0, 0.05), Score(2, 1), Score(1, 1), Score(0, 1)]
    assert list(map(is_failing, scores)) == [False, False, False, True, True]


def test_the_stall_timeout_follows_the_longest_gap_and_doubles_with_each_challenge():
    assert stall_timeout_s(DEVNET_RULES, 0, 0) == DEVNET_RULES.accept_s / 2
    assert [stall_timeout_s(DEVNET_RULES, 100, challenges) for challenges in range(3)] == [
        400,
        800,
        1600,
    ]
