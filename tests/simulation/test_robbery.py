"""The ways in which version 1 could be robbed, each tried on version 2's real roles."""

from dataclasses import replace

import pytest
import trio
from msgspec import structs

from node.common.logs import current_task
from node.jobs import plan, shares
from node.net.interface import RefusedError
from node.peer.blob_store import BlobStore
from node.wallet.seats import Seats
from protocol.codec import decode
from protocol.ledger import Phase
from protocol.messages import Item, Want
from protocol.money import COIN
from protocol.v2.pay import PricingV2
from protocol.v2.rules import DEVNET_RULES
from protocol.v2.state import CourtPhase
from tests.adversaries import rigs
from tests.adversaries.conduct import set_conduct
from tests.adversaries.roles import SCRIPTED_ROLES
from tests.driver import call, call_json, judgements, paid, rulings
from tests.simulation.devnet import VERIFIERS, simulated_devnet


def test_a_trainer_locks_no_bond_at_a_price_that_it_did_not_bid(network):
    job = network.outcome(network.submit("--budget", 900, assigns_at=100 * COIN))
    assert [attempt["lapse"] for attempt in job["attempts"]] == ["not_accepted"]
    assert job["verdict"] == "accepted"
    assert paid(job, "trainer", "bond") < COIN


def test_held_out_rows_that_turn_up_after_a_jury_missed_them_do_not_void_the_pay(network):
    flags = ["--audit", "none", "--lr", 1e-6]
    job = network.outcome(network.submit(*flags, withhold=["HELD_OUT_ROWS"], shows_rows_later=True))
    assert (job["outcome"], job["quality"]) == ("accepted", 1)
    assert rulings(job) == [("missing_rows", "upheld")]


def test_junk_that_shares_a_prompt_cannot_erase_the_gain(network, monkeypatch):
    rigs.junk_in_one_group(network, monkeypatch)
    job = network.outcome(network.submit())
    assert (job["verdict"], job["loss_before"], job["quality"]) == ("accepted", None, 1)
    assert rulings(job) == [("missing_rows", "upheld")]


def test_seats_do_not_run_batches_far_heavier_than_were_priced(network, monkeypatch, caplog):
    rigs.understated_rows(network, monkeypatch)
    job = network.outcome(network.submit("--steps", 3, "--batch-size", 32))

    assert (job["outcome"], set(judgements(job))) == ("undecided", {"unpaid"})
    assert "abstaining, as the sampled rows are far longer" in caplog.text


def test_a_huge_fee_gets_no_bond_from_a_trainer(network, monkeypatch, caplog):
    rigs.huge_fee(network, monkeypatch)
    job = network.submit("--budget", 50, "--precision", "float32")
    task = network.task_when(job, lambda _: "no bid: the verifiers' fees" in caplog.text)
    assert task.trainer is None


def test_betas_that_would_convict_honest_work_get_no_bid(network, monkeypatch, caplog):
    def for_all_but_the_requester(pricing, *terms):
        return fault(pricing, *terms) if current_task.get() else None

    recipe, fault = plan.Recipe, PricingV2.fault_in_terms
    monkeypatch.setattr(plan, "Recipe", lambda **x: recipe(**x | {"beta1": 0.999, "beta2": 0.5}))
    monkeypatch.setattr(PricingV2, "fault_in_terms", for_all_but_the_requester)
    job = network.submit("--precision", "float32")
    task = network.task_when(job, lambda _: "no bid: with these betas" in caplog.text)
    assert task.trainer is None


def test_a_trainer_cannot_use_up_a_seats_time_by_sending_each_file_late(network, monkeypatch):
    async def serve_late(store, caller, name):
        want, now = decode(name, Want), trio.current_time()
        check = store._chain.state.tasks[want.task].check
        if want.item == Item.BLOCKS and want.group == 0 and not check.disputes:
            due = max(asked.setdefault(None, now) + 290, asked.setdefault(name, now) + 15)
            if now < due:
                raise RefusedError("later")
        return await serve(store, caller, name)

    serve, asked = BlobStore._serve, {}
    monkeypatch.setattr(BlobStore, "_serve", serve_late)
    monkeypatch.setattr(shares, "WINDOW_STEPS", (1,))
    network.sleep(0)  # Each node serves by the method that it found when it started.
    job = network.outcome(network.submit("--steps", 24, "--batch-size", 1))
    assert rulings(job) == [("missing_evidence", "dismissed")]


def test_no_seat_objects_where_a_jury_would_have_no_time_to_agree(network, monkeypatch, caplog):
    rigs.hurried_jury(network, monkeypatch)
    job = network.outcome(network.submit("--precision", "float32", training="ReusedGradients"))

    assert (job["outcome"], job["disputes"]) == ("undecided", [])
    assert "abstaining, as a deadline is too short" in caplog.text


@pytest.mark.parametrize(
    "moment",
    [
        lambda task: task.phase == Phase.TRAINING,
        lambda task: task.check and task.check.phase == CourtPhase.COMMITTING,
        lambda task: task.check and task.check.phase == CourtPhase.REVEALING,
    ],
    ids=["in training", "before the votes", "with the votes sealed"],
)
def test_a_network_that_sleeps_as_a_whole_penalises_nobody(network, moment):
    job = network.submit()
    task = network.task_when(job, moment)
    network.sleep(max(task.terms.train_s, task.terms.check_s) + 120)
    job = network.outcome(job)

    assert (job["verdict"], job["attempts"], job["disputes"]) == ("accepted", [], [])
    assert judgements(job) == ["paid"] * 3


def test_an_absent_seat_pays_once_for_many_tasks_and_comes_back_by_itself(
    dispatcher, examples, caplog
):
    stock = {"classes": replace(SCRIPTED_ROLES, seats=Seats)}
    changes = {f"verifier-{number + 1}": stock for number in range(VERIFIERS)}
    with simulated_devnet(dispatcher, examples, changes=changes, verifiers=3) as network:
        away = {"verifier-1": {"seat": "absent"}}
        jobs = [network.submit("--seed", seed, homes=away) for seed in range(2)]
        for job in jobs:
            network.task_when(job, lambda task: task.check and task.check.round == 1)
        home = network.folder / "verifier-1"
        network.sleep(network.task(jobs[0]).terms.check_s + 200, "verifier-1")
        set_conduct(network.folder)
        assert [network.outcome(job)["verdict"] for job in jobs] == ["accepted"] * 2
        network.wait_for_verifiers()

        wallet = call_json("wallet", "--home", home)
        assert wallet["earned_wei"] == -network.rules.stake_wei // 100
        assert wallet["staked_wei"] == 2 * network.rules.stake_wei


def test_a_stalled_trainer_is_replaced_and_its_requester_gains_nothing(dispatcher, examples):
    with simulated_devnet(dispatcher, examples, trainers=("trainer", "rival")) as network:
        job, task = network.hire_only("rival", stalls=True, no_answer=True)
        job = network.outcome(job)

    assert [attempt["lapse"] for attempt in job["attempts"]] == ["stalled"]
    assert (job["verdict"], paid(job, "nobody", "burn")) == ("accepted", task.price_wei)
    assert paid(job, "requester", "compensation") == 0


def test_a_start_adapter_that_makes_steps_unstable_frames_no_honest_seat(network, tmp_path):
    first = network.outcome(network.submit("--precision", "float32", "--lr", 3, "--steps", 3))
    network.ask("download", first["job"], "--out", tmp_path)
    flags = ["--precision", "bfloat16", "--from", tmp_path]
    job = network.outcome(network.submit(*flags, claims=["MISREPORT"]))

    assert (job["verdict"], rulings(job)) == ("accepted", [("misreport", "dismissed")])
    assert judgements(job) == ["paid"] * 3


def test_a_quote_says_when_most_of_the_pool_is_too_new_to_be_drawn(dispatcher, examples):
    rules = structs.replace(DEVNET_RULES, wait_s=200)
    with simulated_devnet(dispatcher, examples, verifiers=5, rules=rules) as network:
        quoting = "submit", examples, "-y", "--model", network.model, "--home", network.home
        quoting += "--precision", "float32"
        network.wait_for_verifiers()
        assert "0 of those for" in call(*quoting).stderr

        late = [
            ("--model", network.model, "--home", network.folder / f"verifier-{n}") for n in "12"
        ]
        for flags in late:
            call_json("wallet", "unstake", *flags)
        network.sleep(rules.wait_s + 10, "trainer")
        for flags in late:
            call_json("wallet", "stake", *flags)
        network.wait_for_verifiers()
        assert "only 3 of the 5 will check" in " ".join(call(*quoting).stderr.split())
