"""Verifiers and requesters that misbehave, among honest nodes that answer by themselves."""

import pytest

from tests.driver import judgements, paid, penalties


def test_a_majority_that_rejects_honest_work_is_overturned_and_slashed(network):
    job = network.outcome(network.submit(seats=["reject", "reject"]))

    assert job["verdict"] == "accepted"
    assert judgements(job) == ["lied", "lied"] + ["paid"] * 5
    assert penalties(job) == [("penalty: lied", network.rules.stake_wei)] * 2
    assert paid(job, "trainer", "base") > 0
    assert paid(job, "trainer", "compensation") > 0


def test_a_requester_that_withholds_its_held_out_rows_pays_in_full(network):
    job = network.outcome(network.submit("--lr", 1e-6, withhold=["HELD_OUT_ROWS"]))

    assert (job["verdict"], job["loss_before"], job["quality"]) == ("accepted", None, 1)
    assert paid(job, "trainer", "bonus") == paid(job, "trainer", "base") // 4


def test_two_lazy_verifiers_lose_by_outvoting_an_honest_one(network):
    job = network.outcome(network.submit(seats=["accept", "accept"]))
    honest = job["votes"][2]["verifier"]
    earned = sum(payment["amount_wei"] for payment in job["payments"] if payment["to"] == honest)
    (bond,) = [deposit["amount_wei"] for deposit in job["deposits"] if deposit["from"] == honest]

    assert job["verdict"] == "accepted"
    assert judgements(job) == ["lazy", "lazy"] + ["paid"] * 5
    assert earned - bond > bond // 4  # More than the one fee that an undisputed check pays.


def test_a_requester_that_rechecks_overturns_a_whole_group_of_colluders(network):
    conduct = {"training": "ReusedGradients", "seats": ["accept"] * 3}
    job = network.outcome(network.submit("--recheck", **conduct))

    assert (job["outcome"], job["appeals"]) == ("forged", [job["requester"]])
    assert judgements(job) == ["lied"] * 3 + ["paid"] * 4


@pytest.mark.parametrize("precision", ["exact", "float32"])
def test_a_requester_appeals_on_the_witness_alone(network, precision):
    flags = ["--recheck", "--precision", precision]
    job = network.outcome(network.submit(*flags, seats=["wrong witness"] * 3))

    assert (job["verdict"], job["appeals"]) == ("accepted", [job["requester"]])
    assert judgements(job) == ["lazy"] * 3 + ["paid"] * 4


def test_no_shows_are_replaced_and_penalised(network):
    job = network.outcome(network.submit(seats=["absent", "absent"]))

    assert job["verdict"] == "accepted"
    assert judgements(job) == ["absent", "absent", "paid", "paid", "paid"]
    assert paid(job, "trainer", "compensation") == 2 * network.rules.stake_wei // 10


def test_commits_that_are_never_revealed_cost_the_verifiers_and_not_the_trainer(network):
    job = network.outcome(network.submit(seats=["never reveals", "never reveals"]))

    assert (job["verdict"], job["appeals"]) == ("accepted", [job["trainer"]])
    assert judgements(job) == ["absent", "absent"] + ["paid"] * 5
