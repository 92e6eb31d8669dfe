"""A sample of `make bench-court`, and proof that its accounts can show a gain and a loss."""

import pytest

from tests.adversaries.strategies import STRATEGIES, Strategy
from tests.simulation.profits import result_of

SAMPLE = "take the adapter, then claim a refund", "judge a claim unchecked"


@pytest.mark.parametrize("name", SAMPLE)
def test_an_attack_loses_money_and_costs_honest_parties_only_gas(dispatcher, examples, name):
    result = result_of(dispatcher, examples, STRATEGIES[name])
    assert result.profit_wei < 0 == result.honest_loss_wei


def test_a_forger_that_holds_every_seat_shows_as_a_robbery(dispatcher, examples):
    members = "trainer", 0, 1, 2
    robbery = Strategy(members, {"training": "FlippedBit", "seat": "colludes"}, members)
    result = result_of(dispatcher, examples, robbery)
    assert result.profit_wei > 0 < result.honest_loss_wei
