"""A dispute among real nodes. The others run in `tests/simulation/`."""

import pytest

from tests.driver import paid, rulings

pytestmark = [pytest.mark.full, pytest.mark.usefixtures("more_verifiers")]


def test_one_honest_seat_and_a_jury_overturn_two_colluders(network):
    conduct = {"training": "FlippedBit", "seats": ["colludes", "colludes"], "lying_jurors": 1}
    job = network.outcome(network.submit(**conduct))

    assert (job["outcome"], rulings(job)) == ("forged", [("forgery", "upheld")])
    assert (job["disputes"][0]["votes_for"], job["disputes"][0]["votes_against"]) == (5, 1)
    assert paid(job, "requester", "refund") == job["budget_wei"]
