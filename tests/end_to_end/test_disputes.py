"""An appeal among real nodes. The other disputes run in `tests/simulation/`."""

import pytest

from tests.driver import judgements, paid, penalties

pytestmark = [pytest.mark.full, pytest.mark.usefixtures("appeal_verifiers")]


def test_a_majority_that_accepts_forged_work_is_overturned_and_slashed(network):
    job = network.outcome(network.submit(training="ReusedGradients", seats=["accept", "accept"]))

    assert job["outcome"] == "forged"
    assert job["appeals"] == [job["votes"][2]["verifier"]]
    assert judgements(job) == ["lied", "lied"] + ["paid"] * 5
    assert penalties(job) == [("penalty: lied", network.rules.stake_wei)] * 2
    assert paid(job, "requester", "refund") == job["budget_wei"]
