"""Trainers that cheat, vanish or stay silent."""

import subprocess

import pytest

from protocol.ledger import CheckPhase, Phase
from tests.chains import wait_until
from tests.end_to_end.network import PATIENCE_S, PEERTUNE, judgements, paid, run, run_json


@pytest.mark.parametrize(
    ("training", "outcome", "reason"),
    [
        ("TruncatedAdapter", "malformed", "not a safetensors file"),
        ("SwappedAdapter", "forged", "the adapter does not follow from the logged gradients"),
        ("ReusedGradients", "forged", "times the bound away"),
    ],
)
def test_a_cheat_is_rejected_and_the_requester_refunded(
    network, training, outcome, reason, tmp_path
):
    job = network.outcome(network.submit(training=training))

    assert (job["verdict"], job["outcome"]) == ("rejected", outcome)
    assert reason in job["reason"]
    assert paid(job, "requester", "refund") == job["budget_wei"]
    assert paid(job, "trainer", "base", "bonus", "bond") == 0
    assert judgements(job) == ["paid"] * 3
    network.ask("download", job["job"], "--out", tmp_path)
    assert [path.name for path in tmp_path.iterdir()] == ["receipt.json"]
    assert run_json("verify", tmp_path, status=1)["verdict"] == "rejected"


def test_a_newcomer_that_vanishes_times_out_and_the_task_is_offered_again(network, tmp_path):
    home = tmp_path / "newcomer"
    flags = ["--trainer", "--price", "0", "--model", network.model, "--home", home]
    command = [PEERTUNE, "node", "--bootstrap", network.file.bootstrap[0], "--supervised", *flags]
    with subprocess.Popen(command, stdin=subprocess.PIPE) as newcomer:
        wait_until((home / "running.json").exists, PATIENCE_S)
        address = run_json("status", "--home", home)["address"]
        # It takes the newcomer's worker seconds to start, and this many steps take more.
        job = network.submit("--steps", 100, "--attempts", 2, no_bids=True)
        task = network.task_when(job, lambda task: task.phase == Phase.TRAINING)
        newcomer.kill()
    (network.folder / "conduct.json").unlink()
    network.pass_time(task.deadline)
    job = network.outcome(job)

    assert [(each["trainer"], each["lapse"]) for each in job["attempts"]] == [
        (address, "timed_out")
    ]
    assert job["verdict"] == "accepted"
    assert job["trainer"] != address
    assert paid(job, "requester", "compensation") == job["deposits"][1]["amount_wei"]
    assert "missed its deadline" in run("logs", job["job"], "--home", network.home).stdout


@pytest.mark.full
def test_a_cheat_that_appeals_loses_again(network):
    job = network.outcome(network.submit(training="ShortBatches", cheat_appeals=True))

    assert job["outcome"] == "forged"
    assert judgements(job) == ["paid"] * 7
    assert paid(job, "trainer", "bond", "appeal_bond", "compensation") == 0


@pytest.mark.full
def test_a_trainer_that_will_not_open_loses_its_bond_and_is_not_called_a_cheat(network):
    job = network.submit(training="TrainingLoop", silent_trainer=True)
    task = network.task_when(job, lambda t: t.checks and t.checks[0].phase == CheckPhase.COMMITTING)
    network.wait_until_the_group_holds(task, "adapter")
    network.pass_time(task.checks[0].deadline - task.terms.check_s // 2)
    job = network.outcome(job)

    assert (job["verdict"], job["outcome"]) == ("rejected", "withheld")
    assert paid(job, "requester", "refund") == job["budget_wei"]
    assert paid(job, "trainer", "bond") == 0


@pytest.mark.full
def test_a_trainer_that_gets_no_rows_withdraws_and_each_side_loses_a_small_fee(network):
    job = network.submit(withhold=["TRAINING_ROWS"])
    task = network.task_when(job, lambda task: task.phase == Phase.TRAINING)
    network.ask("cancel", job["job"])
    network.pass_time(network.reader.head().time + network.rules.withdraw_s // 2)
    job = network.outcome(job)

    fee_wei = task.price_wei // 100
    assert [attempt["lapse"] for attempt in job["attempts"]] == ["withdrew"]
    assert paid(job, "requester", "refund") == job["budget_wei"] - fee_wei
    assert paid(job, "trainer", "bond") == job["deposits"][1]["amount_wei"] - fee_wei
