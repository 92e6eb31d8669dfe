"""Reputation, a job that moves on from a failed trainer, and open recipes."""

import pytest

from protocol.ledger import Phase
from tests.adversaries.conduct import set_conduct
from tests.chains import wait_until
from tests.end_to_end.network import PATIENCE_S, paid, run, run_json

pytestmark = pytest.mark.full


@pytest.fixture(scope="module")
def stock(network):
    return run_json("status", "--home", network.folder / "trainer")


@pytest.fixture(scope="module")
def rival(network):
    with network.another_node("rival", "--trainer", "--min-bid", "0.0021") as status:
        yield status


def hire_only_the_rival(network, *flags, **conduct):
    """The stock trainer bids only once the rival has the task."""
    homes = {"rival": conduct, "trainer": {"no_bids": True}}
    job = network.submit("--attempts", 2, *flags, homes=homes)
    task = network.task_when(job, lambda task: task.phase == Phase.TRAINING)
    set_conduct(network.folder, homes={"rival": conduct})
    return job, task


def evidence_on(address, home):
    found = run_json("reputation", address, "--home", home)["evidence"]
    return {(each["task"], each["conduct"], each["own"], each["weight"] > 0.9) for each in found}


def test_a_rejected_job_is_posted_again_and_everyone_learns_of_it(network, stock, rival, tmp_path):
    first, task = hire_only_the_rival(network, training="SwappedAdapter")
    job = network.outcome(first)

    (earlier,) = job["earlier_tasks"]
    assert task.price_wei == 21 * 10**14
    assert (earlier["task"], earlier["outcome"]) == (first["task"], "forged")
    assert (job["verdict"], job["budget_wei"]) == ("accepted", first["budget_wei"])
    assert [choice["trainer"] for choice in job["choices"]] == [rival["address"], stock["address"]]
    assert "It was the only bidder" in run("status", job["job"], "--home", network.home).stdout
    network.ask("download", job["job"], "--out", tmp_path)
    for flags in ([], ["--offline"]):
        assert run_json("verify", tmp_path, *flags)["earlier_tasks"][0]["outcome"] == "forged"

    rejected = (first["task"], "rejected")
    assert (*rejected, True, True) in evidence_on(rival["peer_id"], network.home)
    heard = (*rejected, False, True)
    wait_until(lambda: heard in evidence_on(rival["address"], network.folder / "verifier-1"))
    with network.another_node("latecomer"):
        late = network.folder / "latecomer"
        wait_until(lambda: heard in evidence_on(rival["address"][:10], late), PATIENCE_S)
        listed = {each["address"]: each for each in run_json("reputation", "--home", late)["peers"]}
    assert listed[rival["address"]]["score"] < 0.5


def challenged(network, job):
    # The requester's patience runs from when it saw the bond.
    wait_until(lambda: "locked its bond" in run("logs", job["job"], "--home", network.home).stdout)
    network.pass_time(network.reader.head().time + network.rules.accept_s)
    return network.task_when(job, lambda task: task.challenges)


def test_a_stalled_trainer_is_replaced_long_before_its_deadline(network, stock, rival):
    job, task = hire_only_the_rival(network, stalls=True, no_answer=True)
    network.pass_time(challenged(network, job).deadline)
    job = network.outcome(job)

    (attempt,) = job["attempts"]
    assert (attempt["trainer"], attempt["lapse"]) == (rival["address"], "stalled")
    assert attempt["time"] < task.deadline - task.terms.train_s / 2
    assert (job["verdict"], job["trainer"]) == ("accepted", stock["address"])
    assert paid(job, "requester", "compensation") == job["deposits"][1]["amount_wei"]


def test_a_slow_trainer_that_answers_keeps_its_task(network, rival):
    job, task = hire_only_the_rival(network, stalls=True)
    challenged(network, job)
    assert network.task_when(job, lambda task: not task.cut_s).deadline == task.deadline
    set_conduct(network.folder)
    job = network.outcome(job)

    assert (job["verdict"], job["trainer"], job["attempts"]) == ("accepted", rival["address"], [])


@pytest.mark.parametrize("flag", ["--allow-trainer", "--deny-trainer"])
def test_the_requesters_list_overrules_the_scheduler(network, stock, rival, flag):
    job = network.outcome(network.submit(flag, rival["peer_id"]))

    hired = rival if flag == "--allow-trainer" else stock
    assert [(choice["trainer"], choice["bids"]) for choice in job["choices"]] == [
        (hired["address"], 1)
    ]


def test_a_list_that_nobody_can_meet_is_refused_before_any_money_moves(network):
    verifier = run_json("status", "--home", network.folder / "verifier-1")["address"]
    submit = ["submit", network.examples, "--model", network.model, "-y", "--allow-trainer"]

    assert "is running with a stake" in network.ask(*submit, verifier, status=1)["error"]
    assert "No peer on this network" in network.ask(*submit, "0x" + "12" * 20, status=1)["error"]


def test_an_open_recipe_is_audited_and_paid_as_the_trainer_chose(network, tmp_path):
    flags = ["--steps", 24, "--min-steps", 4, "--min-lr", 1e-5, "--max-lr", 0.01]
    job = network.outcome(network.submit(*flags, "--bonus", "40%", "--target-gain", "3%"))

    assert job["verdict"] == "accepted"
    assert 4 <= job["steps"] == job["steps_done"] < job["bounds"]["max_steps"] == 24
    assert job["recipe"]["learning_rate"] > 1e-4
    assert paid(job, "trainer", "bonus") == paid(job, "trainer", "base") * 2 // 5
    network.ask("download", job["job"], "--out", tmp_path)
    assert run_json("verify", tmp_path)["steps"] == job["steps"]


def test_a_choice_outside_the_bounds_is_rejected(network):
    job = network.submit(
        "--open-recipe", training="TrainingLoop", declares={"chosen_rate_nano": 10**9}
    )
    job = network.outcome(job)

    assert job["outcome"] == "malformed"
    assert "learning rate of 1 is out of bounds" in job["reason"]
