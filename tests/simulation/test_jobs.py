"""Honest jobs on version 2: each precision and audit, windows, moments, and small pools."""

import pytest

from node.jobs import shares
from protocol.v2.ballots import readable_details
from tests.driver import call, judgements, paid
from tests.simulation.devnet import simulated_devnet
from tests.simulation.endpoint import URL


@pytest.fixture
def short_windows(monkeypatch):
    monkeypatch.setattr(shares, "WINDOW_STEPS", (4,))


def adapter_of(job):
    return job["rounds"][-1]["adapter"]


@pytest.mark.parametrize("precision", ["exact", "float32", "bfloat16"])
def test_each_seat_checks_other_steps_and_is_paid_for_its_tokens(network, precision, tmp_path):
    job = network.outcome(network.submit("--precision", precision, "--recheck"))
    task = network.task(job)
    details = [readable_details(share.ballot) for share in task.check.shares]

    assert (job["verdict"], job["disputes"], judgements(job)) == ("accepted", [], ["paid"] * 3)
    assert [len(each.tokens) for each in details] == [1, 1, 1]
    assert len({each.witnesses for each in details}) == 3
    assert job["loss_after"] < job["loss_before"]
    fees = {x["to"]: x["amount_wei"] for x in job["payments"] if x["purpose"] == "fee"}
    tokens = [sum(x.tokens) + sum(row.tokens for row in x.rows) for x in details]
    earned = [fees[share.holder] - task.terms.flat_fee_wei for share in task.check.shares]
    rates = [wei / count for wei, count in zip(earned, tokens, strict=True)]
    assert rates == pytest.approx([rates[0]] * 3, rel=1e-4)
    assert "no_recheck" not in [x["kind"] for x in network.ask("logs", job["job"])["lines"]]
    assert network.verify(job, tmp_path)["votes_signed"] == 3
    assert network.ask("verify", tmp_path, "--offline")["valid"]


def test_windows_and_rounds_give_the_adapter_of_one_unbroken_run(network, monkeypatch, tmp_path):
    whole = network.outcome(network.submit())
    monkeypatch.setattr(shares, "WINDOW_STEPS", (4,))
    windowed = network.outcome(network.submit())
    chained = network.outcome(network.submit("--rounds", 2))

    assert len(network.task(windowed).windows) == 2
    assert adapter_of(whole) == adapter_of(windowed) == adapter_of(chained)
    assert "obey Adam's bound" in " ".join(network.verify(chained, tmp_path)["checked"])


def test_a_trainer_deletes_a_window_once_its_sample_is_written(network, short_windows):
    job = network.submit("--steps", 12)
    task = network.task_when(job, lambda task: task.check and task.check.verdict)
    folder = network.folder / "trainer" / "blobs" / task.id.hex()

    assert len(task.windows) == 2
    assert not [*folder.glob("log-0/steps-*"), *folder.glob("log-0/state-*")]
    assert len(list(folder.glob("sample/step-*"))) == 5  # Three are of the first window.
    assert network.outcome(job)["verdict"] == "accepted"


@pytest.mark.parametrize(("copies", "checks"), [(1, 10), (2, 20)])
def test_a_full_audit_gives_each_step_to_so_many_seats(
    network, short_windows, copies, checks, tmp_path
):
    job = network.outcome(network.submit("--audit", "full", "--audit-copies", copies))
    details = [readable_details(share.ballot) for share in network.task(job).check.shares]
    witnesses = [[x.step(at).witness for at in range(len(x.tokens))] for x in details]

    assert job["verdict"] == "accepted"
    assert sum(map(len, map(set, witnesses))) == checks
    assert len(set().union(*witnesses)) == 10
    assert network.verify(job, tmp_path)["catch_chance"]["1%"] == 1


def test_more_copies_than_verifiers_are_refused_before_anything_is_spent(network):
    network.wait_for_verifiers()
    flags = ["--model", network.model, "--audit-copies", 8, "-y", "--home", network.home]
    refused = call("submit", network.examples, *flags)
    assert refused.returncode == 1 and "this model has 7" in " ".join(refused.stderr.split())
    assert not network.state().tasks


def test_without_an_audit_only_an_adapter_that_helps_is_paid_or_handed_over(network):
    helpful = network.outcome(network.submit("--audit", "none"))
    useless = network.outcome(network.submit("--audit", "none", "--lr", 1e-6))

    assert (helpful["verdict"], useless["outcome"]) == ("accepted", "unhelpful")
    assert paid(useless, "trainer", "base", "bonus") == 0
    assert paid(useless, "trainer", "bond") == useless["deposits"][1]["amount_wei"]
    assert not (network.home / "blobs" / useless["task"][2:] / "adapter").exists()


def test_an_open_recipe_is_audited_in_windows_as_the_trainer_chose(
    network, short_windows, tmp_path
):
    flags = ["--steps", 24, "--min-steps", 8, "--min-lr", 1e-5, "--max-lr", 0.01]
    job = network.outcome(network.submit(*flags, "--bonus", "40%", "--target-gain", "3%"))

    assert (job["verdict"], job["disputes"]) == ("accepted", [])
    assert 8 <= job["steps"] == job["steps_done"] < 24
    assert paid(job, "trainer", "bonus") == paid(job, "trainer", "base") * 2 // 5
    assert network.verify(job, tmp_path)["steps"] == job["steps"]


def test_five_nodes_settle_a_dispute_and_their_receipt_gives_its_weaker_odds(
    dispatcher, examples, tmp_path
):
    with simulated_devnet(dispatcher, examples, verifiers=3) as network:
        job = network.outcome(network.submit())
        report = network.verify(job, tmp_path)
        printed = call("verify", tmp_path, "--rpc", URL, "--home", network.home).stdout
        forged = network.outcome(network.submit(training="FlippedBit", lying_jurors=1))

    (odds,) = report["collusion"]
    assert (odds["seats"], odds["colluders"], odds["wrong_verdict"]) == (3, 1, 0)
    assert odds["catch_chance_10pct"] == pytest.approx(report["catch_chance"]["10%"] * 2 / 3)
    assert "a pool of 3" in " ".join(printed.split())
    assert "With 2, they can decide or block any dispute" in " ".join(printed.split())
    assert forged["outcome"] == "forged"
    assert [(x["votes_for"], x["votes_against"]) for x in forged["disputes"]] == [(2, 1)]
