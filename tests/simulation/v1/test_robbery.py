"""Parties that try to take an honest node's money or work, and what the node does about it."""

import json
from dataclasses import replace

from msgspec import structs

from node.data import stats
from node.jobs import attempts
from node.peer import task_inputs
from node.roles import trainer
from node.wallet.seats import Seats
from node.worker.handlers import prepare
from protocol import rows
from protocol.ledger import Phase
from protocol.messages import Item, Want
from protocol.money import COIN
from protocol.rules import DEVNET_RULES
from protocol.v1 import pay as pay_v1
from protocol.v1.access import is_entitled
from tests.adversaries.roles import SCRIPTED_ROLES
from tests.driver import judgements, paid
from tests.simulation.devnet import VERIFIERS, simulated_devnet
from tests.tiny import write_examples


def test_a_trainer_locks_no_bond_at_a_price_that_it_did_not_bid(network):
    job = network.outcome(network.submit("--budget", 900, assigns_at=100 * COIN))

    assert [attempt["lapse"] for attempt in job["attempts"]] == ["not_accepted"]
    assert job["verdict"] == "accepted"
    assert paid(job, "trainer", "bond") < COIN


def test_a_trainer_that_restarts_after_its_bid_still_takes_the_task(network):
    job = network.submit()
    network.restart(network.task_when(job, lambda task: task.phase == Phase.ASSIGNED).trainer)
    job = network.outcome(job)

    assert (job["verdict"], job["attempts"]) == ("accepted", [])


def test_a_seat_that_was_shown_nothing_overturns_two_that_accept(network):
    job = network.outcome(network.submit(silent_trainer=True, seats=["accept", "accept"]))

    assert (job["outcome"], job["appeals"]) == ("withheld", [job["votes"][2]["verifier"]])
    assert paid(job, "requester", "refund") == job["budget_wei"]


def test_a_requester_that_gets_no_adapter_appeals_and_does_not_pay(network):
    job = network.outcome(network.submit(keeps_adapter=True, seats=["accept"] * 3))

    assert (job["outcome"], job["appeals"]) == ("withheld", [job["requester"]])
    assert paid(job, "requester", "refund") == job["budget_wei"]


def test_a_requester_appeals_for_a_seat_that_does_not(network):
    conduct = {"training": "ReusedGradients", "seats": ["accept", "accept", "withheld"]}
    job = network.outcome(network.submit("--budget", 1, **conduct))

    assert (job["outcome"], job["appeals"]) == ("forged", [job["requester"]])


def test_held_out_rows_that_are_shown_only_to_an_appeal_do_not_void_the_pay(network):
    flags = ["--audit", "none", "--lr", 1e-6]
    job = network.submit(*flags, withhold=["HELD_OUT_ROWS"], late_rows=True)
    task = network.task_when(job, lambda task: task.is_decided)
    assert not is_entitled(task, task.terms.requester, Want(task.id, Item.ADAPTER))
    job = network.outcome(job)

    assert (job["outcome"], job["appeals"]) == ("accepted", [job["requester"]])
    assert judgements(job) == ["paid"] * 7
    assert paid(job, "trainer", "base") > 0


def test_junk_that_shares_a_prompt_cannot_erase_the_gain(network, tmp_path, monkeypatch):
    monkeypatch.setattr(stats, "largest_fair_group", max)  # As a rigged requester groups them.
    network.examples = write_examples(tmp_path / "rigged.jsonl", 300)
    with network.examples.open("a") as file:
        junk = ({"prompt": "x", "completion": f"#{number}%"} for number in range(100))
        file.writelines(json.dumps(row) + "\n" for row in junk)

    job = network.outcome(network.submit())
    assert (job["verdict"], job["loss_before"], job["quality"]) == ("accepted", None, 1)

    job = network.outcome(network.submit("--audit", "none"))
    assert [attempt["lapse"] for attempt in job["attempts"]] == ["withdrew"]


def test_seats_do_not_run_batches_far_heavier_than_were_priced(network, tmp_path, monkeypatch):
    def understated(groups):
        data, bundle = rows.commit_rows(groups)
        return structs.replace(data, tokens=2 * data.rows), bundle

    def unweighed(tree, data, *proof):
        weighed(tree, structs.replace(data, tokens=data.rows * data.longest_row), *proof)

    # Requester and trainer are one person, so neither holds the rows to the claimed size.
    weighed = rows.RowTree.__init__
    monkeypatch.setattr(prepare, "commit_rows", understated)
    monkeypatch.setattr(rows.RowTree, "__init__", unweighed)
    monkeypatch.setattr(task_inputs, "max_bundle_bytes", lambda _: 2**20)
    monkeypatch.setattr(trainer, "why_not_train", lambda *_, **__: None)
    network.examples = write_examples(tmp_path / "understated.jsonl", 100)  # Rows are cached.
    job = network.outcome(network.submit("--steps", 3, "--batch-size", 16))

    assert job["outcome"] == "undecided"
    assert all("far longer than those that were priced" in vote["reason"] for vote in job["votes"])
    assert set(judgements(job)) == {"unpaid"}


def test_a_huge_fee_gets_no_bond_from_a_trainer_and_no_appeal_from_a_seat(
    network, monkeypatch, caplog
):
    def dear(*arguments):
        return structs.replace(standard(*arguments), fee_wei=5 * COIN)

    standard = attempts.terms_of
    monkeypatch.setattr(attempts, "terms_of", dear)
    job = network.submit("--budget", 50, "--precision", "float32", seats=["accept", "accept"])
    network.task_when(job, lambda _: "no bid: the verifiers' fee" in caplog.text)
    monkeypatch.setattr(pay_v1, "risk_to_trainer", lambda *_: None)  # The requester's own trainer.
    job = network.outcome(job)

    assert (judgements(job), job["appeals"]) == (["paid", "paid", "unpaid"], [])
    assert "not appealing, as that takes 20" in caplog.text


def test_verifiers_that_were_away_say_so_and_come_back(dispatcher, examples, caplog):
    stock = {"classes": replace(SCRIPTED_ROLES, seats=Seats)}
    changes = {f"verifier-{number + 1}": stock for number in range(VERIFIERS)}
    with simulated_devnet(dispatcher, examples, changes=changes, rules=DEVNET_RULES) as network:
        job = network.outcome(network.submit(seats=["never reveals"] * 3))
        assert judgements(job)[:3] == ["absent"] * 3
        network.wait_for_verifiers()

    assert caplog.text.count(f"missed the deadline for its vote on task {job['task'][2:10]}") == 3
