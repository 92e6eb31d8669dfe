"""The other audits, and runs that go badly through nobody's fault."""

from tests.driver import call, paid


def test_a_full_audit_is_sharded_over_groups(network, tmp_path):
    job = network.outcome(network.submit("--audit", "full"))

    assert job["verdict"] == "accepted"
    assert [vote["group"] for vote in job["votes"]] == [0, 0, 0, 1, 1, 1]
    assert {vote["reason"] for vote in job["votes"]} == {
        "5 steps recomputed and 128 slices of the adapter rebuilt, all matching bit for bit"
    }
    assert network.verify(job, tmp_path)["catch_chance"]["1%"] == 1


def test_one_group_of_a_full_audit_is_enough_to_reject(network):
    job = network.outcome(network.submit("--audit", "full", training="ForgedLastStep"))

    assert job["outcome"] == "forged"
    assert [vote["vote"] for vote in job["votes"]] == ["accepted"] * 3 + ["forged"] * 3
    assert paid(job, "requester", "refund") == job["budget_wei"]


def test_without_an_audit_an_adapter_that_helps_is_paid(network, tmp_path):
    job = network.outcome(network.submit("--audit", "none", "--recheck"))

    assert (job["verdict"], job["appeals"]) == ("accepted", [])
    assert network.verify(job, tmp_path)["catch_chance"]["50%"] == 0


def test_without_an_audit_a_low_gain_is_rejected_unpaid_and_unslashed(network):
    job = network.outcome(network.submit("--audit", "none", "--lr", 1e-6))

    assert (job["verdict"], job["outcome"]) == ("rejected", "unhelpful")
    assert paid(job, "trainer", "base", "bonus") == 0
    assert paid(job, "trainer", "bond") == job["deposits"][1]["amount_wei"]


def test_audited_work_that_does_not_help_is_paid_its_base_and_the_user_is_told(network):
    job = network.outcome(network.submit("--lr", 1e-6))

    assert (job["verdict"], paid(job, "trainer", "bonus")) == ("accepted", 0)
    assert paid(job, "trainer", "base") > 0
    assert "without a bonus" in call("status", job["job"], "--home", network.home).stdout


def test_a_feigned_divergence_is_rejected(network):
    job = network.outcome(network.submit(training="FeignedDivergence"))

    assert (job["outcome"], job["steps_done"]) == ("forged", 3)
    assert "step 4 does not diverge" in job["reason"]
