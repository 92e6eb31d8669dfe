"""A job in half precision, and what it earned and cost."""

import pytest

from tests.driver import call, call_json, judgements, paid


@pytest.fixture(scope="module")
def job(network):
    return network.outcome(network.submit("--precision", "bfloat16"))


def test_bfloat16_is_audited_at_its_own_tolerance(network, job, tmp_path):
    network.ask("download", job["job"], "--out", tmp_path)

    assert judgements(job) == ["paid"] * 3
    assert any("In bfloat16" in line for line in call_json("verify", tmp_path)["not_seen"])


def test_earnings_are_listed_task_by_task(network, job):
    network.catch_up(network.folder / "trainer")
    trainer = call_json("wallet", "--home", network.folder / "trainer")
    requester = network.ask("wallet")

    earned, spent = trainer["tasks"][-1], requester["tasks"][-1]
    assert (earned["task"], earned["role"], earned["outcome"]) == (
        job["task"],
        "trainer",
        "accepted",
    )
    assert earned["net_wei"] == paid(job, "trainer", "base", "bonus")
    assert spent["net_wei"] == -paid(job, "trainer", "base", "bonus") - paid(job, "verifier", "fee")
    assert trainer["earned_wei"] == sum(task["net_wei"] for task in trainer["tasks"])
    assert requester["spent_wei"] == -sum(task["net_wei"] for task in requester["tasks"])
    assert job["task"][2:10] in call("wallet", "--home", network.folder / "trainer").stdout
