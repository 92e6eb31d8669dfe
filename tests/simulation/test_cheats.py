"""Trainers, seats, jurors and requesters that cheat on version 2, among honest nodes."""

import pytest

from node.jobs import shares
from protocol.ledger import Phase
from protocol.v2.votes import SeatFault
from tests.driver import call, paid, rulings
from tests.simulation.devnet import simulated_devnet

UPHELD_FORGERY, UPHELD_MISREPORT = ("forgery", "upheld"), ("misreport", "upheld")


def burned(network, vote):
    return [
        (x.fault, x.amount_wei) for x in network.state().burned(vote["verifier"]) if x.amount_wei
    ]


def assert_rejected(network, job, outcome="forged"):
    assert job["outcome"] == outcome
    assert paid(job, "requester", "refund") == job["budget_wei"]
    assert paid(job, "trainer", "base", "bonus", "bond") == 0


@pytest.mark.parametrize(
    ("training", "flags", "reason"),
    [
        ("TruncatedAdapter", [], "not a safetensors file"),
        ("SwappedAdapter", [], "further from its start than the log's windows take it"),
        ("FlippedBit", [], "differs from the recomputed one"),
        ("ReusedGradients", ["--precision", "float32"], "times the bound away"),
        ("ReusedGradients", ["--precision", "bfloat16"], "times the bound away"),
        ("FeignedDivergence", [], "step 4 does not diverge"),
        ("ForgedLastStep", ["--audit", "full"], "step 10 differs"),
        ("ForgedMomentum", ["--rounds", 2], "beyond what any gradients could leave"),
        ("ResetMoments", ["--rounds", 2], "moments do not follow from the logged gradients"),
    ],
)
def test_a_forgery_is_upheld_and_the_requester_refunded(network, training, flags, reason, tmp_path):
    job = network.outcome(network.submit(*flags, training=training))

    assert (job["outcome"], rulings(job)) == ("forged", [UPHELD_FORGERY])
    assert reason in " ".join(vote["reason"] for vote in job["votes"])
    assert (job["cost_wei"], paid(job, "trainer", "base", "bonus", "bond")) == (0, 0)
    assert network.verify(job, tmp_path, status=1)["verdict"] == "rejected"


def test_a_choice_outside_the_bounds_is_a_forgery(network):
    conduct = {"training": "TrainingLoop", "declares": {"chosen_rate_nano": 10**9}}
    job = network.outcome(network.submit("--open-recipe", **conduct))
    assert_rejected(network, job)
    assert "learning rate of 1 is out of bounds" in job["reason"]


def test_one_honest_seat_outweighs_two_that_collude_and_a_lying_juror(network, monkeypatch):
    monkeypatch.setattr(shares, "WINDOW_STEPS", (4,))
    conduct = {"training": "FlippedBit", "seats": ["colludes", "colludes"], "lying_jurors": 1}
    job = network.outcome(network.submit(**conduct))

    assert_rejected(network, job)
    (dispute,) = job["disputes"]
    assert (dispute["votes_for"], dispute["votes_against"]) == (5, 1)
    liar = dispute["jurors"][0]["juror"]
    assert burned(network, {"verifier": liar}) == [(SeatFault.LIED, network.rules.stake_wei // 2)]
    assert "A jury of 6 upheld that" in " ".join(
        call("status", job["job"], "--home", network.home).stdout.split()
    )


def test_a_requester_that_rechecks_overturns_a_whole_group_of_colluders(network):
    job = network.outcome(network.submit("--recheck", training="FlippedBit", seat="colludes"))
    assert_rejected(network, job)
    assert job["disputes"][0]["claimant"] == job["requester"]


def test_a_seat_that_was_caught_lying_has_its_other_work_checked_again(dispatcher, examples):
    conduct = {"training": "FlippedBit", "seat": "colludes"}
    with simulated_devnet(dispatcher, examples, verifiers=3) as network:
        assert network.outcome(network.submit(**conduct))["verdict"] == "accepted"
        assert rulings(network.outcome(network.submit(seats=["no details"]))) == [UPHELD_MISREPORT]
        assert_rejected(network, network.outcome(network.submit(**conduct)))


@pytest.mark.parametrize("precision", ["exact", "float32"])
def test_a_false_objection_costs_its_seat_and_nobody_else(network, precision):
    job = network.outcome(network.submit("--precision", precision, seats=["reject"]))

    assert (job["verdict"], rulings(job)) == ("accepted", [("forgery", "dismissed")])
    assert job["votes"][0]["judgement"] == "lied"
    assert paid(job, "trainer", "bond") == job["deposits"][1]["amount_wei"]
    assert job["deposits"][2]["from"] == job["votes"][0]["verifier"]


@pytest.mark.parametrize(
    ("seat", "precision", "claimant"),
    [
        ("accept", "exact", "trainer"),
        ("accept", "float32", "trainer"),
        ("wrong witness", "bfloat16", "trainer"),
        ("no details", "exact", "trainer"),
        ("unmeasured", "exact", "trainer"),
        ("overclaims", "exact", "requester"),
        ("inflates", "exact", "verifier"),
        ("inflates", "float32", "verifier"),
        ("deflates", "exact", "verifier"),
    ],
)
def test_a_false_ballot_costs_half_a_stake_and_changes_no_pay(network, seat, precision, claimant):
    honest = network.outcome(network.submit("--precision", precision))
    job = network.outcome(network.submit("--precision", precision, seats=[seat]))

    assert (job["verdict"], rulings(job)) == ("accepted", [UPHELD_MISREPORT])
    assert [x["role"] for x in job["deposits"] if x["kind"] == "deposit"] == [claimant]
    assert burned(network, job["votes"][0]) == [(SeatFault.LIED, network.rules.stake_wei // 2)]
    assert job["quality"] == pytest.approx(honest["quality"], abs=0.01)


def test_a_lazy_seat_does_not_shield_a_forger_that_keeps_quiet(network):
    job = network.outcome(network.submit(training="FlippedBit", seats=["accept"] * 3))
    assert_rejected(network, job)
    assert rulings(job) == [UPHELD_MISREPORT, UPHELD_FORGERY]
    assert job["disputes"][0]["claimant"] == job["requester"]


@pytest.mark.parametrize(
    "conduct",
    [
        {"silent_trainer": True, "seats": ["accept", "accept"]},
        {"keeps": ["ADAPTER"], "accomplice": True, "seat": "accept"},
        {"silent_trainer": True, "seat": "accept"},
    ],
    ids=["from the one honest seat", "from the requester", "from a requester that doubts a seat"],
)
def test_a_trainer_that_withholds_its_files_is_rejected(network, conduct):
    job = network.outcome(network.submit(**conduct))
    assert_rejected(network, job, "withheld")


@pytest.mark.parametrize("seat", ["withheld", "no rows"])
def test_a_false_alarm_over_files_earns_its_jurors_less_than_their_gas(network, seat):
    job = network.submit(seats=[seat])
    network.task_when(job, lambda task: task.phase == Phase.CHECKING)
    holders = network.state().pool(network.pools["exact"])
    gas_wei = -sum(map(network.gas_wei, holders))
    network.task_when(job, lambda task: task.check.round == 2)
    gas_wei += sum(map(network.gas_wei, holders))
    job = network.outcome(job)

    assert (job["verdict"], job["disputes"][0]["outcome"]) == ("accepted", "dismissed")
    assert 0 < paid(job, "verifier", "dispute_fee") < gas_wei / 2


def test_a_requester_that_holds_the_adapter_cannot_get_a_refund_by_any_claim(network):
    job = network.outcome(network.submit(claims=["MISSING_EVIDENCE", "FORGERY"]))
    assert rulings(job) == [("missing_evidence", "dismissed"), ("forgery", "dismissed")]
    assert job["verdict"] == "accepted" and paid(job, "trainer", "base") > 0


def test_a_trainer_that_accuses_an_honest_seat_pays_the_jury(network):
    job = network.outcome(network.submit(accuses=True))
    assert rulings(job) == [("misreport", "dismissed")]
    assert [vote["judgement"] for vote in job["votes"]] == ["paid"] * 3
    assert paid(job, "trainer", "appeal_bond") < job["deposits"][2]["amount_wei"]


@pytest.mark.parametrize("seat", ["absent", "never reveals", "abstains"])
def test_a_seat_that_gives_no_vote_is_replaced(network, seat):
    job = network.outcome(network.submit(seats=[seat]))
    part = {"absent": 100, "never reveals": 10}.get(seat)

    assert (job["verdict"], len(job["votes"])) == ("accepted", 4)
    assert [wei for _, wei in burned(network, job["votes"][0])] == (
        [network.rules.stake_wei // part] if part else []
    )
    assert "compensation" not in [payment["purpose"] for payment in job["payments"]]
