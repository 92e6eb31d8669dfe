"""Trainers that cheat, stay silent or get no rows."""

import pytest

from protocol.ledger import Phase
from tests.driver import judgements, paid


@pytest.mark.parametrize(
    ("training", "precision", "outcome", "reason"),
    [
        ("TruncatedAdapter", "exact", "malformed", "not a safetensors file"),
        (
            "SwappedAdapter",
            "exact",
            "forged",
            "the adapter does not follow from the logged gradients",
        ),
        ("ReusedGradients", "float32", "forged", "times the bound away"),
    ],
)
def test_a_cheat_is_rejected_and_the_requester_refunded(
    network, training, precision, outcome, reason, tmp_path
):
    job = network.outcome(network.submit("--precision", precision, training=training))

    assert (job["verdict"], job["outcome"]) == ("rejected", outcome)
    assert reason in job["reason"]
    assert paid(job, "requester", "refund") == job["budget_wei"]
    assert paid(job, "trainer", "base", "bonus", "bond") == 0
    assert judgements(job) == ["paid"] * 3
    assert network.verify(job, tmp_path, status=1)["verdict"] == "rejected"
    assert [path.name for path in tmp_path.iterdir()] == ["receipt.json"]


def test_a_cheat_that_appeals_loses_again(network):
    job = network.outcome(network.submit(training="ShortBatches", cheat_appeals=True))

    assert job["outcome"] == "forged"
    assert judgements(job) == ["paid"] * 7
    assert paid(job, "trainer", "bond", "appeal_bond", "compensation") == 0


def test_a_trainer_that_will_not_open_loses_its_bond_and_is_not_called_a_cheat(network):
    job = network.outcome(network.submit(training="TrainingLoop", silent_trainer=True))

    assert (job["verdict"], job["outcome"]) == ("rejected", "withheld")
    assert paid(job, "requester", "refund") == job["budget_wei"]
    assert paid(job, "trainer", "bond") == 0


def test_a_trainer_that_gets_no_rows_withdraws_and_each_side_loses_a_small_fee(network):
    job = network.submit(withhold=["TRAINING_ROWS"])
    task = network.task_when(job, lambda task: task.phase == Phase.TRAINING)
    network.ask("cancel", job["job"])
    job = network.outcome(job)

    fee_wei = task.price_wei // 100
    assert [attempt["lapse"] for attempt in job["attempts"]] == ["withdrew"]
    assert paid(job, "requester", "refund") == job["budget_wei"] - fee_wei
    assert paid(job, "trainer", "bond") == job["deposits"][1]["amount_wei"] - fee_wei
