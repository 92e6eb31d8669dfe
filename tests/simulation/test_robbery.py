"""Parties that try to take an honest node's money or work, and what the node does about it."""

from protocol.ledger import Phase
from protocol.money import COIN
from tests.driver import paid


def test_a_trainer_locks_no_bond_at_a_price_that_it_did_not_bid(network):
    job = network.outcome(network.submit("--budget", 900, assigns_at=100 * COIN))

    assert [attempt["lapse"] for attempt in job["attempts"]] == ["not_accepted"]
    assert job["verdict"] == "accepted"
    assert paid(job, "trainer", "bond") < COIN


def test_a_trainer_that_restarts_after_its_bid_still_takes_the_task(network):
    job = network.submit()
    trainer = network.task_when(job, lambda task: task.phase == Phase.ASSIGNED).trainer
    network.restart(trainer)
    job = network.outcome(job)

    assert (job["verdict"], job["attempts"]) == ("accepted", [])
